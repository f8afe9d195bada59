from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import pytest

from tests.support.tiny_model import write_tiny_model
from tests.support.tiny_vision_model import write_tiny_vision_model
from tests.worker.local import copy_model
from tests.worker.process import Client, Launcher, WorkerProcess


@pytest.fixture(scope="session")
def tiny(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def vision(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_tiny_vision_model(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="session")
def roomy(tiny: Path, tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The tiny model, with a context so long that a request with no limit outlasts any test."""
    return copy_model(tiny, tmp_path_factory.mktemp("roomy"), max_position_embeddings=1_000_000)


@pytest.fixture
async def launch() -> AsyncIterator[Launcher]:
    launcher = Launcher()
    yield launcher
    await launcher.close()


@pytest.fixture(scope="module")
def worker(roomy: Path) -> Iterator[WorkerProcess]:
    """One worker for a module's tests, which must leave it idle."""
    limits = ("--max-running-requests", "4", "--max-waiting-requests", "4", "--context-length", "500000")
    process = WorkerProcess("--model", str(roomy), "--served-model-name", "tiny", "--cache-mb", "1024", *limits)
    yield process
    process.close()


@pytest.fixture
async def client(worker: WorkerProcess) -> AsyncIterator[Client]:
    client = Client(worker)
    await client.until_healthy()
    yield client
    await client.until_load(running=0, waiting=0)
    assert (await client.load()).num_used_tokens == 0
    await client.channel.close()
