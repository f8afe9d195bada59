import threading
from types import SimpleNamespace

import pytest

from corral_protos.worker_admin_pb2 import Record
from corral_worker.multimodal import encoder
from corral_worker.raw import RawTensor


async def encode(run, failures):
    images = encoder.ImageEncoder(SimpleNamespace(max_batch_tiles=1, run=run), 0, failures.append)
    await images.submit(b"hash", RawTensor("float32", (1, 1), memoryview(bytes(4))), Record())


async def test_a_tower_that_hangs_fails_its_image_and_the_worker(monkeypatch, cleanup):
    monkeypatch.setattr(encoder, "TOWER_TIMEOUT_SECS", 0.05)
    cleanup.callback((released := threading.Event()).set)
    with pytest.raises(RuntimeError, match="did not finish") as caught:
        await encode(lambda tiles: released.wait(), failures := [])
    assert failures == [caught.value]


async def test_an_image_that_finds_no_memory_fails_alone():
    with pytest.raises(MemoryError):
        await encode(lambda tiles: bytes(2**62), failures := [])
    assert failures == []
