"""The KV cache's tensors: their size and layout, and copies to and from host memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from corral_worker.kernels import PAGE_SIZE
from corral_worker.models.config import ModelConfig
from corral_worker.raw import RawTensor


def page_bytes(config: ModelConfig, dtype: torch.dtype) -> int:
    return config.layers * PAGE_SIZE * 2 * config.kv_heads * config.head_size * dtype.itemsize


def allocate_cache(config: ModelConfig, pages: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, ...]:
    """One tensor per layer, `[slots, 2 * kv_heads, head_size]`: a slot's key heads, then its value heads.

    The memory is uninitialized, so on a CPU it becomes resident only as pages are used. An unwritten slot may hold
    NaN, which survives masking, so kernels must never read one.
    """
    shape = (config.layers, pages * PAGE_SIZE, 2 * config.kv_heads, config.head_size)
    return torch.empty(shape, dtype=dtype, device=device).unbind()


def read_pages(caches: Sequence[Tensor], pages: list[int], tokens: int) -> RawTensor:
    """`[layers, tokens, 2 * kv_heads, head_size]`, without the last page's unused slots, which hold stale data."""
    slots = _slots(pages, 0, tokens, caches[0].device)
    out = torch.empty(len(caches), tokens, *caches[0].shape[1:], dtype=caches[0].dtype)
    for layer, cache in zip(out, caches, strict=True):  # layer by layer, to need little GPU memory
        layer.copy_(cache.index_select(0, slots))
    return RawTensor.from_torch(out)


def write_pages(caches: Sequence[Tensor], pages: list[int], start: int, kv: RawTensor) -> None:
    """Skips the tokens before `start`: they are in the prefix cache, in pages that may be shared."""
    slots = _slots(pages, start, kv.shape[1], caches[0].device)
    for layer, cache in zip(kv.to_torch(), caches, strict=True):
        cache.index_copy_(0, slots, layer[start:].to(cache.device))


def _slots(pages: list[int], start: int, stop: int, device: torch.device) -> Tensor:
    return (torch.tensor(pages)[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE)).flatten()[start:stop].to(device)
