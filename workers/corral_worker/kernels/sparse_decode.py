"""Decode attention on a CPU, reading keys and values where they lie, since gathering them would take longer."""

import warnings

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from corral_worker.cache.pages import PAGE_SIZE
from corral_worker.kernels.base import Batch

warnings.filterwarnings("ignore", "Sparse (CSR tensor support is in beta|invariant checks are implicitly)")


class SparseDecode:
    """The cache is a table with a row for each slot and head. Each query head names the rows that it attends to."""

    def __init__(self, batch: Batch, heads: int, cache: Tensor) -> None:
        count, kv_heads = batch.decodes, cache.shape[1] // 2
        lengths = batch.positions[:count] + 1
        context = torch.arange(max(batch.context_lengths[:count]))
        visible = context < lengths[:, None]
        slots = batch.page_table[:count, context // PAGE_SIZE] * PAGE_SIZE + context % PAGE_SIZE
        # A sparse matrix wants each row's columns in order, which makes no difference to attention.
        slots = slots.masked_fill_(~visible, len(cache)).sort().values
        key_rows = slots[:, None] * 2 * kv_heads + (torch.arange(heads) // (heads // kv_heads))[:, None]
        self._places = visible[:, None].expand_as(key_rows).flatten().nonzero()[:, 0]
        key_rows = key_rows.take(self._places)
        self._value_rows = key_rows + kv_heads
        self._starts = torch.cat([lengths.new_zeros(1), lengths.repeat_interleave(heads).cumsum(0)])
        shape = (count * heads, len(cache) * 2 * kv_heads)
        self._pattern = torch.sparse_csr_tensor(
            self._starts, key_rows, cache.new_zeros(len(key_rows)), shape, check_invariants=False
        )
        self._scores = cache.new_full((count * heads, len(context)), -torch.inf)

    def __call__(self, queries: Tensor, cache: Tensor) -> Tensor:
        table, scale = cache.flatten(0, 1), queries.shape[-1] ** -0.5
        scores = torch.sparse.sampled_addmm(self._pattern, queries.flatten(0, 1), table.T, beta=0, alpha=scale).values()
        weights = self._scores.put_(self._places, scores).softmax(-1).take(self._places)
        return embedding_bag(self._value_rows, table, self._starts[:-1], mode="sum", per_sample_weights=weights).view(
            queries.shape
        )
