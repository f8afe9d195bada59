"""Runs the vision tower."""

import torch

from corral_worker.models.idefics3 import Idefics3Tower
from corral_worker.raw import RawTensor
from corral_worker.runner.convert import from_raw, to_raw


class TowerRunner:
    def __init__(self, tower: Idefics3Tower, dtype: torch.dtype, device: torch.device) -> None:
        self._tower, self._dtype, self._device = tower, dtype, device
        # Work can be dropped only between calls, and a CPU gains nothing from a batch.
        self.tiles_at_once = 1 if device.type == "cpu" else 16

    @torch.inference_mode()
    def run(self, pixels: RawTensor) -> RawTensor:
        return to_raw(self._tower(from_raw(pixels).to(self._device, self._dtype)))
