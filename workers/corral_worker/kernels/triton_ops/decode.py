"""Paged decode attention, in the manner of Flash-Decoding.

The query heads of one KV head are processed together, so each key is read once. A small batch would leave most of a
GPU idle, so each context is split into parts, and a second kernel merges their results.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from corral_worker.kernels import PAGE_SIZE
from corral_worker.kernels.base import Batch
from corral_worker.kernels.triton_ops.flash import attend_span, padded, pipeline_stages, score_scale

_KEY_BLOCK = 64
# Enough for a few programs on each SM of a large GPU.
_TARGET_PROGRAMS = 512
MAX_PARTS = 32


@triton.jit(do_not_specialize=["table_stride"])
def _attend_part(
    queries: tl.tensor,
    cache: tl.tensor,
    page_table: tl.tensor,
    positions: tl.tensor,
    part_outs: tl.tensor,
    part_lse: tl.tensor,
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
    kv_head, part, sequence = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    parts = tl.num_programs(1)
    length = tl.load(positions + sequence).to(tl.int32) + 1
    span = tl.cdiv(length, parts * KEY_BLOCK) * KEY_BLOCK
    start = part * span
    if start >= length:
        return
    end = tl.minimum(start + span, length)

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
    at = (sequence * KV_HEADS * GROUP + heads) * parts + part
    tl.store(part_outs + at[:, None] * HEAD_SIZE + columns, out / row_sum[:, None], inside)
    tl.store(part_lse + at, row_max + tl.log2(row_sum), members < GROUP)


@triton.jit(do_not_specialize=["parts"])
def _join_parts(
    part_outs: tl.tensor,
    part_lse: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    PART_BLOCK: tl.constexpr,
) -> None:
    sequence = tl.program_id(1).to(tl.int64)
    head = sequence * tl.num_programs(0) + tl.program_id(0)
    length = tl.load(positions + sequence).to(tl.int32) + 1
    numbers, columns = tl.arange(0, PART_BLOCK), tl.arange(0, HEAD_BLOCK)
    # A short context leaves its last parts unwritten.
    written = numbers * tl.cdiv(length, parts * KEY_BLOCK) * KEY_BLOCK < length
    at = head * parts + numbers
    lse = tl.load(part_lse + at, written, float("-inf"))
    weights = tl.exp2(lse - tl.max(lse))
    outs = tl.load(
        part_outs + at[:, None] * HEAD_SIZE + columns[None, :], written[:, None] & (columns < HEAD_SIZE)[None, :], 0
    )
    tl.store(
        out + head * HEAD_SIZE + columns, tl.sum(outs * weights[:, None], 0) / tl.sum(weights), columns < HEAD_SIZE
    )


def attend(batch: Batch, sequences: int, queries: Tensor, cache: Tensor, out: Tensor) -> None:
    """Write attention for the batch's first `sequences`, its decodes, to the same rows of `out`."""
    _, heads, head_size = queries.shape
    kv_heads, head_block = cache.shape[1] // 2, padded(head_size)
    group, max_blocks = heads // kv_heads, triton.cdiv(batch.page_table.shape[1] * PAGE_SIZE, _KEY_BLOCK)
    parts = min(triton.cdiv(_TARGET_PROGRAMS, sequences * kv_heads), max_blocks, MAX_PARTS)
    outs = queries.new_empty((sequences, heads, parts, head_size), dtype=torch.float32)
    lse = outs.new_empty(outs.shape[:-1])
    _attend_part[kv_heads, parts, sequences](
        *(queries, cache, batch.page_table, batch.positions, outs, lse),
        *(queries.stride(0), batch.page_table.stride(0), score_scale(head_size)),
        *(kv_heads, group, head_size, padded(group), head_block, _KEY_BLOCK),
        num_warps=4,
        num_stages=pipeline_stages(queries.dtype),
    )
    _join_parts[heads, sequences](outs, lse, batch.positions, out, parts, head_size, head_block, _KEY_BLOCK, MAX_PARTS)
