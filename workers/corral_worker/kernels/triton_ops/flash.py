"""The inner loop of both attention kernels: an online softmax over keys and values that lie in pages."""

import math

import torch
import triton
import triton.language as tl

from corral_worker.cache.pages import PAGE_SIZE

_PAGE_SIZE = tl.constexpr(PAGE_SIZE)


def score_scale(head_size: int) -> float:
    """For a softmax in base 2."""
    return math.log2(math.e) / math.sqrt(head_size)


def padded(size: int) -> int:
    """A side of a matrix product is a power of two, and at least 16."""
    return max(1 << (size - 1).bit_length(), 16)


def pipeline_stages(dtype: torch.dtype) -> int:
    """More stages load keys and values further ahead, into shared memory, of which AMD's GPUs have less."""
    return 1 if torch.version.hip or dtype.itemsize > 2 else 3


@triton.jit
def attend_span(
    out: tl.tensor,
    peak: tl.tensor,
    mass: tl.tensor,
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
    IS_RAGGED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold positions `start` to `end` into each row's weighted sum, highest score and sum of weights.

    Unless it is ragged, the span is whole blocks that every row sees. Every row must see its first position.
    """
    columns = tl.arange(0, queries.shape[1])[None, :]
    for block in range(start, end, KEY_BLOCK):
        positions = block + tl.arange(0, KEY_BLOCK)
        inside = columns < HEAD_SIZE
        if IS_RAGGED:
            # A slot past the end may hold NaN, which a weight of 0 would not hide.
            inside = inside & (positions < end)[:, None]
            page = tl.load(pages + positions // _PAGE_SIZE, positions < end, 0)
        else:
            page = tl.load(pages + positions // _PAGE_SIZE)
        slots = page * _PAGE_SIZE + positions % _PAGE_SIZE
        keys_at = head_keys + slots[:, None] * (2 * KV_HEADS * HEAD_SIZE) + columns
        scores = tl.dot(queries, tl.trans(tl.load(keys_at, inside, 0)), input_precision="ieee") * scale
        if IS_RAGGED:
            scores = tl.where(positions[None, :] <= last_visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        values = tl.load(keys_at + KV_HEADS * HEAD_SIZE, inside, 0)
        out = tl.dot(weights.to(values.dtype), values, out * fade[:, None], input_precision="ieee")
        peak, mass = new_peak, mass * fade + tl.sum(weights, 1)
    return out, peak, mass
