"""Each Triton kernel against its PyTorch twin, which works in float32 on the same values."""

import pytest
import torch

from corral_worker.kernels.base import HeadNorm
from corral_worker.kernels.torch_ops import TorchKernels
from corral_worker.models.layers import Rotary
from tests.worker.kernels.conftest import DEVICE
from tests.worker.kernels.synthetic import make_config, scattered

TWIN = TorchKernels()
# Heads, key heads and head size: no grouping, an odd group, one key head, and a size that is no power of two.
SHAPES = [(2, 2, 16), (6, 2, 64), (20, 1, 128), (4, 2, 80)]
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def random(*shape, dtype):
    return torch.randn(shape, device=DEVICE).to(dtype)


def wide(tensor):
    return tensor.to(torch.float32, copy=True)


def assert_close(got, expected):
    tolerance = TOLERANCES[got.dtype]
    torch.testing.assert_close(got.float(), expected, atol=tolerance, rtol=tolerance, equal_nan=True)


@pytest.mark.parametrize("width", [64, 576, 4096])
def test_add_rms_norm(triton_kernels, dtype, width):
    x, residual, weight = random(3, width, dtype=dtype), random(3, width, dtype=dtype), random(width, dtype=dtype)
    expected_residual = wide(residual)
    expected = TWIN.add_rms_norm(wide(x), expected_residual, wide(weight), 0.1)
    assert_close(triton_kernels.add_rms_norm(x, residual, weight, 0.1), expected)
    assert_close(residual, expected_residual)


@pytest.mark.parametrize("width", [96, 1024, 1536])
def test_silu_and_multiply(triton_kernels, dtype, width):
    x = random(3, 2 * width, dtype=dtype)
    assert_close(triton_kernels.silu_and_multiply(x), TWIN.silu_and_multiply(wide(x)))


@pytest.mark.parametrize("has_norm", [False, True])
@pytest.mark.parametrize(("heads", "kv_heads", "head_size"), SHAPES)
def test_rotate_and_store(triton_kernels, dtype, heads, kv_heads, head_size, has_norm):
    slots, positions = torch.tensor([[15, 16, 0, 40], [15, 16, 0, 1000]], device=DEVICE)
    qkv, weight = (
        random(4, heads + 2 * kv_heads, head_size, dtype=dtype),
        random(heads + kv_heads, head_size, dtype=dtype),
    )
    results = []
    for kernels, kind in [(triton_kernels, dtype), (TWIN, torch.float32)]:
        cache = torch.full((48, 2 * kv_heads, head_size), torch.nan, dtype=kind, device=DEVICE)
        rotation = Rotary(make_config(head_dim=head_size), kind, DEVICE)(positions)
        norm = HeadNorm(weight.to(kind), 0.1) if has_norm else None
        results.append((kernels.rotate_and_store(qkv.to(kind, copy=True), norm, rotation, cache, slots), cache))
    for got, expected in zip(*results, strict=True):
        assert_close(got, expected)


def check_attention(kernels, sequences, heads, kv_heads, head_size, dtype):
    batch, cache = scattered(sequences, kv_heads, head_size, dtype, DEVICE)
    # As in a model, the queries are the first heads of a wider tensor.
    queries = random(len(batch.tokens), heads + 2 * kv_heads, head_size, dtype=dtype)[:, :heads]
    expected = TWIN.paged_attention(batch)(wide(queries), wide(cache))
    assert expected.isfinite().all()
    assert_close(kernels.paged_attention(batch)(queries, cache), expected)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_decodes_at_the_edges_of_pages_and_blocks(triton_kernels, dtype, shape):
    check_attention(triton_kernels, [(1, length) for length in (1, 16, 17, 64, 65)], *shape, dtype)


@pytest.mark.parametrize("programs", [6, 1024], ids=["long parts", "more parts than are joined at once"])
def test_a_long_decode_beside_short_ones(triton_kernels, dtype, monkeypatch, programs):
    monkeypatch.setattr("corral_worker.kernels.triton_ops.decode._TARGET_PROGRAMS", programs)
    check_attention(triton_kernels, [(1, 5), (1, 4300), (1, 129)], 4, 1, 64, dtype)


@pytest.mark.parametrize("lengths", [[100_000] + [200] * 63, [1600] * 256, [1], [131_072], [129] * 300], ids=len)
def test_no_part_of_a_decode_has_much_more_than_its_share_of_the_tokens(triton_kernels, lengths):
    from corral_worker.kernels.triton_ops.decode import split

    parts = split(torch.tensor(lengths, device=DEVICE), kv_heads=8)
    counts = parts.firsts.diff().tolist()
    assert int(parts.length) <= max(sum(lengths) / 128 + 64, 128)
    assert counts == [-(-length // int(parts.length)) for length in lengths]
    assert parts.owners.bincount()[: len(lengths)].tolist() == counts


@pytest.mark.parametrize("shape", [*SHAPES[:2], (2, 1, 128), SHAPES[3]], ids=str)
def test_prefills_with_and_without_a_cached_prefix_beside_a_decode(triton_kernels, dtype, shape):
    check_attention(triton_kernels, [(1, 30), (2, 2), (16, 16), (129, 129), (20, 84), (33, 200)], *shape, dtype)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="too large for the interpreter")
def test_a_large_batch(triton_kernels, dtype):
    check_attention(
        triton_kernels, [(1, 40 * i + 1) for i in range(100)] + [(1500, 4000), (700, 700)], 32, 8, 128, dtype
    )
