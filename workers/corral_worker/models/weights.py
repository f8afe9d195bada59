"""Reads a checkpoint's tensors, and accounts for every one of them."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from corral_worker.errors import StartupError

_FLOAT_DTYPES = ("F64", "F32", "F16", "BF16")
# These change no logit: constants that old checkpoints store, and the value head of one that was trained with TRL.
_IGNORED = re.compile(r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$|embeddings\.position_ids$|^v_head\.")


class Weights:
    """It returns copies, so dropping this object unmaps the files."""

    def __init__(self, paths: Sequence[Path], dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device
        self.loaded_bytes = 0
        self._files: dict[str, Any] = {}
        for path in paths:
            self._open(path)
        self._unused = set(self._files)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def take(self, name: str, *shape: int) -> torch.Tensor:
        if name not in self._files:
            raise StartupError(f"the checkpoint has no tensor {name}")
        tensor: torch.Tensor = self._files[name].get_tensor(name)
        if tensor.shape != shape:
            raise StartupError(
                f"the checkpoint's {name} has shape {tuple(tensor.shape)}, but config.json implies {shape}"
            )
        self._unused.discard(name)
        self.loaded_bytes += tensor.numel() * self.dtype.itemsize
        return tensor.to(self.device, self.dtype, copy=True)

    def check_all_used(self, skipped_prefixes: tuple[str, ...] = ()) -> None:
        """A tensor that no layer took, such as a scale or a bias, would have changed the model's answers."""
        if unused := sorted(name for name in self._unused if not name.startswith(skipped_prefixes)):
            others = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
            raise StartupError(
                f"the checkpoint has the tensor {unused[0]}{others}, which the model in config.json does not use"
            )

    def _open(self, path: Path) -> None:
        try:
            file: Any = safe_open(path, framework="pt")
        except (SafetensorError, OSError) as error:
            raise StartupError(f"cannot read checkpoint {path}: {error}") from error
        for name in file.keys():  # noqa: SIM118
            if _IGNORED.search(name):
                continue
            if (dtype := file.get_slice(name).get_dtype()) not in _FLOAT_DTYPES:
                raise StartupError(
                    f"unsupported quantized checkpoint: {name} is {dtype}; supported: float32, float16, bfloat16"
                )
            if name in self._files:
                raise StartupError(f"the checkpoint has the tensor {name} in two files; one is {path.name}")
            self._files[name] = file
