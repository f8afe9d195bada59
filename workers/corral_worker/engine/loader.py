"""Loads the model, sizes the KV cache and warms up. It imports torch, so the server imports it late."""

import logging

import torch

from corral_worker.engine.cuda_graphs import cuda_capture
from corral_worker.engine.device import (
    activation_bytes,
    available_cache_bytes,
    choose_device,
    choose_dtype,
    choose_kernels,
)
from corral_worker.engine.engine import Engine
from corral_worker.engine.grammar import GrammarCompiler
from corral_worker.engine.kv_cache import allocate_cache, page_bytes
from corral_worker.engine.model import LoadedModel
from corral_worker.engine.page_pool import PagePool, pages_for
from corral_worker.engine.request import Request
from corral_worker.engine.runner import ModelRunner, VisionRunner
from corral_worker.engine.scheduler import Scheduler
from corral_worker.errors import StartupError, describe
from corral_worker.kernels import PAGE_SIZE
from corral_worker.models.checkpoint import Checkpoint
from corral_worker.models.config import ModelConfig, VisionConfig, read_config
from corral_worker.models.idefics3 import VISION_PREFIXES, Idefics3Tower
from corral_worker.models.llama import TEXT_PREFIXES, Llama
from corral_worker.models.weights import Weights
from corral_worker.raw import RawTensor
from corral_worker.sampling_params import SamplingParams
from corral_worker.settings import Settings

log = logging.getLogger(__name__)

# The chunked prefill size. Running decodes wait for each step, so it is smaller on a CPU.
STEP_TOKENS = {"cpu": 256, "cuda": 4096}


def load_model(settings: Settings) -> LoadedModel:
    torch.set_num_threads(settings.threads)
    device = choose_device(settings.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)  # Triton launches on the current device
    kernels = choose_kernels(settings.kernels, device)
    checkpoint = Checkpoint(settings.model)
    config = read_config(checkpoint.folder)
    if settings.role == "encode" and not config.vision:
        raise StartupError(f"--role encode needs a vision model, and {settings.model} has no vision tower")
    wanted_context = settings.context_length or config.context_length
    if wanted_context > config.context_length:
        raise StartupError(f"--context-length {wanted_context} is more than the model's {config.context_length}")
    dtype = choose_dtype(device, config.dtype)
    weights = Weights(checkpoint.weights(), dtype, device)
    has_tower = settings.role != "decode" and not settings.language_only
    tower = _load_tower(config, config.vision, weights) if config.vision and has_tower else None
    model = None if settings.role == "encode" else Llama(config, weights, kernels)
    weights.check_all_used((VISION_PREFIXES if config.vision and not tower else ()) + (() if model else TEXT_PREFIXES))
    engine, pages, context_length = None, 0, wanted_context
    if model:
        engine, pages, context_length = _load_engine(settings, config, weights, model, wanted_context)
    return LoadedModel(
        engine=engine,
        tower=tower,
        fingerprint=checkpoint.fingerprint(config),
        config=config,
        grammars=GrammarCompiler(checkpoint.folder, config),
        path=str(checkpoint.folder) if checkpoint.is_local else settings.model,
        tokenizer_archive=checkpoint.tokenizer_archive(),
        context_length=context_length,
        cache_tokens=pages * PAGE_SIZE,
        cache_bytes=pages * page_bytes(config, dtype),
        weight_bytes=weights.loaded_bytes,
        device=str(device),
        dtype=str(dtype).removeprefix("torch."),
        kernels=kernels.name,
    )


def _load_tower(config: ModelConfig, vision: VisionConfig, weights: Weights) -> VisionRunner:
    tower = VisionRunner(Idefics3Tower(vision, config.hidden_size, weights), weights.dtype, weights.device)
    try:
        embedding = tower.run(RawTensor.from_torch(torch.zeros(1, 3, vision.tile_size, vision.tile_size)))
    except Exception as error:
        raise StartupError(f"warm-up failed: {describe(error)}") from error
    if not embedding.to_torch().isfinite().all():
        raise StartupError("warm-up failed: the vision tower's output is not finite")
    return tower


def _load_engine(
    settings: Settings, config: ModelConfig, weights: Weights, model: Llama, wanted_context: int
) -> tuple[Engine, int, int]:
    """Also returns the cache's pages, and the context length that fits in them."""
    kernels, dtype, device = model.kernels, weights.dtype, weights.device
    max_running = settings.max_running_requests
    step_tokens = STEP_TOKENS[device.type] + max_running
    pages = _count_pages(settings, config, weights, wanted_context, step_tokens)
    context_length = _fit_context(wanted_context, pages * PAGE_SIZE)
    try:
        # The extra page is for the padding rows of CUDA graphs.
        runner = ModelRunner(model, allocate_cache(config, pages + 1, dtype, device), max_running, context_length)
    except RuntimeError as error:
        size = pages * page_bytes(config, dtype) >> 20
        raise StartupError(f"cannot allocate {size} MiB of KV cache on {device}; lower --cache-mb") from error
    wants_graphs = settings.role != "prefill" and not settings.disable_cuda_graphs
    if device.type == "cuda" and kernels.name == "triton" and wants_graphs:
        runner.capture_graphs(cuda_capture())
    # A CPU has finished a step when it has been given it. Triton's interpreter takes the GPU's path, to test it.
    overlaps = device.type == "cuda" or kernels.name == "triton"
    engine = Engine(Scheduler(PagePool(pages), max_running, step_tokens), runner, overlaps=overlaps)
    _warm_up(engine)
    return engine, pages, context_length


def _count_pages(settings: Settings, config: ModelConfig, weights: Weights, context: int, step_tokens: int) -> int:
    size, max_running = page_bytes(config, weights.dtype), settings.max_running_requests
    if settings.cache_mb:
        return (settings.cache_mb << 20) // size
    needed = activation_bytes(config, weights.dtype, step_tokens, max_running)
    pages = available_cache_bytes(weights.device, settings.memory_share, weights.loaded_bytes, needed) // size
    # A GPU keeps more pages than a full batch needs: they cost nothing there, and serve the prefix cache.
    return min(pages, max_running * pages_for(context)) if weights.device.type == "cpu" else pages


def _fit_context(wanted: int, cache_tokens: int) -> int:
    """Every request must fit in the cache alone, or the scheduler could not finish it."""
    if not cache_tokens:
        raise StartupError("there is no room for one page of this model's KV cache; see --cache-mb")
    if cache_tokens < wanted:
        log.warning(
            "context length reduced from %d to %d tokens to fit the KV cache; raise --cache-mb for more",
            wanted,
            cache_tokens,
        )
    return min(wanted, cache_tokens)


def _warm_up(engine: Engine) -> None:
    """Prefill, decode and sample once, by the path that requests take."""
    engine.add(Request("warm-up", prompt=[0, 1, 2, 3], max_new_tokens=2, sampling=SamplingParams(top_p=0.9)))
    finish = None
    try:
        while finish is None:
            finish = next((output.finish for output in engine.step()), None)
    except Exception as error:
        raise StartupError(f"warm-up failed: {describe(error)}") from error
    if finish == "error":
        raise StartupError("warm-up failed: the model's logits are not finite")
    if finish == "out_of_memory":
        raise StartupError("warm-up failed: there is no memory for a step; lower --cache-mb")
