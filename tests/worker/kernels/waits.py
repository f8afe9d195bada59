"""Counts the calls at which the host would wait for a GPU. It needs none, and imports nothing of Corral."""

import sys
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode

_READS = {"tolist", "item", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__", "equal"}
#: The size of their result depends on the values.
_SIZED_BY_VALUES = {"nonzero", "masked_select", "unique"}


class Waits(TorchFunctionMode):
    def __init__(self):
        self.names = []

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = function.__name__, options or {}
        if _waits(name, arguments, options) and not _is_in_a_kernel():
            self.names.append(name)
        return function(*arguments, **options)


def _waits(name, arguments, options):
    if name in ("__getitem__", "__setitem__"):
        indexes = arguments[1] if isinstance(arguments[1], tuple) else arguments[1:2]
        tensors = [index for index in indexes if isinstance(index, torch.Tensor)]
        # A list is uploaded, and so is a number that is stored at a tensor's indexes. A mask must be counted.
        stores_number = name == "__setitem__" and tensors and not isinstance(arguments[2], torch.Tensor)
        has_mask = any(index.dtype == torch.bool for index in tensors)
        return any(isinstance(index, list) for index in indexes) or has_mask or stores_number
    if name == "to":
        moves = any(isinstance(given, torch.device | str) for given in arguments[1:]) or "device" in options
        return moves and not options.get("non_blocking")
    is_upload = name == "new_tensor" or (name == "tensor" and "device" in options)
    return is_upload or name in _READS | _SIZED_BY_VALUES


def _is_in_a_kernel():
    """Triton's interpreter copies each kernel's arguments."""
    return sys._getframe(2).f_globals["__name__"].startswith("triton.")


@contextmanager
def waits_forbidden(device):
    """On a GPU, PyTorch itself raises at any wait but that for an event."""
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")
