"""The memory behind the pages."""

import torch

from corral_worker.cache.pages import PAGE_SIZE
from corral_worker.models.config import ModelConfig


def page_bytes(config: ModelConfig, dtype: torch.dtype) -> int:
    return config.layers * PAGE_SIZE * 2 * config.kv_heads * config.head_size * dtype.itemsize


def allocate_cache(
    config: ModelConfig, pages: int, dtype: torch.dtype, device: torch.device
) -> tuple[torch.Tensor, ...]:
    """One tensor a layer, `[slots, 2 * kv_heads, head_size]`: a slot's key heads, then its value heads.

    The memory is left untouched, so on a CPU it becomes resident only as pages are used. A slot that
    a request has not written may hold anything, NaN included: masking it is not enough, never read it.
    """
    shape = (config.layers, pages * PAGE_SIZE, 2 * config.kv_heads, config.head_size)
    return torch.empty(shape, dtype=dtype, device=device).unbind()
