"""Matrix products, which both sets of kernels leave to PyTorch."""

import platform

import torch
from torch import Tensor
from torch.nn import functional

_USUAL_ROWS = 16


class Linear:
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        # A plain product lays the weight out afresh on each call, which for a few rows takes longer than the sums.
        self._is_packed = weight.is_cpu and weight.dtype == torch.float32 and _can_pack()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS) if self._is_packed else weight
        self._bias = bias
        self._outputs = len(weight)

    def __call__(self, x: Tensor) -> Tensor:
        if not self._is_packed:
            return functional.linear(x, self._weight, self._bias)
        if not len(x):
            return x.new_empty(0, self._outputs)
        out: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, self._weight, self._bias, "none", [], "")
        return out


def _can_pack() -> bool:
    return platform.machine() == "x86_64" and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
