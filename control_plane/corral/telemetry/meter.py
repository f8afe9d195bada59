"""Counting for the UI's charts, which unlike metrics are kept in SQL and cover all routers."""

import time
from collections import defaultdict

from corral.domain.errors import ClientLeft, CorralError
from corral.domain.usage import SLOT_SECS, Usage
from corral.telemetry.context import RequestContext


class Meter:
    """One router's usage that is yet to be reported."""

    def __init__(self) -> None:
        self._slots: dict[int, Usage] = defaultdict(Usage)
        #: Their tokens are added up once in a while, and not one by one.
        self.open: set[MeteredRequest] = set()

    @property
    def now(self) -> Usage:
        return self._slots[int(time.time() // SLOT_SECS)]

    def take(self) -> dict[int, Usage]:
        for request in self.open:
            request.count()
        taken, self._slots = self._slots, defaultdict(Usage)
        return taken


class MeteredRequest:
    """One request, as a context manager, and how much of its context has been counted."""

    __slots__ = ("_context", "_is_timed", "_meter", "_tokens")

    def __init__(self, meter: Meter, context: RequestContext) -> None:
        self._meter = meter
        self._context = context
        self._tokens = 0
        self._is_timed = False

    def __enter__(self) -> None:
        self._meter.now.requests += 1
        self._meter.open.add(self)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._meter.open.remove(self)
        self.count()
        if isinstance(error, CorralError) and error.status < 500 and error.status != 429:
            self._meter.now.refused += 1
        elif isinstance(error, Exception) and not isinstance(error, ClientLeft):
            self._meter.now.failed += 1

    def count(self) -> None:
        context = self._context
        if context.first_token_secs is not None and not self._is_timed:
            self._is_timed = True
            self._meter.now.record_ttft(context.first_token_secs)
        if context.output_tokens > self._tokens:
            self._meter.now.tokens += context.output_tokens - self._tokens
            self._tokens = context.output_tokens
