"""The KV cache's tensors: their size and layout."""

import torch
from torch import Tensor

from corral_worker.kernels import PAGE_SIZE
from corral_worker.models.config import ModelConfig


def page_bytes(config: ModelConfig, dtype: torch.dtype) -> int:
    return config.layers * PAGE_SIZE * 2 * config.kv_heads * config.head_size * dtype.itemsize


def allocate_cache(config: ModelConfig, pages: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`[layers, slots, 2 * kv_heads, head_size]`: a slot's key heads, then its value heads.

    The memory is uninitialized, so on a CPU it becomes resident only as pages are used. An unwritten slot may hold
    NaN, which survives masking, so kernels must never read one.
    """
    shape = (config.layers, pages * PAGE_SIZE, 2 * config.kv_heads, config.head_size)
    return torch.empty(shape, dtype=dtype, device=device)
