"""Paged attention in PyTorch: gather each context out of its pages, then use the fused dense kernel."""

from collections.abc import Iterator
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from corral_worker.cache.pages import PAGE_SIZE
from corral_worker.kernels.base import Batch
from corral_worker.kernels.sparse_decode import SparseDecode

# A group of decodes is padded to its longest context. These bound the copy, and the waste in it.
GROUP_SLOTS = 4096
GROUP_PADDING = 256


class GatheredAttention:
    """Sequences with several new tokens run one by one. If gathered, the others run in groups of similar length."""

    def __init__(self, batch: Batch, *, gathers_decodes: bool) -> None:
        self._batch, self._sparse_rows = batch, 0 if gathers_decodes else batch.decodes
        first_rows = [0, *accumulate(batch.query_lengths)]
        self._parts: list[_Prefill | _DecodeGroup] = [
            _Prefill(batch, i, first_rows[i]) for i in range(batch.decodes, len(batch.query_lengths))
        ]
        self._sparse: SparseDecode | None = None
        if gathers_decodes:
            groups = _similar_lengths(range(batch.decodes), batch.context_lengths)
            self._parts += (_DecodeGroup(batch, group) for group in groups)

    def __call__(self, queries: Tensor, cache: Tensor) -> Tensor:
        out = queries.new_empty(queries.shape)
        if self._sparse_rows:
            self._sparse = self._sparse or SparseDecode(self._batch, queries.shape[1], cache)
            out[: self._sparse_rows] = self._sparse(queries[: self._sparse_rows], cache)
        for part in self._parts:
            out[part.rows] = part.attend(queries[part.rows], cache)
        return out


class _Prefill:
    def __init__(self, batch: Batch, sequence: int, first_row: int) -> None:
        self.rows = slice(first_row, first_row + batch.query_lengths[sequence])
        context = torch.arange(batch.context_lengths[sequence], device=batch.slots.device)
        self._slots = _slots(batch.page_table[sequence, None], context[None])
        self._visible = context <= batch.positions[self.rows, None]

    def attend(self, queries: Tensor, cache: Tensor) -> Tensor:
        keys, values = _gather(cache, self._slots)
        if not cache.is_cpu:
            # On a GPU, a mask with shared heads leaves only the kernel that holds every score in memory.
            keys, values = (part.repeat_interleave(queries.shape[1] // part.shape[1], 1) for part in (keys, values))
        is_grouped = keys.shape[1] != queries.shape[1]
        out = scaled_dot_product_attention(
            queries.transpose(0, 1)[None], keys, values, self._visible, enable_gqa=is_grouped
        )
        return out[0].transpose(0, 1)


class _DecodeGroup:
    def __init__(self, batch: Batch, sequences: list[int]) -> None:
        device = batch.slots.device
        self.rows = torch.tensor(sequences, device=device)
        context = torch.arange(max(batch.context_lengths[i] for i in sequences), device=device)
        last = batch.positions[self.rows, None]
        # Padding repeats the sequence's own last slot: any other might hold NaN, which a mask lets through.
        self._slots = _slots(batch.page_table[sequences], context.minimum(last))
        self._visible = (context <= last)[:, None, None]

    def attend(self, queries: Tensor, cache: Tensor) -> Tensor:
        keys, values = _gather(cache, self._slots)
        # The heads that share a key head pose as its query positions, so each key is read once.
        grouped = queries.view(len(queries), keys.shape[1], -1, queries.shape[-1])
        return scaled_dot_product_attention(grouped, keys, values, self._visible).flatten(1, 2)


def _similar_lengths(sequences: range, lengths: list[int]) -> Iterator[list[int]]:
    group: list[int] = []
    padding = 0
    for sequence in sorted(sequences, key=lambda i: -lengths[i]):
        if group:
            longest = lengths[group[0]]
            padding += longest - lengths[sequence]
            if padding > GROUP_PADDING or longest * (len(group) + 1) > GROUP_SLOTS:
                yield group
                group, padding = [], 0
        group.append(sequence)
    if group:
        yield group


def _slots(page_table: Tensor, positions: Tensor) -> Tensor:
    return page_table.gather(1, positions // PAGE_SIZE) * PAGE_SIZE + positions % PAGE_SIZE


def _gather(cache: Tensor, slots: Tensor) -> tuple[Tensor, ...]:
    """Keys and values for `slots[sequences, context]`, each `[sequences, kv_heads, context, head_size]`."""
    gathered = cache.index_select(0, slots.flatten()).view(*slots.shape, *cache.shape[1:])
    return gathered.transpose(1, 2).chunk(2, dim=1)
