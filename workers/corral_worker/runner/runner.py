"""Runs one scheduled step."""

from collections.abc import Sequence

import torch

from corral_worker.models.llama import Llama
from corral_worker.runner.batch import build_batch
from corral_worker.runner.sampler import sample
from corral_worker.scheduler.request import Chunk, Request


class ModelRunner:
    def __init__(self, model: Llama, caches: Sequence[torch.Tensor]) -> None:
        self._model = model
        self._caches = caches

    def run(self, chunks: Sequence[Chunk]) -> dict[Request, int | None]:
        """The next token of each request that is due one, or `None` if its logits are not finite."""
        requests = [chunk.request for chunk in chunks if chunk.samples]
        with torch.inference_mode():
            logits = self._model(build_batch(chunks, self._caches[0].device), self._caches)
            return dict(zip(requests, sample(logits, requests), strict=True))
