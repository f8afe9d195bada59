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
from corral.engines.base import Engine, EngineError, KeyRefused, TransportError
from corral.routing.breaker import Breaker, BreakerSettings
from corral.routing.incidents import Incidents
from corral.routing.leg import Leg
from corral.routing.load import Load

if TYPE_CHECKING:
    from corral.routing.plan import Plan

#: Takes an endpoint and its runtime type.
Connect = Callable[[Endpoint, str], Engine]


_LATELY_SECS = 30
# A worker that refuses at once has no load, and would otherwise get every first try.
_REST_SECS = 1.0
_MOST_RANKS = 1024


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

    def weighted_requests_with_one_more(self) -> float:
        return (self.load.requests + 1) * self.cost

    @property
    def name(self) -> str:
        url = self.target.worker.spec.url
        return url if self.index is None else f"{url}@{self.index}"


@dataclass(frozen=True)
class Shared:
    """What all of a router's targets have in common."""

    connect: Connect
    breaker_settings: BreakerSettings
    on_drain_news: Callable[[], None]
    incidents: Incidents | None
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
        #: Rises each time that the worker comes back into service.
        self.incarnation = 0
        #: Whether the router has checked on it since its last answer, and found it down.
        self.was_found_dead = False
        #: Another engine may have taken its port, so the next request first asks for its models.
        self.may_have_changed = False
        self._shared = shared
        self._breaker = Breaker(shared.breaker_settings)
        self.legs: set[Leg] = set()
        self._engine: Engine | None = None
        self._borrowed: Engine | None = None
        self._closing: set[asyncio.Task[None]] = set()

    @property
    def in_flight(self) -> int:
        return len(self.legs)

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
            self._engine.required_model = next((model.engine_name for model in self.listed_models), None)
        return self._engine

    @property
    def listed_models(self) -> list[ServedModel]:
        """Those that the engine listed at its last probe. A spec may also name models that it does not list."""
        assert self.worker.facts
        unlisted = {named.id for named in self.worker.spec.models} - self.worker.facts.bindings.keys()
        return [model for model in self.worker.models if model.id not in unlisted]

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

    def unanswered(self) -> list[Leg]:
        return [leg for leg in self.legs if not leg.answered]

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
        self.incarnation += came_back
        # After a restore, the same generation can have another key.
        is_same = (worker.generation, worker.facts, worker.api_key) == (before.generation, before.facts, before.api_key)
        if came_back or not is_same:
            was_closed, self._breaker = self._is_closed, Breaker(self._shared.breaker_settings)
            self._report_closing(was_closed)
            self.was_found_dead = False
            self._shared.troubled.discard(self)
            self.disconnect()
        if came_back or (worker.facts, worker.flushed_at) != (before.facts, before.flushed_at):
            self.forget_cache()
        if worker.lifecycle != "active":
            self.disconnect()
        if worker.cut:
            for leg in self.legs:
                leg.cut(EngineError("The worker was drained by force", status=503, code="worker_drained"))

    def reserve(self, rank: Rank, model_id: str, plan: "Plan") -> Leg:
        model = next(model for model in self.worker.models if model.id == model_id)
        leg = Leg(self, rank, self.engine, model, plan)
        rank.turn = next(self._shared.turns)
        rank.load.in_flight += 1
        rank.load.sent_since += 1
        self.legs.add(leg)
        self._shared.busy.add(self)
        return leg

    def release(self, leg: Leg) -> None:
        if leg not in self.legs:
            return
        self.legs.remove(leg)
        leg.rank.load.in_flight -= 1
        if leg.engine is not self._engine:
            self._close_if_unused(leg.engine)
        if not self.legs:
            self._shared.busy.discard(self)
            if self.worker.lifecycle == "draining":
                self._shared.on_drain_news()

    def record_success(self) -> None:
        self.was_found_dead = False
        was_closed = self._is_closed
        self._breaker.record_success()
        if self in self._shared.troubled and self._is_closed:
            self._shared.troubled.remove(self)
            self._report_closing(was_closed)

    def record_disconnection(self) -> None:
        self.answered_at, self.may_have_changed = -math.inf, True
        self.forget_cache()

    def record_failure(self, error: EngineError) -> None:
        if error.is_fault:
            self.faults_total += 1
            was_closed = self._is_closed
            self._breaker.record_fault(error.message)
            self._shared.troubled.add(self)
            if was_closed and not self._is_closed and self._shared.incidents:
                # An engine's own words may quote a prompt.
                cause = error.message if isinstance(error, TransportError | KeyRefused) else f"status {error.status}"
                self._shared.incidents.circuit_opened(self.worker, cause)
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

    @property
    def _is_closed(self) -> bool:
        return self._breaker.state == "closed"

    def _report_closing(self, was_closed: bool) -> None:
        if not was_closed and self._shared.incidents:
            self._shared.incidents.circuit_closed(self.worker)

    def _make_ranks(self) -> list[Rank]:
        size = min((self.worker.facts and self.worker.facts.dp_size) or 1, _MOST_RANKS)
        return [Rank(self, index if size > 1 else None, self.worker.spec.cost) for index in range(size)]

    def _close_if_unused(self, engine: Engine) -> None:
        if engine is not self._borrowed and all(leg.engine is not engine for leg in self.legs):
            task = asyncio.create_task(engine.close())
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)
