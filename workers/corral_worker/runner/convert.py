"""Between torch's tensors and raw ones. In main memory, neither way copies."""

import torch
from torch import Tensor

from corral_worker.raw import RawTensor


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_raw(tensor: Tensor) -> RawTensor:
    flat = tensor.cpu().contiguous().flatten().view(torch.uint8)
    return RawTensor(dtype_name(tensor.dtype), tuple(tensor.shape), flat.numpy().data)


def from_raw(raw: RawTensor) -> Tensor:
    return torch.frombuffer(raw.data, dtype=getattr(torch, raw.dtype)).view(raw.shape)
