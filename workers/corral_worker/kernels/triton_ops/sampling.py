"""Top-k, top-p and min-p sampling without a sort. One program takes one row.

Each filter comes down to the smallest probability that it keeps. Top-k and top-p find theirs by bisection, with one
pass over the row for each guess.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from corral_worker.copies import upload

_BLOCK = 4096


@triton.jit
def _threshold(
    row: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    needed: tl.tensor,
    BY_MASS: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The largest value from `low` to `high` at or above which the row has `needed` tokens, or that much mass.

    It bisects the bits, which are ordered as the values are, so it ends within 31 passes. Each pass also moves a bound
    on to the nearest value that the row has, which usually ends it in a dozen.
    """
    low_bits, high_bits = low.to(tl.int32, bitcast=True), high.to(tl.int32, bitcast=True)
    while low_bits < high_bits:
        guess = low_bits + (high_bits - low_bits + 1) // 2
        found = tl.zeros((BLOCK,), tl.float32)
        above, below = tl.zeros((BLOCK,), tl.int32) + high_bits, tl.zeros((BLOCK,), tl.int32) + low_bits
        for start in range(0, VOCAB, BLOCK):
            tokens = start + tl.arange(0, BLOCK)
            probs = tl.load(row + tokens, tokens < VOCAB, 0)
            bits = probs.to(tl.int32, bitcast=True)
            is_kept = bits >= guess
            found += tl.where(is_kept, probs if BY_MASS else 1.0, 0.0)
            above = tl.where(is_kept, tl.minimum(above, bits), above)
            below = tl.where(is_kept, below, tl.maximum(below, bits))
        is_enough = tl.sum(found) >= needed
        low_bits, high_bits = (
            tl.where(is_enough, tl.min(above), low_bits),
            tl.where(is_enough, high_bits, tl.max(below)),
        )
    return low_bits.to(tl.float32, bitcast=True)


@triton.jit
def _mass_and_max(
    row: tl.tensor, floor: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    mass, largest = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        probs = tl.load(row + tokens, tokens < VOCAB, 0)
        mass, largest = mass + tl.where(probs >= floor, probs, 0.0), tl.maximum(largest, probs)
    return tl.sum(mass), tl.max(largest)


@triton.jit(do_not_specialize=["rows"])
def _draw(
    all_probs: tl.tensor, settings: tl.tensor, out: tl.tensor, rows: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    number = tl.program_id(0)
    row = all_probs + number.to(tl.int64) * VOCAB
    top_k, top_p = tl.load(settings + number), tl.load(settings + rows + number)
    min_p, random = tl.load(settings + 2 * rows + number), tl.load(settings + 3 * rows + number)

    floor = tl.full((), 0.0, tl.float32)
    mass, largest = _mass_and_max(row, floor, VOCAB, BLOCK)
    if (top_k > 0) & (top_k < VOCAB):
        floor = _threshold(row, floor, largest, top_k, False, VOCAB, BLOCK)
        mass, largest = _mass_and_max(row, floor, VOCAB, BLOCK)
    if top_p < 1:
        floor = _threshold(row, floor, largest, top_p * mass, True, VOCAB, BLOCK)
    floor = tl.maximum(floor, largest * min_p)
    mass, largest = _mass_and_max(row, floor, VOCAB, BLOCK)

    # The first kept token whose cumulative mass passes the target. If rounding lets none, the last kept one.
    rest, start = random * mass, tl.full((), 0, tl.int32)
    chosen, last_kept = tl.full((), VOCAB, tl.int32), tl.full((), 0, tl.int32)
    while (start < VOCAB) & (chosen == VOCAB):
        tokens = start + tl.arange(0, BLOCK)
        probs = tl.load(row + tokens, tokens < VOCAB, 0)
        kept = tl.where(probs >= floor, probs, 0.0)
        chosen = tl.min(tl.where((kept > 0) & (tl.cumsum(kept) > rest), tokens, VOCAB))
        last_kept = tl.maximum(last_kept, tl.max(tl.where(kept > 0, tokens, 0)))
        rest, start = rest - tl.sum(kept), start + BLOCK
    tl.store(out + number, tl.minimum(chosen, last_kept))


def draw(probs: Tensor, settings: NDArray[np.float64]) -> Tensor:
    rows, vocab = probs.shape
    out, block = probs.new_empty(rows, dtype=torch.int64), min(triton.next_power_of_2(vocab), _BLOCK)
    _draw[(rows,)](probs, upload(settings.astype(np.float32), probs.device), out, rows, vocab, block, num_warps=16)
    return out
