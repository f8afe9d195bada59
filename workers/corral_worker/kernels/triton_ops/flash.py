"""The inner loop of both attention kernels: an online softmax over paged keys and values."""

import math

import torch
import triton
import triton.language as tl

from corral_worker.kernels import PAGE_SIZE

_PAGE_SIZE = tl.constexpr(PAGE_SIZE)


def score_scale(head_size: int) -> float:
    """The attention scale, times log2(e) because the kernels use exp2."""
    return math.log2(math.e) / math.sqrt(head_size)


def padded(size: int) -> int:
    """`tl.dot` needs each dimension to be a power of two, and at least 16."""
    return max(1 << (size - 1).bit_length(), 16)


def pipeline_stages(dtype: torch.dtype, head_size: int) -> int:
    """Stages prefetch into shared memory. AMD GPUs have too little for that, and float32 needs too much.

    A key's address depends on a load of its page, which takes half of the stages. So five give two buffers for keys
    and two for values, and three give one each, which is all that fits for the widest heads.
    """
    if torch.version.hip or dtype.itemsize > 2:
        return 1
    return 5 if head_size <= 128 else 3


@triton.jit
def attend_span(
    out: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    queries: tl.tensor,
    last_visible: tl.tensor,
    head_keys: tl.tensor,
    pages: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    IS_MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Accumulate key positions `start` to `end` into each row's output, maximum score and softmax denominator.

    Without `IS_MASKED`, the span must be whole blocks, visible to every row. `start` must be visible to every row.
    """
    columns = tl.arange(0, queries.shape[1])[None, :]
    for block in range(start, end, KEY_BLOCK):
        positions = block + tl.arange(0, KEY_BLOCK)
        inside = columns < HEAD_SIZE
        if IS_MASKED:
            # A slot past the end may hold NaN, and 0 * NaN is NaN.
            inside = inside & (positions < end)[:, None]
            page = tl.load(pages + positions // _PAGE_SIZE, positions < end, 0)
        else:
            page = tl.load(pages + positions // _PAGE_SIZE)
        slots = page * _PAGE_SIZE + positions % _PAGE_SIZE
        keys_at = head_keys + slots[:, None] * (2 * KV_HEADS * HEAD_SIZE) + columns
        scores = tl.dot(queries, tl.trans(tl.load(keys_at, inside, 0)), input_precision="ieee") * scale
        if IS_MASKED:
            scores = tl.where(positions[None, :] <= last_visible, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        values = tl.load(keys_at + KV_HEADS * HEAD_SIZE, inside, 0)
        out = tl.dot(weights.to(values.dtype), values, out * rescale[:, None], input_precision="ieee")
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)
    return out, row_max, row_sum
