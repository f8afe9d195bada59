"""Runs one scheduled step."""

from collections.abc import Sequence

import torch

from corral_worker.cache.pages import PAGE_SIZE, pages_for
from corral_worker.models.llama import Llama
from corral_worker.runner.batch import build_batch, decodes_first
from corral_worker.runner.graphs import Capture, DecodeGraphs
from corral_worker.runner.sampler import sample
from corral_worker.scheduler.request import Chunk, Request, Sampled


class ModelRunner:
    def __init__(self, model: Llama, caches: Sequence[torch.Tensor]) -> None:
        self._model = model
        self._caches = caches
        self._graphs: DecodeGraphs | None = None

    @torch.inference_mode()
    def capture_graphs(self, capture: Capture, most_requests: int, context_length: int) -> None:
        """Only for Triton's kernels. The cache's last page must be outside the pool."""
        self._graphs = DecodeGraphs(
            lambda batch: self._model(batch, self._caches),
            capture,
            self._caches[0].device,
            most_requests=most_requests,
            most_pages=pages_for(context_length),
            spare_page=len(self._caches[0]) // PAGE_SIZE - 1,
        )

    @torch.inference_mode()
    def run(self, chunks: Sequence[Chunk]) -> dict[Request, Sampled | None]:
        """The next token of each request that is due one, or `None` if none can be chosen."""
        chunks = decodes_first(chunks)
        requests = [chunk.request for chunk in chunks if chunk.samples]
        if self._graphs and self._graphs.takes(chunks):
            logits = self._graphs.run(chunks)
        else:
            logits = self._model(build_batch(chunks, self._caches[0].device), self._caches)
        return dict(zip(requests, sample(logits, requests) if requests else [], strict=True))
