"""Copies a request's keys and values out of the cache, and into it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from corral_worker.cache.pages import PAGE_SIZE
from corral_worker.raw import RawTensor
from corral_worker.runner.convert import from_raw, to_raw


def read_pages(caches: Sequence[Tensor], pages: list[int], tokens: int) -> RawTensor:
    """`[layers, tokens, 2 * kv_heads, head_size]`. The last page's unused slots hold others' data, and stay here."""
    slots = _slots(pages, 0, tokens, caches[0].device)
    out = torch.empty(len(caches), tokens, *caches[0].shape[1:], dtype=caches[0].dtype)
    for layer, cache in zip(out, caches, strict=True):  # a layer at a time, since a GPU has no room for more
        layer.copy_(cache.index_select(0, slots))
    return to_raw(out)


def write_pages(caches: Sequence[Tensor], pages: list[int], start: int, kv: RawTensor) -> None:
    """The tokens before `start` are there already, in pages that others may share."""
    slots = _slots(pages, start, kv.shape[1], caches[0].device)
    for layer, cache in zip(from_raw(kv), caches, strict=True):
        cache.index_copy_(0, slots, layer[start:].to(cache.device))


def _slots(pages: list[int], start: int, stop: int, device: torch.device) -> Tensor:
    return (torch.tensor(pages)[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE)).flatten()[start:stop].to(device)
