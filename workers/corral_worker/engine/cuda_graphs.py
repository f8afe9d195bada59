"""CUDA graphs for decode-only steps, whose small kernels take longer to launch than to run."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from corral_worker.engine.batch import build_batch
from corral_worker.engine.request import Chunk, Request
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
        self._padding = Chunk(Request("padding", [0], 1), [0], 0, [padding_page], samples=True)
        largest = self._sizes[-1]
        self._tokens = torch.zeros(largest, dtype=torch.int64, device=device)
        self._positions = torch.zeros_like(self._tokens)
        self._slots = torch.full_like(self._tokens, padding_page * PAGE_SIZE)
        self._page_table = torch.full((largest, max_pages), padding_page, device=device)
        self._rows = torch.arange(largest + 1, device=device)
        # Capture the largest first, so that the others reuse its memory pool.
        self._replays = {size: self._capture(forward, capture, size) for size in reversed(self._sizes)}

    def can_run(self, chunks: Sequence[Chunk]) -> bool:
        return len(chunks) <= self._sizes[-1] and all(map(_is_plain_decode, chunks))

    def run(self, chunks: Sequence[Chunk]) -> Tensor:
        """The logits are valid until the next call."""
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
    # A prompt's last token may be an image placeholder, which a graph would embed as text.
    return len(chunk.tokens) == 1 and chunk.samples and not (chunk.is_in_prompt and chunk.request.images)
