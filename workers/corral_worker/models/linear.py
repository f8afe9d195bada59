"""A linear layer, by the fastest matrix product that the device has."""

import platform
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

_TYPICAL_BATCH_ROWS = 16
_FLOAT32_ERROR = 2**-22


class Linear:
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self._multiply = _product(weight, bias)
        self._outputs = len(weight)

    def __call__(self, x: Tensor) -> Tensor:
        return self._multiply(x) if len(x) else x.new_empty(0, self._outputs)


def _product(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """On a CPU the weight is packed once. Otherwise every call repacks it, which dominates a small batch's time."""
    if weight.is_cpu and weight.dtype == torch.float32 and platform.machine() == "x86_64":
        # A decode is bound by reading the weights. FBGEMM reads them as float16, and still computes in float32.
        if "fbgemm" in torch.backends.quantized.supported_engines and _fits_float16(weight):
            halves, multiply = (
                torch.ops.quantized.linear_prepack_fp16(weight, bias),
                torch.ops.quantized.linear_dynamic_fp16.default,
            )
            return lambda x: multiply(x, halves)
        if hasattr(torch.ops.mkldnn, "_reorder_linear_weight"):
            packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_BATCH_ROWS)
            return lambda x: torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")
    return lambda x: functional.linear(x, weight, bias)


def _fits_float16(weight: Tensor) -> bool:
    """Whether each output loses no more than float32's own sums do, as with most 16-bit checkpoints."""
    return bool((weight.half().float().sub_(weight).norm(dim=1) <= weight.norm(dim=1) * _FLOAT32_ERROR).all())
