"""Layers that the architectures share."""

import math
from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor

from corral_worker.kernels.base import Rotation
from corral_worker.models.config import ModelConfig, RopeScaling
from corral_worker.models.linear import Linear


class WeightSource(Protocol):
    dtype: torch.dtype
    device: torch.device

    def __contains__(self, name: str) -> bool: ...

    def take(self, name: str, *shape: int) -> Tensor: ...


def load_linear(weights: WeightSource, prefix: str, inputs: int, outputs: Mapping[str, int], bias: bool) -> Linear:
    """Fuse the projections named in `outputs`, which share an input, into one layer."""
    matrices = [weights.take(f"{prefix}.{name}.weight", size, inputs) for name, size in outputs.items()]
    if not bias:
        return Linear(torch.cat(matrices))
    biases = [weights.take(f"{prefix}.{name}.bias", size) for name, size in outputs.items()]
    return Linear(torch.cat(matrices), torch.cat(biases))


class Rotary:
    """The rotary embedding's cos and sin, computed once per step for all layers."""

    def __init__(self, config: ModelConfig, dtype: torch.dtype, device: torch.device) -> None:
        exponents = torch.arange(0, config.head_size, 2, dtype=torch.float32, device=device) / config.head_size
        frequencies = 1.0 / config.rope_theta**exponents
        self._frequencies = _llama3_scaled(frequencies, config.rope_scaling) if config.rope_scaling else frequencies
        self._dtype = dtype

    def __call__(self, positions: Tensor) -> Rotation:
        angles = positions[:, None, None] * self._frequencies
        cos, sin = angles.cos().to(self._dtype), angles.sin().to(self._dtype)
        return Rotation(torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1))


def _llama3_scaled(frequencies: Tensor, scaling: RopeScaling) -> Tensor:
    """Llama 3's RoPE scaling: divide low frequencies by the factor, keep high ones, and interpolate between."""
    turns = frequencies * scaling.original_context / (2 * math.pi)
    kept = ((turns - scaling.low_turns) / (scaling.high_turns - scaling.low_turns)).clamp(0, 1)
    return frequencies * (kept + (1 - kept) / scaling.factor)
