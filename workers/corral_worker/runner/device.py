"""Where the model runs, in which precision, and with which kernels."""

import os
import re
from importlib.util import find_spec

import torch

from corral_worker.errors import StartupError
from corral_worker.kernels.base import Kernels
from corral_worker.kernels.torch_ops import TorchKernels


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::([0-9]+))?", name)
    if match is None:
        raise StartupError(f"unknown device {name}; use auto, cpu, cuda or cuda:N")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        raise StartupError(f"device {name} is not available: PyTorch sees {count} CUDA devices")
    return torch.device("cuda", index)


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
        os.environ["TRITON_INTERPRET"] = "1"  # read as Triton loads
    from corral_worker.kernels.triton_ops import TritonKernels

    return TritonKernels()


def _suits_triton(device: torch.device) -> bool:
    # Before Ampere, Triton uses no tensor cores, and the attention kernels do not fit in shared memory.
    return device.type == "cuda" and (bool(torch.version.hip) or torch.cuda.get_device_capability(device) >= (8, 0))
