"""Reads tensors out of safetensors files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from corral_worker.errors import StartupError


class Weights:
    """Hands out copies, so the files are unmapped once this object is dropped."""

    def __init__(self, paths: Sequence[Path], dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device
        self.bytes_taken = 0
        self._files: dict[str, Any] = {}
        for path in paths:
            try:
                file: Any = safe_open(path, framework="pt")
            except (SafetensorError, OSError) as error:
                raise StartupError(f"cannot read checkpoint {path}: {error}") from error
            self._files.update(dict.fromkeys(file.keys(), file))

    def take(self, name: str, *shape: int) -> torch.Tensor:
        if name not in self._files:
            raise StartupError(f"the checkpoint has no tensor {name}")
        tensor: torch.Tensor = self._files[name].get_tensor(name)
        if tensor.shape != shape:
            raise StartupError(
                f"the checkpoint's {name} has shape {tuple(tensor.shape)}, but config.json implies {shape}"
            )
        self.bytes_taken += tensor.numel() * self.dtype.itemsize
        return tensor.to(self.device, self.dtype, copy=True)
