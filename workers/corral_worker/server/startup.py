"""From settings to a warmed-up model. Importing this imports torch."""

import logging

import torch

from corral_worker.cache.pages import PAGE_SIZE, PagePool, pages_for
from corral_worker.cache.sizing import spare_bytes, step_bytes
from corral_worker.cache.storage import allocate_cache, page_bytes
from corral_worker.errors import StartupError, describe
from corral_worker.kernels.base import Kernels
from corral_worker.models.config import ModelConfig, VisionConfig, read_config
from corral_worker.models.files import ModelFiles
from corral_worker.models.fingerprint import fingerprint
from corral_worker.models.idefics3 import Idefics3Tower
from corral_worker.models.llama import Llama
from corral_worker.models.weights import Weights
from corral_worker.runner.convert import dtype_name, from_raw, to_raw
from corral_worker.runner.device import choose_device, choose_dtype, choose_kernels
from corral_worker.runner.graphs import cuda_capture
from corral_worker.runner.runner import ModelRunner
from corral_worker.runner.tower import TowerRunner
from corral_worker.scheduler.engine import Engine
from corral_worker.scheduler.request import Request
from corral_worker.scheduler.scheduler import Scheduler
from corral_worker.server.grammars import Grammars
from corral_worker.server.model import LoadedModel
from corral_worker.server.tokenizer import pack_tokenizer
from corral_worker.settings import Settings

log = logging.getLogger(__name__)

# Prompt tokens in one step. Running requests wait for the step, so a CPU gets fewer.
STEP_TOKENS = {"cpu": 256, "cuda": 4096}


def load_model(settings: Settings) -> LoadedModel:
    torch.set_num_threads(settings.threads)
    device = choose_device(settings.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)  # Triton launches on the current one
    kernels = choose_kernels(settings.kernels, device)
    files = ModelFiles(settings.model)
    config = read_config(files.folder)
    if settings.role == "encode" and not config.vision:
        raise StartupError(f"--role encode needs a vision model, and {settings.model} has no vision tower")
    wanted_context = settings.context_length or config.context_length
    if wanted_context > config.context_length:
        raise StartupError(f"--context-length {wanted_context} is more than the model's {config.context_length}")
    dtype = choose_dtype(device, config.dtype)
    weights = Weights(files.weights(), dtype, device)
    has_tower = settings.role != "decode" and not settings.language_only
    tower = _load_tower(config, config.vision, weights) if config.vision and has_tower else None
    engine, pages, context_length = None, 0, wanted_context
    if settings.role != "encode":
        engine, pages, context_length = _load_engine(settings, config, weights, kernels, wanted_context)
    return LoadedModel(
        engine=engine,
        tower=tower,
        fingerprint=fingerprint(config, files.weights()),
        config=config,
        grammars=Grammars(files.folder, config),
        path=str(files.folder) if files.is_local else settings.model,
        tokenizer_archive=pack_tokenizer(files.folder),
        context_length=context_length,
        cache_tokens=pages * PAGE_SIZE,
        cache_bytes=pages * page_bytes(config, dtype),
        weight_bytes=weights.bytes_taken,
        device=str(device),
        dtype=dtype_name(dtype),
        kernels=kernels.name,
    )


def _load_tower(config: ModelConfig, vision: VisionConfig, weights: Weights) -> TowerRunner:
    tower = TowerRunner(Idefics3Tower(vision, config.hidden_size, weights), weights.dtype, weights.device)
    try:
        embedding = tower.run(to_raw(torch.zeros(1, 3, vision.tile_size, vision.tile_size)))
    except Exception as error:
        raise StartupError(f"warm-up failed: {describe(error)}") from error
    if not from_raw(embedding).isfinite().all():
        raise StartupError("warm-up failed: the vision tower's output is not finite")
    return tower


def _load_engine(
    settings: Settings, config: ModelConfig, weights: Weights, kernels: Kernels, wanted_context: int
) -> tuple[Engine, int, int]:
    """Also returns the cache's pages, and the context length that fits in them."""
    model, dtype, device = Llama(config, weights, kernels), weights.dtype, weights.device
    max_running = settings.max_running_requests
    step_tokens = STEP_TOKENS[device.type] + max_running
    pages = _count_pages(settings, config, weights, wanted_context, step_tokens)
    context_length = _fit_context(wanted_context, pages * PAGE_SIZE)
    try:
        # One more, for the padding of CUDA graphs.
        runner = ModelRunner(model, allocate_cache(config, pages + 1, dtype, device))
    except RuntimeError as error:
        size = pages * page_bytes(config, dtype) >> 20
        raise StartupError(f"cannot allocate {size} MiB of KV cache on {device}; lower --cache-mb") from error
    wants_graphs = settings.role != "prefill" and not settings.disable_cuda_graphs
    if device.type == "cuda" and kernels.name == "triton" and wants_graphs:
        runner.capture_graphs(cuda_capture(), max_running, context_length)
    engine = Engine(Scheduler(PagePool(pages), max_running, step_tokens), runner.run, runner.spill)
    _warm_up(engine)
    return engine, pages, context_length


def _count_pages(settings: Settings, config: ModelConfig, weights: Weights, context: int, step_tokens: int) -> int:
    size, max_running = page_bytes(config, weights.dtype), settings.max_running_requests
    if settings.cache_mb:
        return (settings.cache_mb << 20) // size
    needed = step_bytes(config, weights.dtype, step_tokens, max_running)
    pages = spare_bytes(weights.device, settings.memory_share, weights.bytes_taken, needed) // size
    # On a GPU, spare pages cost nothing and keep prefixes.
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
    engine.add(Request("warm-up", prompt=[0, 1, 2, 3], max_new_tokens=2))
    finish = None
    try:
        while finish is None:
            (update,) = engine.step()
            finish = update.finish
    except Exception as error:
        raise StartupError(f"warm-up failed: {describe(error)}") from error
    if finish == "error":
        raise StartupError("warm-up failed: the model's logits are not finite")
