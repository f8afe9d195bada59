"""Runs the language model for one scheduled step, and the vision tower for some tiles."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import torch
from torch import Tensor

from corral_worker.copies import Download, upload
from corral_worker.engine.batch import LastTokens, build_batch, decodes_first
from corral_worker.engine.cuda_graphs import Capture, DecodeGraphs
from corral_worker.engine.device import memory_errors
from corral_worker.engine.kv_copier import KvCopier
from corral_worker.engine.page_pool import pages_for
from corral_worker.engine.page_table import PageTable
from corral_worker.engine.request import Chunk, HostKV, KvCopy, Request, StepResult
from corral_worker.engine.sampler import sample
from corral_worker.kernels import PAGE_SIZE
from corral_worker.models.idefics3 import Idefics3Tower
from corral_worker.models.llama import Llama
from corral_worker.raw import RawTensor

#: Waits for the device, and gives a result for each request.
_Wait = Callable[[], Sequence[StepResult]]


@dataclass
class _Step:
    chunks: Sequence[Chunk]
    #: The requests that get a result, in the order of the rows.
    requests: list[Request]
    start_sampling: Callable[[], _Wait]
    _wait: _Wait = field(default=list, init=False)

    def sample(self) -> None:
        if self.requests:
            self._wait = self.start_sampling()

    def results(self) -> Mapping[Request, StepResult]:
        return dict(zip(self.requests, self._wait(), strict=True))


class ModelRunner:
    def __init__(self, model: Llama, cache: Tensor) -> None:
        self._model = model
        self._layer_caches, self._device = cache.unbind(), cache.device
        self._table = PageTable(cache.device)
        self._copier = KvCopier(cache)
        self._graphs: DecodeGraphs | None = None
        self._last: LastTokens | None = None

    @torch.inference_mode()
    def capture_graphs(self, capture: Capture, max_requests: int, context_length: int) -> None:
        """Needs the Triton kernels. Padding uses the cache's last page, which must not be in the pool."""
        self._graphs = DecodeGraphs(
            lambda batch: self._model(batch, self._layer_caches),
            capture,
            self._device,
            max_requests=max_requests,
            max_pages=pages_for(context_length),
            padding_page=len(self._layer_caches[0]) // PAGE_SIZE - 1,
        )

    @torch.inference_mode()
    @memory_errors()
    def start(self, chunks: Sequence[Chunk]) -> _Step:
        """Gives the device the forward pass, and does not wait for it."""
        computed = decodes_first([chunk for chunk in chunks if not chunk.hidden_state])
        imported = [chunk for chunk in chunks if chunk.hidden_state]
        due = [chunk.request for chunk in computed + imported if chunk.samples]
        if chunks[0].request.prefill_only:  # a worker's requests are all alike in this
            states = self._model.hidden_states(build_batch(computed, self._table), self._layer_caches)
            return _Step(chunks, due, lambda: _export(states, due))
        parts = [self._forward(computed)] if computed else []
        if given := [chunk.hidden_state.to_torch() for chunk in imported if chunk.hidden_state]:
            parts.append(self._model.logits(upload(torch.stack(given), self._device)))
        logits = torch.cat(parts) if len(parts) > 1 else parts[0]
        return _Step(chunks, due, lambda: self._sample(logits, due))

    def copy(self, copy: KvCopy) -> Future[None]:
        return self._copier.start(copy)

    def _forward(self, chunks: Sequence[Chunk]) -> Tensor:
        batch = build_batch(chunks, self._table, self._last)
        if self._graphs and self._graphs.can_run(batch):
            return self._graphs.run(batch)
        return self._model(batch, self._layer_caches)

    @torch.inference_mode()
    @memory_errors()
    def _sample(self, logits: Tensor, requests: list[Request]) -> _Wait:
        samples = sample(logits, requests, self._model.kernels)
        self._last = LastTokens(samples.tokens, {id(request): place for place, request in enumerate(requests)})
        return samples.wait


def _export(states: Tensor, requests: list[Request]) -> _Wait:
    """The scheduler has the KV itself copied once it has the result."""
    download = Download(states)

    def wait() -> list[StepResult]:
        return [
            HostKV(request.length, hidden_state=RawTensor.from_torch(state.clone())) if state.isfinite().all() else None
            for request, state in zip(requests, download.wait(), strict=True)
        ]

    return wait


class VisionRunner:
    def __init__(self, tower: Idefics3Tower, dtype: torch.dtype, device: torch.device) -> None:
        self._tower, self._dtype, self._device = tower, dtype, device
        # An image can be cancelled only between calls, and batching gains nothing on a CPU.
        self.max_batch_tiles = 1 if device.type == "cpu" else 16

    @torch.inference_mode()
    @memory_errors()
    def run(self, pixels: RawTensor) -> RawTensor:
        return RawTensor.from_torch(self._tower(pixels.to_torch().to(self._device, self._dtype)))
