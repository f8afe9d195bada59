"""Paged flash attention for prefills. All keys are read from the cache, so a cached prefix is no special case."""

import triton
import triton.language as tl
from torch import Tensor

from corral_worker.kernels.base import Batch
from corral_worker.kernels.triton_ops.flash import attend_span, padded, pipeline_stages, score_scale

_KEY_BLOCK = 64
_QUERY_BYTES = 16 << 10


@triton.jit(do_not_specialize=["first_sequence", "table_stride"])
def _attend(
    queries: tl.tensor,
    cache: tl.tensor,
    page_table: tl.tensor,
    positions: tl.tensor,
    first_rows: tl.tensor,
    out: tl.tensor,
    first_sequence: tl.tensor,
    query_stride: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
) -> None:
    head, sequence = tl.program_id(0), (first_sequence + tl.program_id(2)).to(tl.int64)
    # The last queries see the most keys, so they start first.
    block = tl.num_programs(1) - 1 - tl.program_id(1)
    first_row = tl.load(first_rows + sequence) + block * QUERY_BLOCK
    count = (tl.load(first_rows + sequence + 1) - first_row).to(tl.int32)
    if count <= 0:
        return
    first_position = tl.load(positions + first_row).to(tl.int32)
    end = first_position + tl.minimum(count, QUERY_BLOCK)
    seen_by_all = first_position // KEY_BLOCK * KEY_BLOCK

    rows, columns = tl.arange(0, QUERY_BLOCK)[:, None], tl.arange(0, HEAD_BLOCK)[None, :]
    inside = (rows < count) & (columns < HEAD_SIZE)
    query = tl.load(queries + first_row * query_stride + (rows * query_stride + head * HEAD_SIZE + columns), inside, 0)
    keys, pages = cache + head // GROUP * HEAD_SIZE, page_table + sequence * table_stride
    total = tl.zeros((QUERY_BLOCK, HEAD_BLOCK), tl.float32)
    row_max, row_sum = tl.full((QUERY_BLOCK,), float("-inf"), tl.float32), tl.zeros((QUERY_BLOCK,), tl.float32)
    last_visible = first_position + rows
    total, row_max, row_sum = attend_span(
        total, row_max, row_sum, query, last_visible, keys, pages, 0, seen_by_all, scale,
        KV_HEADS, HEAD_SIZE, KEY_BLOCK, IS_MASKED=False,
    )  # fmt: skip
    total, row_max, row_sum = attend_span(
        total, row_max, row_sum, query, last_visible, keys, pages, seen_by_all, end, scale,
        KV_HEADS, HEAD_SIZE, KEY_BLOCK, IS_MASKED=True,
    )  # fmt: skip
    width = KV_HEADS * GROUP * HEAD_SIZE
    tl.store(out + first_row * width + (rows * width + head * HEAD_SIZE + columns), total / row_sum[:, None], inside)


def attend(batch: Batch, first_sequence: int, queries: Tensor, cache: Tensor, out: Tensor) -> None:
    """Write attention for the sequences from `first_sequence` on, the batch's prefills, to their rows of `out`."""
    _, heads, head_size = queries.shape
    kv_heads, lengths = cache.shape[1] // 2, batch.query_lengths[first_sequence:]
    # As many queries as fit in registers: 128 of 64 half-precision values.
    query_block = min(max(_QUERY_BYTES // (padded(head_size) * queries.dtype.itemsize), 16), 128)
    _attend[heads, triton.cdiv(max(lengths), query_block), len(lengths)](
        *(queries, cache, batch.page_table, batch.positions, batch.first_rows, out),
        *(first_sequence, queries.stride(0), batch.page_table.stride(0), score_scale(head_size)),
        *(kv_heads, heads // kv_heads, head_size, padded(head_size), query_block, _KEY_BLOCK),
        num_warps=max(query_block // 16, 4),
        num_stages=pipeline_stages(queries.dtype, head_size),
    )
