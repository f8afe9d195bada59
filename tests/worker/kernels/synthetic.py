"""Models with random weights, and batches over scattered pages. Only torch is needed."""

import zlib

import torch

from corral_worker.engine.batch import build_batch
from corral_worker.engine.engine import Engine
from corral_worker.engine.kv_cache import allocate_cache
from corral_worker.engine.page_pool import PagePool, pages_for
from corral_worker.engine.plan import NO_DECODES
from corral_worker.engine.request import Chunk, Request
from corral_worker.engine.request_table import RequestTable
from corral_worker.engine.runner import ModelRunner
from corral_worker.engine.scheduler import Scheduler
from corral_worker.kernels import PAGE_SIZE
from corral_worker.models.config import parse_config
from corral_worker.models.llama import Llama


class RandomWeights:
    """The same name always gives the same values."""

    def __init__(self, dtype, device):
        self.dtype, self.device = dtype, device

    def __contains__(self, name):
        return True

    def take(self, name, *shape):
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        values = torch.randn(shape, generator=generator, device=self.device)
        return (1 + values / 4 if len(shape) == 1 else values / shape[1] ** 0.5).to(self.dtype)


def make_config(architecture="LlamaForCausalLM", **changes):
    sizes = {"vocab_size": 200, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return parse_config({"architectures": [architecture], **sizes, **heads, **changes}, {})


def make_runner(config, kernels, dtype, device, pages):
    """The cache is full of NaN, so reading a slot that was never written shows."""
    cache = allocate_cache(config, pages + 1, dtype, device).fill_(torch.nan)
    return ModelRunner(Llama(config, RandomWeights(dtype, device), kernels), cache, 3, 64)


def run_to_end(runner, requests, pages, step_tokens):
    scheduler = Scheduler(PagePool(pages), len(requests), step_tokens)
    engine = Engine(scheduler, runner, overlaps=True)
    engine.add(*requests)
    while not scheduler.idle:
        engine.step()
    return [request.output for request in requests]


def scattered(sequences, kv_heads, head_size, dtype, device):
    """A batch for (new tokens, all tokens) of each sequence, and a cache that has NaN wherever they have nothing."""
    free = torch.randperm(sum(pages_for(length) for _, length in sequences) + 3).tolist()
    cache = torch.full((len(free) * PAGE_SIZE, 2 * kv_heads, head_size), torch.nan, dtype=dtype, device=device)
    chunks = []
    for new, length in sequences:
        pages = [free.pop() for _ in range(pages_for(length))]
        slots = (torch.tensor(pages)[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE)).flatten()[:length]
        cache[slots.to(device)] = torch.randn(length, 2 * kv_heads, head_size, dtype=dtype, device=device)
        chunks.append(Chunk(Request("r", [], 1), [0] * new, length - new, pages, samples=True))
    return batch_of(chunks, device), cache


def batch_of(chunks, device):
    for row, chunk in enumerate(chunks):
        chunk.request.row = row
    return build_batch(NO_DECODES, chunks, RequestTable(len(chunks), max(len(chunk.pages) for chunk in chunks), device))
