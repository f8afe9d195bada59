"""The part of the batch that lasts from step to step: the requests that are past their prompts."""

import numpy as np

from corral_worker.engine.plan import Decodes
from corral_worker.engine.request import Request
from corral_worker.kernels import PAGE_SIZE


class Decoders:
    """Arrays by `Request.row`, so that planning a step visits only the requests that need a new page."""

    def __init__(self, rows: int) -> None:
        self._requests = np.empty(rows, object)
        # A row is scheduled while its next position is below its end. The end of an unused row is 0.
        self._positions, self._ends, self._pages = np.zeros((3, rows), np.int64)

    def add(self, request: Request) -> None:
        """Its last known token has been scheduled."""
        row, request.is_decoding = request.row, True
        self._requests[row], self._positions[row] = request, request.length
        self._ends[row] = len(request.prompt) + request.max_new_tokens - 1  # its last token is sampled, and never run
        self._pages[row] = request.pages[-1]

    def remove(self, request: Request) -> None:
        if request.is_decoding:
            request.is_decoding, self._requests[request.row], self._ends[request.row] = False, None, 0

    def at_new_page(self) -> list[tuple[Request, int]]:
        """The requests whose next position starts a page, and that position."""
        rows = ((self._positions % PAGE_SIZE == 0) & (self._positions < self._ends)).nonzero()[0]
        return list(zip(self._requests[rows].tolist(), self._positions[rows].tolist(), strict=True))

    def set_page(self, request: Request) -> None:
        self._pages[request.row] = request.pages[-1]

    def take(self, limit: int) -> Decodes:
        """Schedule the next token of up to `limit` requests."""
        rows = (self._positions < self._ends).nonzero()[0][:limit]
        decodes = Decodes(self._requests[rows].tolist(), rows, self._positions[rows], self._pages[rows])
        self._positions[rows] = decodes.positions + 1
        return decodes
