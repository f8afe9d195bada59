import gc
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from corral.store.backends import open_url
from corral.store.database import Database
from corral.store.sealing import Sealer
from tests.support.corral import ADMIN_KEY, FAST_PROBES, Corral, bearer
from tests.support.deployments import end_replicas
from tests.support.grpc_engine import GrpcEngine
from tests.support.http_engine import HttpEngine
from tests.support.ports import HeldPort
from tests.support.processes import Process
from tests.support.receiver import Receiver
from tests.support.servers import Postgres, Redis
from tests.support.tiny_vision_model import write_tiny_vision_model

Process.forks = True
# Tests run side by side, and PyTorch's threads spin while they wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["PYTHONUNBUFFERED"] = "1"


def pytest_collection_finish():
    # Otherwise each full collection walks PyTorch, transformers and the SDKs, which are imported by now.
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def in_background():
    """Calls a function on a thread, and gives its future."""
    threads = ThreadPoolExecutor(256)
    yield threads.submit
    threads.shutdown(wait=False, cancel_futures=True)


@pytest.fixture
def start_corral(tmp_path, cleanup):
    """Starts a control plane. A test's control planes share one data folder, unless they name another."""
    started = []

    def start(*arguments, folder="data", **options):
        cleanup.callback(end_replicas, tmp_path / folder)
        started.append(Corral(tmp_path / folder, *arguments, **options))
        cleanup.callback(started[-1].kill)
        return started[-1]

    yield start
    for process in started:
        assert "Traceback" not in process.output, process.output


@pytest.fixture
def corral(start_corral):
    return start_corral()


@pytest.fixture
def guarded(start_corral):
    """A control plane that needs a key, and is driven with the admin key."""
    corral = start_corral(*FAST_PROBES, env={"CORRAL_ADMIN_KEY": ADMIN_KEY})
    corral.headers = bearer(ADMIN_KEY)
    return corral


@pytest.fixture
def http_engine(cleanup):
    def make(*arguments, started=True, **options):
        engine = HttpEngine(*arguments, **options)
        cleanup.callback(engine.close)
        return engine.start() if started else engine

    return make


@pytest.fixture
def start_receiver(cleanup):
    return lambda *arguments: cleanup.enter_context(closing(Receiver(*arguments))).start()


@pytest.fixture
def receiver(start_receiver):
    return start_receiver()


@pytest.fixture
def grpc_engine(cleanup, tiny_model):
    def make(*arguments, started=True, **options):
        engine = GrpcEngine(tiny_model, *arguments, **options)
        cleanup.callback(engine.close)
        return engine.start() if started else engine

    return make


@pytest.fixture(params=["http", "grpc"])
def any_engine(request, http_engine, grpc_engine):
    """Runs the test once for each protocol."""
    return http_engine if request.param == "http" else grpc_engine


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support.tiny_model import write_tiny_model  # loads torch, which most tests can do without

    return write_tiny_model(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture(scope="session")
def tiny_vision_model(tmp_path_factory):
    return write_tiny_vision_model(tmp_path_factory.mktemp("tiny-vision-model"))


@pytest.fixture(scope="session")
def postgres():
    with closing(Postgres()) as server:
        yield server


@pytest.fixture
def dead_cluster(tmp_path, monkeypatch, cleanup):
    port = HeldPort()
    cleanup.callback(port.close)
    (tmp_path / "kubeconfig").write_text(f"""
        clusters: [{{name: c, cluster: {{server: "https://{port.authority}"}}}}]
        contexts: [{{name: c, context: {{cluster: c}}}}]
        current-context: c
    """)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))


@pytest.fixture
def redis():
    with closing(Redis()) as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    """Runs the test once on each database."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/corral.db"
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
async def database(database_url):
    with closing(Database(open_url(database_url), Sealer("secret"))) as opened:
        yield opened
