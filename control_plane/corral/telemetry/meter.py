"""Counting what is kept in SQL and covers all routers: the UI's charts, and each key's usage."""

import time
from collections import defaultdict

from corral.domain.errors import ClientLeft, CorralError, RateLimited
from corral.domain.key_usage import UsageCounts, UsageOf
from corral.domain.usage import SLOT_SECS, Usage
from corral.telemetry.context import RequestContext

_DAY_SECS = 86_400
_NOTHING = (0, 0, 0, 0, 0)


class Meter:
    """One router's usage that is yet to be reported."""

    def __init__(self) -> None:
        self._slots: dict[int, Usage] = defaultdict(Usage)
        self.by_key: dict[tuple[int, str, str, str], UsageCounts] = defaultdict(UsageCounts)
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

    def take_by_key(self) -> dict[UsageOf, UsageCounts]:
        """With what open requests have had so far, so that a crash does not lose a long stream."""
        for request in self.open:
            request.count_for_key(has_ended=False)
        taken, self.by_key = self.by_key, defaultdict(UsageCounts)
        days = {day: time.strftime("%Y-%m-%d", time.gmtime(day * _DAY_SECS)) for day, *_ in taken}
        return {UsageOf(days[day], key_id, model, name): counts for (day, key_id, model, name), counts in taken.items()}


class MeteredRequest:
    """One request, as a context manager, and how much of its context has been counted."""

    __slots__ = ("_context", "_counted", "_is_timed", "_meter", "_tokens", "_usage_of")

    def __init__(self, meter: Meter, context: RequestContext) -> None:
        self._meter = meter
        self._context = context
        self._tokens = 0
        self._is_timed = False
        self._usage_of: tuple[int, str, str, str] | None = None
        self._counted: tuple[int, ...] = _NOTHING

    def __enter__(self) -> None:
        self._meter.now.requests += 1
        self._meter.open.add(self)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._meter.open.remove(self)
        if isinstance(error, CorralError):  # a failure counts differently from a client's leaving
            self._context.record_error(error)
        self.count()
        self.count_for_key(has_ended=True)
        if isinstance(error, RateLimited) or (
            isinstance(error, CorralError) and error.status < 500 and error.status != 429
        ):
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

    def count_for_key(self, *, has_ended: bool) -> None:
        """Adds what has changed since the last call. The engine's own counts may correct earlier estimates."""
        context = self._context
        if not (self._usage_of or (context.has_used_model and (has_ended or context.first_token_secs is not None))):
            return
        model = context.counts.model if context.counts else ""
        if self._usage_of and self._usage_of[2] != model:  # a route has fallen back
            self._count_up_to(_NOTHING)
            self._usage_of = None
            self.count_for_key(has_ended=has_ended)
            return
        self._usage_of = self._usage_of or (
            int(time.time() // _DAY_SECS),
            context.caller.id,
            model,
            context.caller.name,
        )
        is_estimated = int(not context.has_usage)
        self._count_up_to((1, context.used_prompt_tokens, context.cached_tokens, context.output_tokens, is_estimated))

    def _count_up_to(self, now: tuple[int, ...]) -> None:
        assert self._usage_of
        if now != (before := self._counted):
            counts, self._counted = self._meter.by_key[self._usage_of], now
            counts.requests += now[0] - before[0]
            counts.prompt_tokens += now[1] - before[1]
            counts.cached_tokens += now[2] - before[2]
            counts.output_tokens += now[3] - before[3]
            counts.estimated_requests += now[4] - before[4]
