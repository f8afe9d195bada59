"""Copies between the host and the device that do not make the host wait for the device's queue."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: Tensor | NDArray[Any], device: torch.device) -> Tensor:
    """On a CPU the result shares its memory with `values`."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    # From pageable memory, a copy may wait even if it is asked not to.
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def upload_ints(device: torch.device, *lists: Sequence[int] | NDArray[np.int64]) -> list[Tensor]:
    """A tensor for each list, in one copy."""
    # Each starts at a multiple of 16 bytes, or Triton would compile its kernels for both alignments.
    sizes = [size for values in lists for size in (len(values), len(values) % 2)]
    packed, start = np.zeros(sum(sizes), np.int64), 0
    for values, size in zip(lists, sizes[::2], strict=True):
        packed[start : start + size] = values
        start += size + size % 2
    return list(upload(packed, device).split_with_sizes(sizes)[::2])


def record_event(device: torch.device) -> Any:
    """Marks the work that the current stream has been given so far. Waiting for it sleeps, and does not spin."""
    event: Any = torch.cuda.Event(blocking=True) if device.type == "cuda" else torch.cpu.Event()  # type: ignore[no-untyped-call]
    event.record()
    return event


class Download:
    """A copy to the host that has been started."""

    def __init__(self, tensor: Tensor) -> None:
        self._host = tensor.to("cpu", non_blocking=True)
        self._copied = record_event(tensor.device)

    def wait(self) -> Tensor:
        """It does not wait for work that the device was given later."""
        self._copied.synchronize()
        return self._host
