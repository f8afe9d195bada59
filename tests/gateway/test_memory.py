"""Who gives way at the limit on the bodies of open requests."""

import asyncio

import pytest

from corral.domain.errors import Overloaded
from corral.gateway.exchange import Exchange
from corral.gateway.limits import MemoryLimit, RequestMemory

MIB = 1 << 20


class Upload:
    def __init__(self, shared):
        self._messages = asyncio.Queue()
        scope = {"method": "POST", "path": "/v1/completions", "query_string": b"", "headers": []}
        exchange = Exchange(scope, self._messages.get, None)

        async def read():
            async with exchange.interruptible():
                return await exchange.read_body(64 * MIB, RequestMemory(shared, exchange.interrupt))

        self.body = asyncio.create_task(read())

    async def send(self, size, more=True):
        self._messages.put_nowait({"type": "http.request", "body": bytes(size), "more_body": more})
        await asyncio.sleep(0)
        return self

    async def size(self):
        return len(await asyncio.wait_for(self.body, 30))


@pytest.fixture
def shared():
    memory = MemoryLimit(0)
    memory.limit = 3 * MIB
    return memory


async def test_the_oldest_unfinished_upload_makes_room_for_a_newcomer(shared):
    whole = await Upload(shared).send(MIB, more=False)
    oldest, younger = await Upload(shared).send(MIB - 1), await Upload(shared).send(MIB)
    await oldest.send(1)  # trickling does not save it
    newcomer = await Upload(shared).send(MIB, more=False)
    await younger.send(0, more=False)
    assert [await one.size() for one in (whole, younger, newcomer)] == [MIB] * 3
    with pytest.raises(Overloaded, match="the oldest"):
        await oldest.size()
    assert (shared.used, shared.uploads) == (3 * MIB, {})


async def test_no_upload_is_ended_in_vain(shared):
    await Upload(shared).send(2 * MIB, more=False)
    unfinished, newcomer = await Upload(shared).send(MIB), await Upload(shared).send(2 * MIB)
    with pytest.raises(Overloaded, match="limit of 3 MiB"):
        await newcomer.size()
    await unfinished.send(0, more=False)
    assert await unfinished.size() == MIB
