"""Runs one scheduled step."""

from collections.abc import Sequence

import torch

from corral_worker.cache.pages import PAGE_SIZE, pages_for
from corral_worker.models.llama import Llama
from corral_worker.runner.batch import build_batch, decodes_first
from corral_worker.runner.convert import from_raw, to_raw
from corral_worker.runner.graphs import Capture, DecodeGraphs
from corral_worker.runner.sampler import sample
from corral_worker.runner.saving import read_pages, write_pages
from corral_worker.scheduler.request import Chunk, Outcome, Request, Saved, Spill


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
    def run(self, chunks: Sequence[Chunk]) -> dict[Request, Outcome]:
        """What comes of each request that has reached its last token."""
        computed = decodes_first([chunk for chunk in chunks if not chunk.restores])
        return self._restore([chunk for chunk in chunks if chunk.restores]) | self._compute(computed)

    @torch.inference_mode()
    def spill(self, spill: Spill) -> None:
        spill.saved.kv = read_pages(self._caches, spill.pages, spill.saved.tokens)

    def _compute(self, chunks: Sequence[Chunk]) -> dict[Request, Outcome]:
        if not chunks:
            return {}
        due = [chunk for chunk in chunks if chunk.samples]
        exports = any(chunk.request.exports for chunk in due)  # a prefill worker's all do, and no other's
        if self._graphs and self._graphs.takes(chunks) and not exports:
            return _sample(self._graphs.run(chunks), due)
        states = self._model.final_states(build_batch(chunks, self._caches[0].device), self._caches)
        if exports:
            return {chunk.request: self._export(chunk, state) for chunk, state in zip(due, states, strict=True)}
        return _sample(self._model.logits(states), due) if due else {}

    def _export(self, chunk: Chunk, state: torch.Tensor) -> Saved | None:
        if not state.isfinite().all():
            return None
        tokens = chunk.start + len(chunk.tokens)
        return Saved(tokens, read_pages(self._caches, chunk.pages, tokens), to_raw(state))

    def _restore(self, chunks: Sequence[Chunk]) -> dict[Request, Outcome]:
        states = []
        for chunk in chunks:
            assert chunk.restores and chunk.restores.kv
            write_pages(self._caches, chunk.pages, chunk.start, chunk.restores.kv)
            if chunk.restores.final_state:
                states.append(from_raw(chunk.restores.final_state))
        if not states:
            return {}
        logits = self._model.logits(torch.stack(states).to(self._caches[0].device))
        return _sample(logits, [chunk for chunk in chunks if chunk.samples])


def _sample(logits: torch.Tensor, due: Sequence[Chunk]) -> dict[Request, Outcome]:
    requests = [chunk.request for chunk in due]
    return dict(zip(requests, sample(logits, requests), strict=True))
