"""From settings to a warmed-up engine. Importing this imports torch."""

import logging

import torch

from corral_worker.cache.pages import PAGE_SIZE, PagePool
from corral_worker.cache.storage import allocate_cache, page_bytes
from corral_worker.errors import StartupError, describe
from corral_worker.kernels.torch_ops import TorchKernels
from corral_worker.models.config import ModelConfig, read_config
from corral_worker.models.files import ModelFiles
from corral_worker.models.llama import Llama
from corral_worker.models.weights import Weights
from corral_worker.runner.device import choose_device, choose_dtype
from corral_worker.runner.runner import ModelRunner
from corral_worker.scheduler.engine import Engine
from corral_worker.scheduler.request import Request
from corral_worker.scheduler.scheduler import Scheduler
from corral_worker.server.model import LoadedModel
from corral_worker.server.tokenizer import pack_tokenizer
from corral_worker.settings import Settings

log = logging.getLogger(__name__)

# Prompt tokens in one step. Running requests wait for the step, so a CPU gets fewer.
STEP_TOKENS = {"cpu": 256, "cuda": 4096}


def load_model(settings: Settings) -> LoadedModel:
    torch.set_num_threads(settings.threads)
    device = choose_device(settings.device)
    files = ModelFiles(settings.model)
    config = read_config(files.folder)
    dtype = choose_dtype(device, config.dtype)

    pages = settings.cache_mb * 2**20 // page_bytes(config, dtype)
    context_length = _fit_context(settings, config, pages * PAGE_SIZE)
    weights = Weights(files.weights(), dtype, device)
    kernels = TorchKernels()
    model = Llama(config, weights, kernels)
    try:
        caches = allocate_cache(config, pages, dtype, device)
    except RuntimeError as error:
        raise StartupError(f"cannot allocate --cache-mb {settings.cache_mb} on {device}") from error

    max_running = settings.max_running_requests
    scheduler = Scheduler(PagePool(pages), max_running, STEP_TOKENS[device.type] + max_running)
    engine = Engine(scheduler, ModelRunner(model, caches).run)
    _warm_up(engine)
    return LoadedModel(
        engine=engine,
        config=config,
        path=str(files.folder) if files.is_local else settings.model,
        tokenizer_archive=pack_tokenizer(files.folder),
        context_length=context_length,
        cache_tokens=pages * PAGE_SIZE,
        cache_bytes=pages * page_bytes(config, dtype),
        weight_bytes=weights.bytes_taken,
        device=str(device),
        dtype=str(dtype).removeprefix("torch."),
        kernels=kernels.name,
    )


def _fit_context(settings: Settings, config: ModelConfig, cache_tokens: int) -> int:
    """Every request must fit in the cache alone, or the scheduler could not finish it."""
    wanted = settings.context_length or config.context_length
    if wanted > config.context_length:
        raise StartupError(f"--context-length {wanted} is more than the model's {config.context_length}")
    if not cache_tokens:
        raise StartupError(f"--cache-mb {settings.cache_mb} is less than one page of this model's KV cache")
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
