"""Fused residual add and RMSNorm, and SiLU-and-multiply."""

import triton
import triton.language as tl
from torch import Tensor

_ACTIVATION_BLOCK = 1024


@triton.jit
def _add_rms_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    total = tl.load(x + at, inside, 0).to(tl.float32) + tl.load(residual + at, inside, 0).to(tl.float32)
    # Round to the residual's dtype before normalizing, as the PyTorch kernel does.
    total = total.to(residual.dtype.element_ty)
    tl.store(residual + at, total, inside)
    total = total.to(tl.float32)
    scale = tl.rsqrt(tl.sum(total * total) / WIDTH + eps)
    tl.store(out + at, total * scale * tl.load(weight + columns, inside, 0).to(tl.float32), inside)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    out, block = x.new_empty(x.shape), triton.next_power_of_2(x.shape[1])
    if len(x):
        warps = min(max(block // 512, 1), 16)
        _add_rms_norm[(len(x),)](x, residual, weight, out, eps, x.shape[1], block, num_warps=warps)
    return out


@triton.jit
def _silu_and_multiply(x: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(x + row * 2 * WIDTH + columns, inside, 0).to(tl.float32)
    up = tl.load(x + (row * 2 + 1) * WIDTH + columns, inside, 0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


def silu_and_multiply(x: Tensor) -> Tensor:
    width = x.shape[1] // 2
    out = x.new_empty(len(x), width)
    _silu_and_multiply[len(x), triton.cdiv(width, _ACTIVATION_BLOCK)](x, out, width, _ACTIVATION_BLOCK)
    return out
