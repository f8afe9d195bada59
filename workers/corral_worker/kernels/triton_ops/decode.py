"""Paged decode attention, in the manner of Flash-Decoding.

The query heads of one KV head are processed together, so each key is read once. Contexts are split into parts of one
length, so that a long one gets as much of the GPU as it has of the work. A second kernel merges each context's parts.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from corral_worker.kernels.base import Batch
from corral_worker.kernels.triton_ops.flash import attend_span, padded, pipeline_stages, score_scale

_KEY_BLOCK = 64
# Enough for several programs on each SM of a large GPU.
_TARGET_PROGRAMS = 1024
_MIN_PART_TOKENS = 2 * _KEY_BLOCK
_JOIN_BLOCK = 32


class Parts(NamedTuple):
    """On the device, and of sizes that depend only on the number of sequences, so that a CUDA graph can replay it."""

    length: Tensor  # [], the tokens in each part but a sequence's last
    firsts: Tensor  # [sequences + 1], each sequence's first part, and the number of parts
    owners: Tensor  # [most parts], each part's sequence; the number of sequences for a part that is not needed


def split(lengths: Tensor, kv_heads: int) -> Parts:
    wanted = triton.cdiv(_TARGET_PROGRAMS, kv_heads)
    blocks = (lengths.sum() + (wanted * _KEY_BLOCK - 1)) // (wanted * _KEY_BLOCK)
    length = (blocks * _KEY_BLOCK).clamp(min=_MIN_PART_TOKENS)
    ends = ((lengths + length - 1) // length).cumsum(0)
    # Rounding up adds less than one part for each sequence.
    numbers = torch.arange(wanted + len(lengths), device=lengths.device)
    return Parts(length, torch.nn.functional.pad(ends, (1, 0)), torch.searchsorted(ends, numbers, right=True))


@triton.jit(do_not_specialize=["sequences", "table_stride"])
def _attend_part(
    queries: tl.tensor,
    cache: tl.tensor,
    page_table: tl.tensor,
    positions: tl.tensor,
    part_length: tl.tensor,
    first_parts: tl.tensor,
    owners: tl.tensor,
    part_outs: tl.tensor,
    part_lse: tl.tensor,
    sequences: tl.tensor,
    query_stride: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
) -> None:
    kv_head, part = tl.program_id(0), tl.program_id(1)
    sequence = tl.load(owners + part)
    if sequence >= sequences:
        return
    span = tl.load(part_length).to(tl.int32)
    start = tl.multiple_of((part - tl.load(first_parts + sequence).to(tl.int32)) * span, KEY_BLOCK)
    end = tl.minimum(start + span, tl.load(positions + sequence).to(tl.int32) + 1)

    members, columns = tl.arange(0, GROUP_BLOCK), tl.arange(0, HEAD_BLOCK)[None, :]
    heads = kv_head * GROUP + members
    inside = (members < GROUP)[:, None] & (columns < HEAD_SIZE)
    query = tl.load(queries + sequence * query_stride + heads[:, None] * HEAD_SIZE + columns, inside, 0)
    out, row_max, row_sum = attend_span(
        tl.zeros((GROUP_BLOCK, HEAD_BLOCK), tl.float32),
        tl.full((GROUP_BLOCK,), float("-inf"), tl.float32),
        tl.zeros((GROUP_BLOCK,), tl.float32),
        query, end - 1, cache + kv_head * HEAD_SIZE, page_table + sequence * table_stride, start, end, scale,
        KV_HEADS, HEAD_SIZE, KEY_BLOCK, IS_MASKED=True,
    )  # fmt: skip
    at = part * KV_HEADS * GROUP + heads
    tl.store(part_outs + at[:, None] * HEAD_SIZE + columns, out / row_sum[:, None], inside)
    tl.store(part_lse + at, row_max + tl.log2(row_sum), members < GROUP)


@triton.jit
def _join_parts(
    part_outs: tl.tensor,
    part_lse: tl.tensor,
    first_parts: tl.tensor,
    out: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    PART_BLOCK: tl.constexpr,
) -> None:
    head, heads, sequence = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    first, end = tl.load(first_parts + sequence).to(tl.int32), tl.load(first_parts + sequence + 1).to(tl.int32)
    columns = tl.arange(0, HEAD_BLOCK)
    total = tl.zeros((HEAD_BLOCK,), tl.float32)
    largest, weight = tl.full((), float("-inf"), tl.float32), tl.full((), 0.0, tl.float32)
    for block in range(first, end, PART_BLOCK):
        parts = block + tl.arange(0, PART_BLOCK)
        at = parts * heads + head
        lse = tl.load(part_lse + at, parts < end, float("-inf"))
        inside = (parts < end)[:, None] & (columns < HEAD_SIZE)[None, :]
        outs = tl.load(part_outs + at[:, None] * HEAD_SIZE + columns[None, :], inside, 0)
        new_largest = tl.maximum(largest, tl.max(lse))
        weights, rescale = tl.exp2(lse - new_largest), tl.exp2(largest - new_largest)
        total = total * rescale + tl.sum(outs * weights[:, None], 0)
        largest, weight = new_largest, weight * rescale + tl.sum(weights)
    tl.store(out + (sequence * heads + head) * HEAD_SIZE + columns, total / weight, columns < HEAD_SIZE)


def attend(batch: Batch, parts: Parts, queries: Tensor, cache: Tensor, out: Tensor) -> None:
    """Write attention for the batch's first sequences, its decodes, to the same rows of `out`."""
    _, heads, head_size = queries.shape
    kv_heads, head_block, sequences = cache.shape[1] // 2, padded(head_size), len(parts.firsts) - 1
    outs = queries.new_empty((len(parts.owners), heads, head_size), dtype=torch.float32)
    lse = outs.new_empty(outs.shape[:-1])
    _attend_part[kv_heads, len(parts.owners)](
        *(queries, cache, batch.page_table, batch.positions, *parts, outs, lse),
        *(sequences, queries.stride(0), batch.page_table.stride(0), score_scale(head_size)),
        *(kv_heads, heads // kv_heads, head_size, padded(heads // kv_heads), head_block, _KEY_BLOCK),
        num_warps=4,
        num_stages=pipeline_stages(queries.dtype, head_size),
    )
    _join_parts[heads, sequences](outs, lse, parts.firsts, out, head_size, head_block, _JOIN_BLOCK)
