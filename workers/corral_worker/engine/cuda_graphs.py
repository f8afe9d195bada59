"""CUDA graphs for decode-only steps, whose small kernels take longer to launch than to run."""

from bisect import bisect_left
from collections.abc import Callable

import torch
from torch import Tensor

from corral_worker.kernels import PAGE_SIZE
from corral_worker.kernels.base import Batch

#: Captures a function, and returns one that replays it on the same memory.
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
    """One graph for each of a few batch sizes. Smaller batches are padded with rows that write to `padding_page`."""

    def __init__(
        self,
        forward: Callable[[Batch], Tensor],
        capture: Capture,
        device: torch.device,
        *,
        max_requests: int,
        max_pages: int,
        padding_page: int,
    ) -> None:
        self._sizes = _SIZES[: bisect_left(_SIZES, max_requests) + 1]
        self._padding_page = padding_page
        largest = self._sizes[-1]
        self._tokens = torch.zeros(largest, dtype=torch.int64, device=device)
        self._positions = torch.zeros_like(self._tokens)
        self._slots = torch.full_like(self._tokens, padding_page * PAGE_SIZE)
        self._page_table = torch.full((largest, max_pages), padding_page, device=device)
        self._rows = torch.arange(largest + 1, device=device)
        # Capture the largest first, so that the others reuse its memory pool.
        self._replays = {size: self._capture(forward, capture, size) for size in reversed(self._sizes)}

    def can_run(self, batch: Batch) -> bool:
        # A prompt's last token may be an image placeholder, which a graph would embed as text.
        rows = len(batch.query_lengths)
        return rows == len(batch.tokens) == len(batch.logit_rows) <= self._sizes[-1] and not batch.images

    def run(self, batch: Batch) -> Tensor:
        """The logits are valid until the next call."""
        rows, width = batch.page_table.shape
        size = self._sizes[bisect_left(self._sizes, rows)]
        self._tokens[:rows], self._positions[:rows], self._slots[:rows] = batch.tokens, batch.positions, batch.slots
        self._page_table[:rows, :width] = batch.page_table
        if rows < size:
            self._positions[rows:size].zero_()
            self._slots[rows:size].fill_(self._padding_page * PAGE_SIZE)
            self._page_table[rows:size, 0].fill_(self._padding_page)
        return self._replays[size]()[:rows]

    def _capture(self, forward: Callable[[Batch], Tensor], capture: Capture, size: int) -> Callable[[], Tensor]:
        inputs = (tensor[:size] for tensor in (self._tokens, self._positions, self._slots, self._page_table))
        tokens, positions, slots, page_table = inputs
        batch = Batch(
            tokens, positions, slots, page_table, self._rows[: size + 1], self._rows[:size], [1] * size, [1] * size
        )
        return capture(lambda: forward(batch))
