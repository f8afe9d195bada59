import threading
from types import SimpleNamespace

import pytest

from corral_protos.worker_admin_pb2 import Record
from corral_worker.multimodal import encoder
from corral_worker.raw import RawTensor


async def test_a_tower_that_hangs_fails_its_image(monkeypatch, cleanup):
    monkeypatch.setattr(encoder, "TOWER_TIMEOUT_SECS", 0.05)
    cleanup.callback((released := threading.Event()).set)
    tower = SimpleNamespace(max_batch_tiles=1, run=lambda tiles: released.wait())
    with pytest.raises(RuntimeError, match="did not finish"):
        await encoder.ImageEncoder(tower, 0).submit(
            b"hash", RawTensor("float32", (1, 1), memoryview(bytes(4))), Record()
        )
