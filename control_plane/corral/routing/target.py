"""What a router knows about one worker beyond the snapshot: its connection, load and circuit."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING

from corral.domain.workers import Endpoint, ServedModel, Traffic, Worker
from corral.engines.base import Engine, EngineError, TransportError
from corral.routing.breaker import Breaker, BreakerPolicy
from corral.routing.load import Load, Prefill

if TYPE_CHECKING:
    from corral.routing.plan import Plan
    from corral.routing.prefixes import Match
    from corral.telemetry.traces import LegSpan

#: Takes an endpoint and its runtime type.
Connect = Callable[[Endpoint, str], Engine]

#: Reading the clock for each token would cost more than it is worth.
NOT_WAITING, JUST_NOW = math.inf, 0.0

_LATELY_SECS = 30
# A worker that refuses at once has no load, and would otherwise get every first try.
_REST_SECS = 1.0
_MOST_RANKS = 1024
_LEAST_TELLING_TOKENS = 256


@dataclass(eq=False, slots=True)
class Rank:
    """What a policy chooses: a worker, or one of its data-parallel ranks."""

    target: "Target"
    #: None for a worker that has just one.
    index: int | None
    cost: float = 1.0
    #: The number of the last leg that it was given.
    turn: int = 0
    load: Load = field(default_factory=Load)
    #: Counts the tokens written to its prefix cache. What it last used at `cache_floor` or before is gone.
    cache_clock: int = 0
    cache_floor: float = 0
    cache_capacity: int | None = None

    @property
    def weighted_requests(self) -> float:
        return self.load.requests * self.cost

    @property
    def name(self) -> str:
        url = self.target.worker.spec.url
        return url if self.index is None else f"{url}@{self.index}"


@dataclass(eq=False, slots=True)
class Reservation:
    """One leg's claim on one worker. It counts as in flight until it is released."""

    target: "Target"
    rank: Rank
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


@dataclass(frozen=True)
class Shared:
    """What all of a router's targets have in common."""

    connect: Connect
    breaker_policy: BreakerPolicy
    on_drain_news: Callable[[], None]
    #: Those that may be resting or have a circuit that is not closed, so that a choice need not look at the rest.
    troubled: set["Target"] = field(default_factory=set)
    busy: set["Target"] = field(default_factory=set)
    turns: Iterator[int] = field(default_factory=lambda: count(1))


class Target:
    def __init__(self, worker: Worker, shared: Shared) -> None:
        self.worker = worker
        self.ranks = self._make_ranks()
        self.requests_total = self.faults_total = 0
        self.answered_at = self._refused_at = -math.inf
        self._shared = shared
        self._breaker = Breaker(shared.breaker_policy)
        self.reservations: set[Reservation] = set()
        self._engine: Engine | None = None
        self._borrowed: Engine | None = None
        self._closing: set[asyncio.Task[None]] = set()

    @property
    def in_flight(self) -> int:
        return len(self.reservations)

    @property
    def traffic(self) -> Traffic:
        return Traffic(self.in_flight, self.requests_total, self._breaker.state, self._breaker.cause)

    @property
    def kind(self) -> object:
        """Workers of one kind can do the same things."""
        worker = self.worker
        assert worker.facts
        readings = {(model.context_length, model.tokenizer_hash) for model in worker.models}
        return worker.facts.runtime_type, worker.endpoint.address.mode, worker.spec.worker_type, readings

    @property
    def is_resting(self) -> bool:
        return time.monotonic() - self._refused_at < _REST_SECS

    @property
    def answered_lately(self) -> bool:
        return time.monotonic() - self.answered_at < _LATELY_SECS

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            assert self.worker.facts
            self._engine = self._shared.connect(self.worker.endpoint, self.worker.facts.runtime_type)
        return self._engine

    @contextmanager
    def borrowed(self) -> Iterator[Engine]:
        """The connection, kept open for a call that is no request."""
        engine = self._borrowed = self.engine
        try:
            yield engine
        finally:
            self._borrowed = None
            if engine is not self._engine:
                self._close_if_unused(engine)

    def unanswered(self) -> list[Reservation]:
        return [reservation for reservation in self.reservations if not reservation.answered]

    def admits(self) -> bool:
        state = self._breaker.state
        # Half open, it takes one trial at a time. A request that is being answered is no longer a trial.
        return state == "closed" or (state == "half_open" and not self.unanswered())

    def update(self, worker: Worker) -> None:
        before, self.worker = self.worker, worker
        if len(ranks := self._make_ranks()) != len(self.ranks):
            self.ranks = ranks
        for rank in self.ranks:
            rank.cost = worker.spec.cost
        came_back = worker.status == "ready" and before.status != "ready"
        if came_back or (worker.generation, worker.facts) != (before.generation, before.facts):
            self._breaker = Breaker(self._shared.breaker_policy)
            self._shared.troubled.discard(self)
            self.disconnect()
        if came_back or (worker.facts, worker.flushed_at) != (before.facts, before.flushed_at):
            self.forget_cache()
        if worker.lifecycle != "active":
            self.disconnect()
        if worker.cut:
            for reservation in self.reservations:
                reservation.cut(EngineError("The worker was drained by force", status=503, code="worker_drained"))

    def reserve(self, rank: Rank, model_id: str, plan: "Plan") -> Reservation:
        model = next(model for model in self.worker.models if model.id == model_id)
        reservation = Reservation(self, rank, self.engine, model, plan)
        rank.turn = next(self._shared.turns)
        rank.load.in_flight += 1
        rank.load.sent_since += 1
        self.reservations.add(reservation)
        self._shared.busy.add(self)
        return reservation

    def release(self, reservation: Reservation) -> None:
        if reservation not in self.reservations:
            return
        self.reservations.remove(reservation)
        reservation.rank.load.in_flight -= 1
        if reservation.engine is not self._engine:
            self._close_if_unused(reservation.engine)
        if not self.reservations:
            self._shared.busy.discard(self)
            if self.worker.lifecycle == "draining":
                self._shared.on_drain_news()

    def record_success(self) -> None:
        self._breaker.record_success()
        if self in self._shared.troubled and self._breaker.state == "closed":
            self._shared.troubled.remove(self)

    def record_failure(self, error: EngineError) -> None:
        if isinstance(error, TransportError):
            self.answered_at = -math.inf
            self.forget_cache()
        if error.is_fault:
            self.faults_total += 1
            self._breaker.record_fault(error.message)
            self._shared.troubled.add(self)
        elif error.is_retryable:
            self._refused_at = time.monotonic()
            self._shared.troubled.add(self)

    def forget_cache(self) -> None:
        for rank in self.ranks:
            rank.cache_floor = rank.cache_clock

    def disconnect(self) -> None:
        """Later requests get a new connection. Running ones keep theirs."""
        engine, self._engine = self._engine, None
        if engine is not None:
            self._close_if_unused(engine)

    async def close(self) -> None:
        self.disconnect()
        await asyncio.gather(*self._closing)

    def _make_ranks(self) -> list[Rank]:
        size = min((self.worker.facts and self.worker.facts.dp_size) or 1, _MOST_RANKS)
        return [Rank(self, index if size > 1 else None, self.worker.spec.cost) for index in range(size)]

    def _close_if_unused(self, engine: Engine) -> None:
        if engine is not self._borrowed and all(reservation.engine is not engine for reservation in self.reservations):
            task = asyncio.create_task(engine.close())
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)
