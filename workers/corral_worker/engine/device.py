"""Chooses the device, dtype and kernels, and measures the memory that is free for the KV cache."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import torch

from corral_worker.errors import StartupError, describe
from corral_worker.kernels.base import Kernels
from corral_worker.kernels.torch_ops import TorchKernels
from corral_worker.models.config import ModelConfig
from corral_worker.process import available_memory

GPU_MEMORY_FRACTION = 0.9
# Host memory is shared with other programs, and a CPU is too slow to make use of a larger cache.
CPU_MEMORY_FRACTION = 0.25
MAX_CPU_BYTES = 2 << 30
# How many copies of a row of float32 logits sampling makes.
LOGIT_COPIES = 10
_DEVICE_FILES = Path("/dev")


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() or _has_gpu() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::([0-9]+))?", name)
    if match is None:
        raise StartupError(f"unknown device {name}; use auto, cpu, cuda or cuda:N")
    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
    except (AssertionError, RuntimeError) as error:  # the first comes from a build without CUDA
        what = "this machine has a GPU, but it" if _has_gpu() else f"device {name}"
        raise StartupError(
            f"{what} is not available to PyTorch {torch.__version__} ({describe(error)}); "
            "mend that, or pass --device cpu"
        ) from error
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        raise StartupError(f"device {name} is not available: PyTorch sees {count} CUDA devices")
    return torch.device("cuda", index)


def _has_gpu() -> bool:
    """Whether there is one that is meant for this process, usable or not."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    # Any AMD laptop has /dev/kfd, so it counts only with a ROCm build.
    has_files = any(_DEVICE_FILES.glob("kfd" if torch.version.hip else "nvidia[0-9]*"))
    return has_files or torch.cuda.device_count() > 0  # the count asks the driver, and works where CUDA does not


@contextmanager
def memory_errors() -> Iterator[None]:
    """Gives a GPU's lack of memory the type that code without torch knows."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise MemoryError(str(error)) from None


def choose_dtype(device: torch.device, checkpoint_dtype: str | None) -> torch.dtype:
    if device.type == "cpu":
        return torch.float32
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bfloat16 and checkpoint_dtype != "float16" else torch.float16


def choose_kernels(name: str, device: torch.device) -> Kernels:
    if name == "torch" or (name == "auto" and not _suits_triton(device)):
        return TorchKernels()
    if find_spec("triton") is None:
        raise StartupError("Triton is not installed; install it, or pass --kernels torch")
    if device.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this on import
    from corral_worker.kernels.triton_ops import TritonKernels

    return TritonKernels()


def _suits_triton(device: torch.device) -> bool:
    # Before Ampere, Triton uses no tensor cores, and the attention kernels do not fit in shared memory.
    return device.type == "cuda" and (bool(torch.version.hip) or torch.cuda.get_device_capability(device) >= (8, 0))


def available_cache_bytes(device: torch.device, share: float, weight_bytes: int, activation_bytes: int) -> int:
    """The default size of the KV cache. Call it after loading the weights. `share` is --memory-share."""
    if device.type == "cpu":
        return int(min(available_memory() * CPU_MEMORY_FRACTION, MAX_CPU_BYTES) * share)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return max(int(min(free, total * share - weight_bytes) * GPU_MEMORY_FRACTION) - activation_bytes, 0)


def activation_bytes(config: ModelConfig, dtype: torch.dtype, tokens: int, requests: int) -> int:
    """An upper estimate of the activation memory of the largest step."""
    per_token = 8 * max(config.hidden_size, config.heads * config.head_size) + 4 * config.intermediate_size
    return tokens * per_token * dtype.itemsize + requests * config.vocab_size * 4 * LOGIT_COPIES
