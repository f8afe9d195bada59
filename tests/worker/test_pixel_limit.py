"""The limit on pixels that wait for the vision tower."""

import asyncio
import mmap
from unittest.mock import Mock

import pytest

from corral_protos.worker_admin_pb2 import Record
from corral_worker.errors import QueueFull
from corral_worker.multimodal.encoder import ImageEncoder
from corral_worker.raw import RawTensor


async def test_an_image_is_refused_while_a_gibibyte_of_pixels_waits():
    # Never written, so it takes no memory.
    half = RawTensor("float32", (1, 1 << 27), memoryview(mmap.mmap(-1, 1 << 29)))
    tiny = RawTensor("float32", (1, 1), memoryview(bytes(4)))
    queue = ImageEncoder(Mock(max_batch_tiles=1, run=lambda tiles: tiny), 0, on_failure=Mock())
    waiting = [queue.submit(name, half, Record()) for name in (b"first", b"second")]
    with pytest.raises(QueueFull):
        queue.submit(b"third", tiny, Record())
    await asyncio.gather(*waiting)
    assert (await queue.submit(b"third", tiny, Record())).shape == tiny.shape
