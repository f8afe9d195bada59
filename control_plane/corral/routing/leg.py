"""One worker's share of a request."""

import math
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from corral.domain.workers import ServedModel
from corral.engines.base import Engine, EngineError
from corral.routing.load import Prefill

if TYPE_CHECKING:
    from corral.routing.plan import Plan
    from corral.routing.prefixes import Match
    from corral.routing.target import Rank, Target
    from corral.telemetry.traces import LegSpan

#: Reading the clock for each token would cost more than it is worth.
NOT_WAITING, JUST_NOW = math.inf, 0.0
_LEAST_TELLING_TOKENS = 256


@dataclass(eq=False, slots=True)
class Leg:
    """It counts as in flight from its reservation until it is released."""

    target: "Target"
    rank: "Rank"
    engine: Engine
    model: ServedModel
    plan: "Plan"
    sent: bool = field(default=False, init=False)
    #: Whether the worker has begun to answer.
    answered: bool = field(default=False, init=False)
    succeeded: bool = field(default=False, init=False)
    #: Since when the router has waited for more of the answer: NOT_WAITING, JUST_NOW, or a time that the monitor set.
    waiting_since: float = field(default=NOT_WAITING, init=False)
    #: What the rank is believed to have of the prompt, if nothing can keep it from using that.
    expected: "Match | None" = field(default=None, init=False)
    _prefill: Prefill | None = field(default=None, init=False)
    _span: "LegSpan | None" = field(default=None, init=False)

    @property
    def context(self) -> dict[str, str]:
        """Headers or metadata for the worker, once the leg is marked as sent."""
        return self.plan.request.trail.context(self._span)

    def queue_prompt(self, tokens: int, match: "Match", *, is_visible: bool) -> None:
        load = self.rank.load
        # A prefix that is still being computed may be missed, and proves nothing.
        self.expected = match if match.tokens >= _LEAST_TELLING_TOKENS and not load.is_prefilling else None
        self._prefill = load.begin_prefill(tokens - match.tokens, is_visible=is_visible, now=time.monotonic())

    def note_cached(self, tokens: int) -> None:
        """If the engine has lost a prefix, it has lost all that it used before: it evicted them, or restarted."""
        expected, self.expected = self.expected, None
        if expected and tokens < expected.tokens / 4 and expected.used_at < math.inf:
            self.rank.cache_floor = max(self.rank.cache_floor, expected.used_at)

    def mark_sent(self) -> None:
        if not self.sent:
            self._span = self.plan.request.trail.begin_leg(self.target.worker)
        self.sent = True
        self.target.requests_total += 1

    def mark_answered(self) -> None:
        self.answered = True
        self.target.answered_at = time.monotonic()
        if self._prefill:
            self._end_prefill()
        request = self.plan.request
        # Others failed to begin what this worker has begun, and a stream's end may be minutes away.
        if request.faults and self is self.plan.answering and not request.broke_off:
            request.blame_workers()

    def mark_succeeded(self) -> None:
        if self.sent and not self.succeeded:
            self.succeeded = True
            self.target.record_success()

    def finish(self) -> None:
        """For a leg whose part is over before the request is."""
        self.mark_answered()
        self.mark_succeeded()
        self.release()

    def cut(self, cause: EngineError) -> None:
        self.plan.cut(self, cause)

    def release(self) -> None:
        if self._prefill:
            self._end_prefill()
        if self._span:
            self._span.end("succeeded" if self.succeeded else "cancelled")
        self.target.release(self)

    def _end_prefill(self) -> None:
        assert self._prefill
        self.rank.load.end_prefill(self._prefill, is_answered=self.answered, now=time.monotonic())
        self._prefill = None
