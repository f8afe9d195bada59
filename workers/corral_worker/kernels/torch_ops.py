"""The kernels in plain PyTorch: the CPU path, and the reference for the Triton kernels."""

import warnings
from collections.abc import Iterator
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import embedding_bag, scaled_dot_product_attention

from corral_worker.copies import upload_ints
from corral_worker.kernels import PAGE_SIZE, torch_sampling
from corral_worker.kernels.base import Batch, HeadNorm, PagedAttention, Rotation

# Beyond this context length, keys fall out of the CPU's cache between the query heads that share them.
MAX_SPARSE_CONTEXT = 1024
# A group of decodes is padded to its longest context. These limit the gathered slots, and the padding among them.
MAX_GROUP_SLOTS = 4096
MAX_GROUP_PADDING = 256

warnings.filterwarnings("ignore", "Sparse (CSR tensor support is in beta|invariant checks are implicitly)")


class TorchKernels:
    name = "torch"

    draw = staticmethod(torch_sampling.draw)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return functional.rms_norm(residual.add_(x), weight.shape, weight, eps)

    def rotate_and_store(
        self, qkv: Tensor, norm: HeadNorm | None, rotation: Rotation, cache: Tensor, slots: Tensor
    ) -> Tensor:
        stored_heads = cache.shape[1]
        queries_and_keys = qkv[:, : -(stored_heads // 2)]
        if norm:
            queries_and_keys.copy_(
                functional.rms_norm(queries_and_keys, qkv.shape[-1:], eps=norm.eps).mul_(norm.weight)
            )
        swapped = queries_and_keys.roll(qkv.shape[-1] // 2, dims=-1)
        queries_and_keys.mul_(rotation.cos).addcmul_(swapped, rotation.sin)
        cache.index_copy_(0, slots, qkv[:, -stored_heads:])
        return qkv[:, :-stored_heads]

    def paged_attention(self, batch: Batch) -> PagedAttention:
        is_short = max(batch.context_lengths[: batch.decodes], default=0) <= MAX_SPARSE_CONTEXT
        return GatheredAttention(batch, gathers_decodes=not (batch.slots.is_cpu and is_short))

    def silu_and_multiply(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, dim=-1)
        return functional.silu(gate).mul_(up)


class GatheredAttention:
    """Paged attention that copies each context out of its pages, and calls the fused dense kernel.

    Prefills run one at a time. Decodes run in groups of similar length, or without a copy in `SparseDecode`.
    """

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
            # On a GPU, a mask together with GQA falls back to the kernel that materializes all scores.
            keys, values = (part.repeat_interleave(queries.shape[1] // part.shape[1], 1) for part in (keys, values))
        is_grouped = keys.shape[1] != queries.shape[1]
        out = scaled_dot_product_attention(
            queries.transpose(0, 1)[None], keys, values, self._visible, enable_gqa=is_grouped
        )
        return out[0].transpose(0, 1)


class _DecodeGroup:
    def __init__(self, batch: Batch, sequences: list[int]) -> None:
        device = batch.slots.device
        (self.rows,) = upload_ints(device, sequences)
        context = torch.arange(max(batch.context_lengths[i] for i in sequences), device=device)
        last = batch.positions[self.rows, None]
        # Padding repeats the sequence's own last slot: an unwritten one may hold NaN, which survives masking.
        self._slots = _slots(batch.page_table[self.rows], context.minimum(last))
        self._visible = (context <= last)[:, None, None]

    def attend(self, queries: Tensor, cache: Tensor) -> Tensor:
        keys, values = _gather(cache, self._slots)
        # Treat the query heads of one KV head as query positions, so that each key is read once.
        grouped = queries.view(len(queries), keys.shape[1], -1, queries.shape[-1])
        return scaled_dot_product_attention(grouped, keys, values, self._visible).flatten(1, 2)


def _similar_lengths(sequences: range, lengths: list[int]) -> Iterator[list[int]]:
    group: list[int] = []
    padding = 0
    for sequence in sorted(sequences, key=lambda i: -lengths[i]):
        if group:
            longest = lengths[group[0]]
            padding += longest - lengths[sequence]
            if padding > MAX_GROUP_PADDING or longest * (len(group) + 1) > MAX_GROUP_SLOTS:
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


class SparseDecode:
    """Decode attention on a CPU that reads the cache in place, which is faster than gathering it.

    The cache is viewed as a matrix with a row for each slot and head. A sparse pattern selects each query head's rows.
    """

    def __init__(self, batch: Batch, heads: int, cache: Tensor) -> None:
        count, kv_heads = batch.decodes, cache.shape[1] // 2
        lengths = batch.positions[:count] + 1
        context = torch.arange(max(batch.context_lengths[:count]))
        visible = context < lengths[:, None]
        slots = batch.page_table[:count, context // PAGE_SIZE] * PAGE_SIZE + context % PAGE_SIZE
        # CSR needs sorted columns, and attention does not depend on the order of keys.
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
