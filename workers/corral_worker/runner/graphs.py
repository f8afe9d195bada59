"""CUDA graphs for steps that only decode, whose many small kernels take longer to launch than to run."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from corral_worker.cache.pages import PAGE_SIZE
from corral_worker.kernels.base import Batch
from corral_worker.runner.batch import build_batch
from corral_worker.scheduler.request import Chunk, Request

#: Runs a function once, and returns one that does the same work again on the same memory.
Capture = Callable[[Callable[[], Tensor]], Callable[[], Tensor]]

_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)


def cuda_capture() -> Capture:
    memory = torch.cuda.graph_pool_handle()

    def capture(run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        run()  # kernels cannot be compiled during a capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, memory, capture_error_mode="thread_local"):
            out = run()

        def replay() -> Tensor:
            graph.replay()
            return out

        return replay

    return capture


class DecodeGraphs:
    """One graph for each of a few batch sizes. A batch is padded with rows that write to a page of no request's."""

    def __init__(
        self,
        forward: Callable[[Batch], Tensor],
        capture: Capture,
        device: torch.device,
        *,
        most_requests: int,
        most_pages: int,
        spare_page: int,
    ) -> None:
        self._sizes = _SIZES[: bisect_left(_SIZES, most_requests) + 1]
        self._padding = Chunk(Request("padding", [0], 1), [0], 0, [spare_page], samples=True)
        most = self._sizes[-1]
        self._tokens, self._positions = (
            torch.zeros(most, dtype=torch.int64, device=device),
            torch.zeros(most, dtype=torch.int64, device=device),
        )
        self._slots = torch.full_like(self._tokens, spare_page * PAGE_SIZE)
        self._page_table = torch.full((most, most_pages), spare_page, device=device)
        self._rows = torch.arange(most + 1, device=device)
        # The largest first, so that the others fit in its memory.
        self._replays = {size: self._capture(forward, capture, size) for size in reversed(self._sizes)}

    def takes(self, chunks: Sequence[Chunk]) -> bool:
        return len(chunks) <= self._sizes[-1] and all(map(_is_plain_decode, chunks))

    def run(self, chunks: Sequence[Chunk]) -> Tensor:
        """The logits are good until the next call."""
        size = self._sizes[bisect_left(self._sizes, len(chunks))]
        batch = build_batch([*chunks, *[self._padding] * (size - len(chunks))], self._tokens.device)
        self._tokens[:size], self._positions[:size], self._slots[:size] = batch.tokens, batch.positions, batch.slots
        self._page_table[:size, : batch.page_table.shape[1]] = batch.page_table
        return self._replays[size]()[: len(chunks)]

    def _capture(self, forward: Callable[[Batch], Tensor], capture: Capture, size: int) -> Callable[[], Tensor]:
        inputs = (tensor[:size] for tensor in (self._tokens, self._positions, self._slots, self._page_table))
        tokens, positions, slots, page_table = inputs
        batch = Batch(
            tokens, positions, slots, page_table, self._rows[: size + 1], self._rows[:size], [1] * size, [1] * size
        )
        return capture(lambda: forward(batch))


def _is_plain_decode(chunk: Chunk) -> bool:
    # A prompt's last token may be an image's, which a graph would look up as a word.
    return len(chunk.tokens) == 1 and chunk.samples and not (chunk.is_in_prompt and chunk.request.images)
