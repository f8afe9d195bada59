"""Runs the language model for one scheduled step, and the vision tower for some tiles."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from corral_worker.copies import Download, upload
from corral_worker.engine.batch import build_batch
from corral_worker.engine.cuda_graphs import Capture, DecodeGraphs
from corral_worker.engine.device import memory_errors
from corral_worker.engine.kv_copier import KvCopier
from corral_worker.engine.page_pool import pages_for
from corral_worker.engine.plan import Plan
from corral_worker.engine.request import Chunk, HostKV, KvCopy, Request, StepResult
from corral_worker.engine.request_table import RequestTable
from corral_worker.engine.sampler import sample
from corral_worker.kernels import PAGE_SIZE
from corral_worker.kernels.base import Batch
from corral_worker.models.idefics3 import Idefics3Tower
from corral_worker.models.llama import Llama
from corral_worker.raw import RawTensor

#: Waits for the device, and gives a result for each request.
_Wait = Callable[[], Sequence[StepResult]]


@dataclass
class _Step:
    plan: Plan
    start_sampling: Callable[[], _Wait]
    _wait: _Wait = field(default=list, init=False)

    def sample(self) -> None:
        if self.plan.sampled:
            self._wait = self.start_sampling()

    def results(self) -> Sequence[StepResult]:
        return self._wait()


class ModelRunner:
    def __init__(self, model: Llama, cache: Tensor, max_requests: int, context_length: int) -> None:
        self._model = model
        self._layer_caches, self._device = cache.unbind(), cache.device
        self._table = RequestTable(max_requests, pages_for(context_length), cache.device)
        self._copier = KvCopier(cache)
        self._graphs: DecodeGraphs | None = None

    @torch.inference_mode()
    def capture_graphs(self, capture: Capture) -> None:
        """Needs the Triton kernels. Padding uses the cache's last page, which must not be in the pool."""
        self._graphs = DecodeGraphs(
            lambda batch: self._model(batch, self._layer_caches),
            capture,
            self._device,
            max_requests=len(self._table.pages),
            max_pages=self._table.pages.shape[1],
            padding_page=len(self._layer_caches[0]) // PAGE_SIZE - 1,
        )

    @torch.inference_mode()
    @memory_errors()
    def start(self, plan: Plan) -> _Step:
        """Gives the device the forward pass, and does not wait for it."""
        computed = [chunk for chunk in plan.chunks if not chunk.hidden_state]
        parts = []
        if computed or plan.decodes.requests:
            batch = build_batch(plan.decodes, computed, self._table)
            if computed and computed[0].request.prefill_only:  # a worker's requests are all alike in this
                states = self._model.hidden_states(batch, self._layer_caches)
                return _Step(plan, lambda: _export(states, plan.sampled))
            parts.append(self._forward(batch))
        if imported := plan.chunks[len(computed) :]:
            parts.append(self._import(imported))
        logits = torch.cat(parts) if len(parts) > 1 else parts[0]
        return _Step(plan, lambda: self._sample(logits, plan))

    def copy(self, copy: KvCopy) -> Future[None]:
        return self._copier.start(copy)

    def _forward(self, batch: Batch) -> Tensor:
        if self._graphs and self._graphs.can_run(batch):
            return self._graphs.run(batch)
        return self._model(batch, self._layer_caches)

    def _import(self, chunks: Sequence[Chunk]) -> Tensor:
        """The logits of prompts that a prefill worker computed."""
        for chunk in chunks:
            pages = upload(np.array(chunk.pages), self._device)
            self._table.pages[chunk.request.row, : len(pages)] = pages
        states = [chunk.hidden_state.to_torch() for chunk in chunks if chunk.hidden_state]
        return self._model.logits(upload(torch.stack(states), self._device))

    @torch.inference_mode()
    @memory_errors()
    def _sample(self, logits: Tensor, plan: Plan) -> _Wait:
        samples = sample(logits, plan.sampled, self._model.kernels)
        rows = np.append(
            plan.decodes.rows, np.array([chunk.request.row for chunk in plan.chunks if chunk.samples], int)
        )
        self._table.last_tokens.index_copy_(0, upload(rows, self._device), samples.tokens)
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
