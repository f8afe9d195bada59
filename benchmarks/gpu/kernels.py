"""The Triton kernels on a GPU. Needs only torch, triton and numpy, and no network."""

import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from corral_worker.engine.cuda_graphs import cuda_capture
from corral_worker.kernels.torch_ops import TorchKernels
from corral_worker.kernels.triton_ops import TritonKernels
from tests.worker.kernels.synthetic import scattered

GPU, DTYPE = torch.device("cuda"), torch.bfloat16
HEADS, KV_HEADS = 32, 8
_REPEATS = 20
_VOCAB = 128_256
_DECODES = {
    "64 x 4,096": [4096] * 64,
    "256 x 1,600": [1600] * 256,
    "4 x 65,536": [65_536] * 4,
    "100,000 and 63 x 200": [100_000] + [200] * 63,
}


def seconds(run: Callable[[], torch.Tensor]) -> float:
    """The GPU's time for one call. A graph of many calls keeps the cost of launching them out of it."""
    replay = cuda_capture()(lambda: [run() for _ in range(_REPEATS)][-1])
    replay()
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(5):
        replay()
    torch.cuda.synchronize()
    return (time.perf_counter() - started) / (5 * _REPEATS)


def report(what: str, ratio: float, target: float) -> None:
    print(f"{what}: {ratio:.2f}, target {target}: {'met' if ratio >= target else 'MISSED'}", flush=True)


def bandwidth() -> float:
    """Bytes a second, read and written, in a copy that is far larger than any cache."""
    source, target = (torch.zeros(1 << 30, dtype=torch.uint8, device=GPU) for _ in range(2))
    return 2 * len(source) / seconds(lambda: target.copy_(source))


def attention(sequences: list[tuple[int, int]], head_size: int) -> float:
    batch, cache = scattered(sequences, KV_HEADS, head_size, DTYPE, GPU)
    queries = torch.randn(len(batch.tokens), HEADS, head_size, dtype=DTYPE, device=GPU)
    return seconds(partial(TritonKernels().paged_attention(batch), queries, cache))


def flash_attention(count: int, length: int, head_size: int) -> float:
    queries, keys, values = (
        torch.randn(count, heads, length, head_size, dtype=DTYPE, device=GPU) for heads in (HEADS, KV_HEADS, KV_HEADS)
    )
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return seconds(partial(scaled_dot_product_attention, queries, keys, values, is_causal=True, enable_gqa=True))


def sampling_millis(kernels: TritonKernels | TorchKernels, rows: int) -> float:
    probs = (torch.randn(rows, _VOCAB, device=GPU) * 3).softmax(-1)
    settings = np.array([[0.0], [0.9], [0.0], [0.5]]).repeat(rows, 1)
    for _ in range(2):  # the first round compiles
        started = time.perf_counter()
        for _ in range(_REPEATS):
            kernels.draw(probs.clone(), settings)
        torch.cuda.synchronize()
    return (time.perf_counter() - started) / _REPEATS * 1e3


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU")
    rate = bandwidth()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: copies at {rate / 1e9:.0f} GB/s")
    for head_size in (64, 128):
        for name, lengths in _DECODES.items():
            read = sum(lengths) * 2 * KV_HEADS * head_size * DTYPE.itemsize
            share = read / attention([(1, length) for length in lengths], head_size) / rate
            report(f"decode, {name} tokens, heads of {head_size}, share of the bandwidth", share, 0.7)
        for count, length in ((8, 1024), (1, 8192)):
            speed = flash_attention(count, length, head_size) / attention([(length, length)] * count, head_size)
            report(
                f"prefill, {count} x {length} tokens, heads of {head_size}, speed over flash attention's", speed, 0.8
            )
    for rows in (1, 256):
        ours, plain = (sampling_millis(kernels, rows) for kernels in (TritonKernels(), TorchKernels()))
        report(f"top-p on {rows} rows, {ours:.2f} ms, speed over a sort's", plain / ours, 1)


if __name__ == "__main__":
    main()
