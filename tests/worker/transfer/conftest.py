import asyncio
import os
import sys
from contextlib import AsyncExitStack
from dataclasses import replace

import pytest

from corral_worker.transfer.backends import BACKENDS, create_receiver, start_source
from corral_worker.transfer.mooncake import shared_engine
from tests.support.processes import Process
from tests.worker.transfer.peer import CHATTY, HOST


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


@pytest.fixture(scope="session")
def mooncake():
    if not os.environ.get("CI"):
        pytest.importorskip("mooncake.engine", reason="Mooncake needs Debian's libibverbs1", exc_type=ImportError)
    return shared_engine(HOST)


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Runs the test once for each back end."""
    if request.param == "mooncake":
        request.getfixturevalue("mooncake")
    return request.param


class Sides:
    def __init__(self, backend, stack):
        self.backend = backend
        self._stack = stack

    async def source(self, host=HOST, port=0, **limits):
        source = await start_source(self.backend, host, port, replace(CHATTY, **limits))
        self._stack.push_async_callback(source.close)
        return source

    def receiver(self, backend=None, **limits):
        receiver = create_receiver(backend or self.backend, HOST, replace(CHATTY, **limits))
        self._stack.push_async_callback(receiver.close)
        return receiver

    def process(self, side, *arguments):
        process = Process([sys.executable, "-m", "tests.worker.transfer.peer", side, self.backend, *arguments])
        self._stack.callback(process.kill)
        return process


@pytest.fixture
async def sides(backend, caplog):
    async with AsyncExitStack() as stack:
        yield Sides(backend, stack)
    assert not [record.getMessage() for record in caplog.get_records("call") if record.levelname == "ERROR"]


@pytest.fixture
async def source(sides):
    return await sides.source()


@pytest.fixture
async def receiver(sides):
    return sides.receiver()


@pytest.fixture
def claim(source, receiver):
    return lambda room: asyncio.create_task(receiver.claim(HOST, source.port, room))
