"""The rotary embedding, fused with the QK norm and the KV cache write."""

import triton
import triton.language as tl
from torch import Tensor

from corral_worker.kernels.base import HeadNorm, Rotation

_HEAD_BLOCK = 16


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    norm: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    columns = tl.arange(0, HALF_BLOCK)[None, :]
    inside = (heads < HEADS + 2 * KV_HEADS) & (columns < HALF)
    is_rotated = inside & (heads < HEADS + KV_HEADS)
    place = heads * 2 * HALF + columns
    source = qkv + token * (HEADS + 2 * KV_HEADS) * 2 * HALF + place
    low, high = tl.load(source, inside, 0).to(tl.float32), tl.load(source + HALF, inside, 0).to(tl.float32)

    if norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + eps)[:, None]
        low = tl.where(is_rotated, low * scale * tl.load(norm + place, is_rotated, 0).to(tl.float32), low)
        high = tl.where(is_rotated, high * scale * tl.load(norm + place + HALF, is_rotated, 0).to(tl.float32), high)
    # Read the second half of each row, since `Rotation.sin` is negated in the first.
    angles = (2 * token + 1) * HALF + columns
    c, s = (
        tl.load(cos + angles, columns < HALF, 0).to(tl.float32),
        tl.load(sin + angles, columns < HALF, 0).to(tl.float32),
    )
    new_low, new_high = tl.where(is_rotated, low * c - high * s, low), tl.where(is_rotated, high * c + low * s, high)

    is_query = inside & (heads < HEADS)
    tl.store(source, new_low, is_query)
    tl.store(source + HALF, new_high, is_query)
    is_cached = inside & (heads >= HEADS)
    target = cache + (tl.load(slots + token) * 2 * KV_HEADS - HEADS) * 2 * HALF + place
    tl.store(target, new_low, is_cached)
    tl.store(target + HALF, new_high, is_cached)


def rotate_and_store(qkv: Tensor, norm: HeadNorm | None, rotation: Rotation, cache: Tensor, slots: Tensor) -> Tensor:
    tokens, all_heads, head_size = qkv.shape
    kv_heads, half = cache.shape[1] // 2, head_size // 2
    heads = all_heads - 2 * kv_heads
    weight, eps = norm or (None, 0.0)
    shape = (heads, kv_heads, half, triton.next_power_of_2(half), _HEAD_BLOCK)
    _rotate_and_store[tokens, triton.cdiv(all_heads, _HEAD_BLOCK)](qkv, weight, *rotation, cache, slots, eps, *shape)
    return qkv[:, :heads]
