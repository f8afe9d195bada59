import asyncio

import pytest

from corral_protos.worker_admin_pb2 import Record
from corral_worker.errors import QueueFull
from corral_worker.raw import RawTensor
from corral_worker.server import embeddings as module
from corral_worker.server.embeddings import Embeddings


class Echo:
    """A tower that gives each tile back, and fails on one that says so."""

    tiles_at_once = 1

    def __init__(self):
        self.seen = []

    def run(self, pixels):
        self.seen.append(bytes(pixels.data))
        if self.seen[-1] == b"fail":
            raise RuntimeError("out of memory")
        return pixels


def submit(embeddings, data):
    return embeddings.submit(data, RawTensor("float32", (len(data) // 4, 1), memoryview(data)), Record())


async def test_the_least_recently_used_embedding_makes_room():
    tower = Echo()
    embeddings = Embeddings(tower, cache_bytes=8)
    for data in (b"aaaa", b"bbbb", b"aaaa", b"cccc", b"1111" + b"2222" + b"3333", b"aaaa", b"bbbb"):
        assert (await submit(embeddings, data)).data == data
    assert tower.seen == [b"aaaa", b"bbbb", b"cccc", b"1111", b"2222", b"3333", b"bbbb"]


async def test_queued_pixels_are_bounded_and_unwanted_ones_dropped(monkeypatch):
    monkeypatch.setattr(module, "MOST_QUEUED_BYTES", 12)
    tower = Echo()
    embeddings = Embeddings(tower, cache_bytes=0)
    failing, unwanted, wanted = (submit(embeddings, data) for data in (b"fail", b"bbbb", b"cccc"))
    with pytest.raises(QueueFull):
        submit(embeddings, b"dddd")
    unwanted.cancel()
    error, _ = await asyncio.gather(failing, wanted, return_exceptions=True)
    assert isinstance(error, RuntimeError)
    assert (tower.seen, embeddings.queued_bytes) == ([b"fail", b"cccc"], 0)
