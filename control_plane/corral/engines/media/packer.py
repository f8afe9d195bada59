"""Tensors for one call to one worker."""

import struct
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple, Self

from corral.domain.engine_errors import Unsupported
from corral.domain.images import Image
from corral.engines.media.shared import SharedFiles

_DTYPES = ("float32", "bfloat16", "float16", "uint8")
_MIN_SHARED_BYTES = 64 << 10


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    data: memoryview

    @classmethod
    def of_integers(cls, values: Sequence[int], *shape: int) -> Self:
        return cls(shape, "int64", memoryview(struct.pack(f"<{len(values)}q", *values)))

    @classmethod
    def of_ones(cls, *shape: int) -> Self:
        return cls(shape, "uint8", memoryview(b"\1" * prod(shape)))


class Packer:
    """Keep it open until the worker has read the tensors. Its exit removes the files that the worker has not.

    A worker unlinks what it reads, so a message is good for one call. Packing may run in a thread, even past the exit.
    """

    def __init__(self, dtype: str, shared: bool) -> None:
        if dtype not in _DTYPES:
            raise Unsupported(f"The worker wants its images as {dtype[:40]!r}; Corral sends {', '.join(_DTYPES)}")
        self._dtype = dtype
        self._files = SharedFiles() if shared else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._files:
            self._files.close()

    def pixels(self, images: Sequence[Image]) -> Tensor:
        """The images' tiles or patches, joined along the first dimension."""
        from corral.engines.media.values import pixel_values  # late, as it loads NumPy

        pixels = [image.pixels for image in images]
        shape = (sum(one.shape[0] for one in pixels), *pixels[0].shape[1:])
        return Tensor(shape, self._dtype, pixel_values(pixels, self._dtype))

    def fill(self, message: Any, tensor: Tensor) -> None:
        """Write a tensor into any protocol's TensorData. In place, since protobuf copies a message that it is given."""
        message.shape[:], message.dtype = tensor.shape, tensor.dtype
        size = len(tensor.data)
        if "shm" not in message.DESCRIPTOR.fields_by_name:
            message.data = bytes(tensor.data)
        elif self._files and size >= _MIN_SHARED_BYTES and (name := self._files.write(tensor.data)):
            message.shm.name, message.shm.nbytes, message.shm.owner_id = name, size, self._files.owner
        else:
            message.inline = bytes(tensor.data)


def grid_tensors(images: Sequence[Image]) -> dict[str, Tensor]:
    """Qwen's side tensors. Its positions depend on them, so every leg gets them."""
    grids = [count for image in images for count in image.pixels.grid or ()]
    if not grids:
        return {}
    return {
        "image_grid_thw": Tensor.of_integers(grids, len(images), 3),
        "patches_per_image": Tensor.of_integers([image.pixels.shape[0] for image in images], len(images)),
    }
