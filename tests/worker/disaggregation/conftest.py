import asyncio
import os
import sys
from contextlib import AsyncExitStack
from dataclasses import replace

import pytest

from corral_worker.disaggregation.backends import BACKENDS
from corral_worker.disaggregation.backends.mooncake import shared_engine
from corral_worker.disaggregation.receiver import Receiver
from corral_worker.disaggregation.sender import Sender
from tests.support.processes import Process
from tests.worker.disaggregation.peer import HOST, TEST_SETTINGS


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


@pytest.fixture(scope="session")
def mooncake():
    if not os.environ.get("CI"):
        pytest.importorskip("mooncake.engine", reason="Mooncake needs Debian's libibverbs1", exc_type=ImportError)
    return shared_engine(HOST, "tcp")


@pytest.fixture(params=[*BACKENDS, "released"])
def backend(request, monkeypatch):
    """Runs the test once for each backend, and once with a sender in this process that keeps no connections."""
    if request.param == "released":
        monkeypatch.setattr("corral_worker.disaggregation.sender.KEPT_OPENING", None)
        return "grpc"
    if request.param == "mooncake":
        request.getfixturevalue("mooncake")
    return request.param


class Sides:
    def __init__(self, backend, stack):
        self.backend = backend
        self._stack = stack

    async def sender(self, host=HOST, port=0, **limits):
        sender = await Sender.start(self.backend, host, port, replace(TEST_SETTINGS, **limits))
        self._stack.push_async_callback(sender.close)
        return sender

    def receiver(self, backend=None, **limits):
        receiver = Receiver(backend or self.backend, HOST, replace(TEST_SETTINGS, **limits))
        self._stack.push_async_callback(receiver.close)
        return receiver

    def process(self, side, *arguments):
        process = Process([sys.executable, "-m", "tests.worker.disaggregation.peer", side, self.backend, *arguments])
        self._stack.callback(process.kill)
        return process


@pytest.fixture
async def sides(backend, caplog):
    async with AsyncExitStack() as stack:
        yield Sides(backend, stack)
    errors = [record.getMessage() for record in caplog.get_records("call") if record.levelname == "ERROR"]
    # gRPC's one poller wakes every event loop that has used it, and those that find nothing to read log an error.
    assert not [error for error in errors if "PollerCompletionQueue" not in error]


@pytest.fixture
async def sender(sides):
    return await sides.sender()


@pytest.fixture
async def receiver(sides):
    return sides.receiver()


@pytest.fixture
def claim(sender, receiver):
    return lambda room: asyncio.create_task(receiver.claim(HOST, sender.port, room))
