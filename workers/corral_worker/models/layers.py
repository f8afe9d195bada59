"""Parts that architectures share."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from corral_worker.kernels.base import Rotation
from corral_worker.models.weights import Weights


@dataclass(frozen=True)
class Linear:
    weight: Tensor
    bias: Tensor | None = None

    @classmethod
    def load(cls, weights: Weights, prefix: str, inputs: int, outputs: Mapping[str, int], bias: bool) -> "Linear":
        """Stack the projections named in `outputs`, which share an input, into one matrix product."""
        matrices = [weights.take(f"{prefix}.{name}.weight", size, inputs) for name, size in outputs.items()]
        if not bias:
            return cls(torch.cat(matrices))
        biases = [weights.take(f"{prefix}.{name}.bias", size) for name, size in outputs.items()]
        return cls(torch.cat(matrices), torch.cat(biases))

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


class Rotary:
    """The angles of the rotary embedding, worked out once a step for all layers."""

    def __init__(self, head_size: int, theta: float, dtype: torch.dtype, device: torch.device) -> None:
        exponents = torch.arange(0, head_size, 2, dtype=torch.float32, device=device) / head_size
        self._frequencies = 1.0 / theta**exponents
        self._dtype = dtype

    def __call__(self, positions: Tensor) -> Rotation:
        angles = positions[:, None, None] * self._frequencies
        cos, sin = angles.cos().to(self._dtype), angles.sin().to(self._dtype)
        return Rotation(torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1))
