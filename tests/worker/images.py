"""Images for the tiny vision model, as a router would send them."""

import hashlib
import os
import uuid
import zlib
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import torch
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import tokenspeed_scheduler_pb2 as pb

from tests.support.tiny_vision_model import IMAGE_TOKEN, TILE_SIZE, TILE_TOKENS
from tests.worker.process import request

SHM = Path("/dev/shm")
_PICTURES_MADE = Counter()

# While the file exists, the tower does not finish a tile.
GATED_TOWER = """
import os, time
from corral_worker.engine.runner import VisionRunner

run = VisionRunner.run

def gated(self, pixels):
    while os.path.exists({gate!r}):
        time.sleep(0.01)
    return run(self, pixels)

VisionRunner.run = gated
"""


@contextmanager
def closed(gate):
    gate.touch()
    try:
        yield
    finally:
        gate.unlink()


def picture(tiles=1):
    """One that no cache has seen, though the same in every run, with values that every dtype holds exactly."""
    test = os.environ["PYTEST_CURRENT_TEST"]
    _PICTURES_MADE[test] += 1
    generator = torch.Generator().manual_seed(zlib.crc32(f"{test} {_PICTURES_MADE[test]}".encode()))
    return torch.randint(-64, 64, (tiles, 3, TILE_SIZE, TILE_SIZE), generator=generator) / 64


def tensor_bytes(tensor):
    return tensor.contiguous().view(torch.uint8).numpy().tobytes()


def inline(tensor):
    return pb.TensorData(
        shape=tensor.shape, dtype=str(tensor.dtype).removeprefix("torch."), inline=tensor_bytes(tensor)
    )


def with_images(*pictures, text=(50, 60, 70), **fields):
    """A request whose tiles are set apart by a token, so some lie across two pages."""
    prompt, items = [1, 44], []
    for pixels in pictures:
        item = pb.MultimodalItem(
            modality=common_pb2.IMAGE,
            content_hash=hashlib.sha256(tensor_bytes(pixels)).digest(),
            encoder_input=inline(pixels),
            placeholder_token_id=IMAGE_TOKEN,
        )
        for _ in pixels:
            item.placeholders.add(offset=len(prompt) + 1, length=TILE_TOKENS)
            prompt += [4, *[IMAGE_TOKEN] * TILE_TOKENS]
        items.append(item)
    return request([*prompt, *text], mm_inputs={"items": items}, **fields)


def move_to_shm(tensor, cleanup, offset=0):
    """Returns the file."""
    path = SHM / f"corral-test-{uuid.uuid4().hex}"
    cleanup.callback(path.unlink, missing_ok=True)
    data = tensor.inline
    path.write_bytes(bytes(offset) + data)
    tensor.shm.CopyFrom(common_pb2.ShmHandle(name=path.name, offset=offset, nbytes=len(data)))
    return path
