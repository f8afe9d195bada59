"""A tensor as bytes in host memory, so that the server and the scheduler need not import torch."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

FLOAT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


@dataclass(frozen=True, eq=False)
class RawTensor:
    """Little-endian, row-major and never changed once filled. Converting to or from a CPU tensor does not copy."""

    dtype: str
    shape: tuple[int, ...]
    data: memoryview  # flat, of bytes

    def __post_init__(self) -> None:
        if self.dtype not in FLOAT_BYTES or self.data.nbytes != math.prod(self.shape) * FLOAT_BYTES[self.dtype]:
            raise ValueError(f"{self.data.nbytes} bytes do not make a {self.dtype} tensor of shape {list(self.shape)}")

    @classmethod
    def empty(cls, dtype: str, shape: tuple[int, ...]) -> "RawTensor":
        """For its maker to fill. NumPy raises `MemoryError` if there is no room, where PyTorch's error has no type."""
        import numpy as np

        return cls(dtype, shape, np.empty(math.prod(shape) * FLOAT_BYTES[dtype], np.uint8).data)

    @classmethod
    def from_torch(cls, tensor: "Tensor") -> "RawTensor":
        import torch

        flat = tensor.cpu().contiguous().flatten().view(torch.uint8)
        return cls(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), flat.numpy().data)

    def to_torch(self) -> "Tensor":
        import torch

        return torch.frombuffer(self.data, dtype=getattr(torch, self.dtype)).view(self.shape)

    def rows(self, start: int, stop: int) -> "RawTensor":
        """A view of `[start:stop]` along the first dimension."""
        stop, size = min(stop, self.shape[0]), self.data.nbytes // self.shape[0]
        return RawTensor(self.dtype, (stop - start, *self.shape[1:]), self.data[start * size : stop * size])
