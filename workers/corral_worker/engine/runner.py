"""Runs the language model for one scheduled step, and the vision tower for some tiles."""

from collections.abc import Sequence

import torch

from corral_worker.engine.batch import build_batch, decodes_first
from corral_worker.engine.cuda_graphs import Capture, DecodeGraphs
from corral_worker.engine.kv_cache import read_pages, write_pages
from corral_worker.engine.page_pool import pages_for
from corral_worker.engine.request import Chunk, HostKV, Request, StepResult, SwapOut
from corral_worker.engine.sampler import sample
from corral_worker.kernels import PAGE_SIZE
from corral_worker.models.idefics3 import Idefics3Tower
from corral_worker.models.llama import Llama
from corral_worker.raw import RawTensor


class ModelRunner:
    def __init__(self, model: Llama, caches: Sequence[torch.Tensor]) -> None:
        self._model = model
        self._caches = caches
        self._graphs: DecodeGraphs | None = None

    @torch.inference_mode()
    def capture_graphs(self, capture: Capture, max_requests: int, context_length: int) -> None:
        """Needs the Triton kernels. Padding uses the cache's last page, which must not be in the pool."""
        self._graphs = DecodeGraphs(
            lambda batch: self._model(batch, self._caches),
            capture,
            self._caches[0].device,
            max_requests=max_requests,
            max_pages=pages_for(context_length),
            padding_page=len(self._caches[0]) // PAGE_SIZE - 1,
        )

    @torch.inference_mode()
    def run(self, chunks: Sequence[Chunk]) -> dict[Request, StepResult]:
        """Returns a result for each chunk that `samples`."""
        computed = decodes_first([chunk for chunk in chunks if not chunk.swap_in])
        return self._swap_in([chunk for chunk in chunks if chunk.swap_in]) | self._compute(computed)

    @torch.inference_mode()
    def swap_out(self, swap_out: SwapOut) -> None:
        swap_out.host_kv.kv = read_pages(self._caches, swap_out.pages, swap_out.host_kv.tokens)

    def _compute(self, chunks: Sequence[Chunk]) -> dict[Request, StepResult]:
        if not chunks:
            return {}
        due = [chunk for chunk in chunks if chunk.samples]
        prefill_only = any(chunk.request.prefill_only for chunk in due)  # a worker's requests are all alike in this
        if self._graphs and self._graphs.can_run(chunks) and not prefill_only:
            return _sample(self._graphs.run(chunks), due)
        states = self._model.hidden_states(build_batch(chunks, self._caches[0].device), self._caches)
        if prefill_only:
            return {chunk.request: self._export(chunk, state) for chunk, state in zip(due, states, strict=True)}
        return _sample(self._model.logits(states), due) if due else {}

    def _export(self, chunk: Chunk, state: torch.Tensor) -> HostKV | None:
        if not state.isfinite().all():
            return None
        tokens = chunk.start + len(chunk.tokens)
        return HostKV(tokens, read_pages(self._caches, chunk.pages, tokens), RawTensor.from_torch(state))

    def _swap_in(self, chunks: Sequence[Chunk]) -> dict[Request, StepResult]:
        states = []
        for chunk in chunks:
            assert chunk.swap_in and chunk.swap_in.kv
            write_pages(self._caches, chunk.pages, chunk.start, chunk.swap_in.kv)
            if chunk.swap_in.hidden_state:
                states.append(chunk.swap_in.hidden_state.to_torch())
        if not states:
            return {}
        logits = self._model.logits(torch.stack(states).to(self._caches[0].device))
        return _sample(logits, [chunk for chunk in chunks if chunk.samples])


def _sample(logits: torch.Tensor, due: Sequence[Chunk]) -> dict[Request, StepResult]:
    requests = [chunk.request for chunk in due]
    return dict(zip(requests, sample(logits, requests), strict=True))


class VisionRunner:
    def __init__(self, tower: Idefics3Tower, dtype: torch.dtype, device: torch.device) -> None:
        self._tower, self._dtype, self._device = tower, dtype, device
        # An image can be cancelled only between calls, and batching gains nothing on a CPU.
        self.max_batch_tiles = 1 if device.type == "cpu" else 16

    @torch.inference_mode()
    def run(self, pixels: RawTensor) -> RawTensor:
        return RawTensor.from_torch(self._tower(pixels.to_torch().to(self._device, self._dtype)))
