"""A tensor as bytes in main memory, for the code that must not import torch."""

import math
from dataclasses import dataclass

FLOAT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


@dataclass(frozen=True, eq=False)
class RawTensor:
    """Little-endian and row-major. Nothing writes to `data` once it is here."""

    dtype: str
    shape: tuple[int, ...]
    data: memoryview  # flat, of bytes

    def __post_init__(self) -> None:
        if self.dtype not in FLOAT_BYTES or self.data.nbytes != math.prod(self.shape) * FLOAT_BYTES[self.dtype]:
            raise ValueError(f"{self.data.nbytes} bytes are no {self.dtype} tensor of shape {list(self.shape)}")

    def rows(self, start: int, stop: int) -> "RawTensor":
        """A view of part of the first dimension."""
        stop, size = min(stop, self.shape[0]), self.data.nbytes // self.shape[0]
        return RawTensor(self.dtype, (stop - start, *self.shape[1:]), self.data[start * size : stop * size])
