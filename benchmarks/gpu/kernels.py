"""The Triton kernels on a GPU. Needs only torch, triton and numpy, and no network."""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from corral_worker.engine.cuda_graphs import cuda_capture
from corral_worker.engine.page_pool import pages_for
from corral_worker.engine.request import Request
from corral_worker.kernels.torch_ops import TorchKernels
from corral_worker.kernels.triton_ops import TritonKernels
from corral_worker.sampling_params import SamplingParams
from tests.worker.kernels.synthetic import make_config, make_runner, run_to_end, scattered

GPU, DTYPE = torch.device("cuda"), torch.bfloat16
HEADS, KV_HEADS = 32, 8
_REPEATS = 20
# Llama 3.2 1B's shape.
_MODEL = {"vocab_size": 128_256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
_PROMPT_TOKENS, _NEW_TOKENS = 512, 128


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


def tokens_per_sec(kernels: Any, count: int) -> float:
    config = make_config(**_MODEL, num_attention_heads=HEADS, num_key_value_heads=KV_HEADS)
    pages = count * pages_for(_PROMPT_TOKENS + _NEW_TOKENS)
    runner = make_runner(config, kernels, DTYPE, GPU, pages)
    if kernels.name == "triton":
        runner.capture_graphs(cuda_capture(), count, _PROMPT_TOKENS + _NEW_TOKENS)
    for new_tokens in (2, _NEW_TOKENS):  # the first run only warms up
        prompts = torch.randint(config.vocab_size, (count, _PROMPT_TOKENS)).tolist()
        requests = [Request("r", prompt, new_tokens, sampling=SamplingParams(temperature=0)) for prompt in prompts]
        started = time.perf_counter()
        made = sum(map(len, run_to_end(runner, requests, pages, 4096)))
    assert made == count * _NEW_TOKENS
    return made / (time.perf_counter() - started)


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU")
    rate = bandwidth()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: copies at {rate / 1e9:.0f} GB/s")
    for head_size in (64, 128):
        for count, length in ((64, 4096), (4, 65_536)):
            read = count * length * 2 * KV_HEADS * head_size * DTYPE.itemsize
            share = read / attention([(1, length)] * count, head_size) / rate
            report(f"decode, {count} x {length} tokens, heads of {head_size}, share of the bandwidth", share, 0.7)
        for count, length in ((8, 1024), (1, 8192)):
            speed = flash_attention(count, length, head_size) / attention([(length, length)] * count, head_size)
            report(
                f"prefill, {count} x {length} tokens, heads of {head_size}, speed over flash attention's", speed, 0.8
            )
    for count in (1, 64):
        ours, plain = (tokens_per_sec(kernels, count) for kernels in (TritonKernels(), TorchKernels()))
        report(
            f"a 1B model, {count} at once, {ours:.0f} tokens a second over the torch path's {plain:.0f}",
            ours / plain,
            1,
        )


if __name__ == "__main__":
    main()
