"""Running the engine, and transformers as its reference, inside the test process."""

import json
import shutil
from pathlib import Path
from random import Random
from typing import Any

import torch

from corral_worker.engine.engine import Engine
from corral_worker.engine.kv_cache import allocate_cache
from corral_worker.engine.page_pool import PagePool
from corral_worker.engine.request import Request
from corral_worker.engine.runner import ModelRunner
from corral_worker.engine.scheduler import Scheduler
from corral_worker.kernels.torch_ops import TorchKernels
from corral_worker.models.checkpoint import Checkpoint
from corral_worker.models.config import read_config
from corral_worker.models.idefics3 import VISION_PREFIXES
from corral_worker.models.llama import Llama
from corral_worker.models.weights import Weights
from corral_worker.sampling_params import SamplingParams

CPU = torch.device("cpu")
GREEDY = SamplingParams(temperature=0)


def copy_model(source: Path, target: Path, **config: Any) -> Path:
    shutil.copytree(source, target, dirs_exist_ok=True)
    edit_json(target / "config.json", **config)
    return target


def edit_json(path: Path, **changes: Any) -> None:
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def random_prompt(length: int) -> list[int]:
    return Random(length).choices(range(3, 259), k=length)


def load(model: Path | str, pages: int = 64) -> tuple[Llama, torch.Tensor]:
    """The cache is full of NaN, so reading a slot that was never written shows."""
    files = Checkpoint(str(model))
    config = read_config(files.folder)
    weights = Weights(files.weights(), torch.float32, CPU)
    llama = Llama(config, weights, TorchKernels())
    weights.check_all_used(VISION_PREFIXES if config.vision else ())
    return llama, allocate_cache(config, pages, torch.float32, CPU).fill_(torch.nan)


def make_runner(model: Llama, cache: torch.Tensor) -> ModelRunner:
    return ModelRunner(model, cache, 16, cache.shape[1])


def generate(
    model: Path | str,
    requests: list[Request],
    pages: int = 64,
    max_running: int = 16,
    step_tokens: int = 1024,
    overlaps: bool = False,
) -> int:
    """Run the requests to their end. Returns the most that were ever preempted at once."""
    scheduler = Scheduler(PagePool(pages), max_running, step_tokens)
    engine = Engine(scheduler, make_runner(*load(model, pages)), overlaps=overlaps)
    for request in requests:
        engine.add(request)
    preempted = 0
    while not scheduler.idle:
        engine.step()
        preempted = max(preempted, engine.load().preempted)
    return preempted


def reference(model: Path | str) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


def reference_tokens(model: Any, prompt: list[int], count: int, **options: Any) -> list[int]:
    """`count` greedy tokens, going past any end of sequence."""
    ids = torch.tensor([prompt])
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=-1,
        **options,
    )
    return output[0, len(prompt) :].tolist()
