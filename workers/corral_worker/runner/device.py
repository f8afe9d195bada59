"""Where the model runs, and in which precision."""

import re

import torch

from corral_worker.errors import StartupError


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
    if checkpoint_dtype == "bfloat16":
        return torch.bfloat16
    return torch.float16 if checkpoint_dtype == "float16" else torch.float32
