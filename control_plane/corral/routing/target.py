"""What a router knows about one worker beyond the snapshot: its connection, load and circuit."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from corral.domain.workers import Endpoint, ServedModel, Traffic, Worker
from corral.engines.base import Engine, EngineError, TransportError
from corral.routing.breaker import Breaker, BreakerPolicy

if TYPE_CHECKING:
    from corral.routing.plan import Plan

#: Takes an endpoint and its runtime type.
Connect = Callable[[Endpoint, str], Engine]

_LATELY_SECS = 30
_MOST_RANKS = 1024


@dataclass(eq=False, slots=True)
class Rank:
    """What a policy chooses: a worker, or one of its data-parallel ranks."""

    target: "Target"
    #: None for a worker that has just one.
    index: int | None
    in_flight: int = 0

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

    def mark_sent(self) -> None:
        self.sent = True
        self.target.requests_total += 1

    def mark_answered(self) -> None:
        self.answered = True
        self.target.answered_at = time.monotonic()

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
        self.target.release(self)


class Target:
    def __init__(
        self, worker: Worker, connect: Connect, breaker_policy: BreakerPolicy, on_drain_news: Callable[[], None]
    ) -> None:
        self.worker = worker
        self.ranks = self._make_ranks()
        self.requests_total = 0
        self.answered_at = -math.inf
        self._connect = connect
        self._breaker_policy = breaker_policy
        self._breaker = Breaker(breaker_policy)
        self._on_drain_news = on_drain_news
        self._reservations: set[Reservation] = set()
        self._engine: Engine | None = None
        self._closing: set[asyncio.Task[None]] = set()

    @property
    def in_flight(self) -> int:
        return len(self._reservations)

    @property
    def traffic(self) -> Traffic:
        return Traffic(self.in_flight, self.requests_total, self._breaker.state, self._breaker.cause)

    @property
    def kind(self) -> tuple[str, str | None, str]:
        """Workers of one kind can do the same things."""
        assert self.worker.facts
        return self.worker.facts.runtime_type, self.worker.endpoint.address.mode, self.worker.spec.worker_type

    @property
    def answered_lately(self) -> bool:
        return time.monotonic() - self.answered_at < _LATELY_SECS

    def unanswered(self) -> list[Reservation]:
        return [reservation for reservation in self._reservations if not reservation.answered]

    def admits(self) -> bool:
        state = self._breaker.state
        # Half open, it takes one trial at a time. A request that is being answered is no longer a trial.
        return state == "closed" or (state == "half_open" and not self.unanswered())

    def update(self, worker: Worker) -> None:
        before, self.worker = self.worker, worker
        if len(ranks := self._make_ranks()) != len(self.ranks):
            self.ranks = ranks
        came_back = worker.status == "ready" and before.status != "ready"
        if came_back or (worker.generation, worker.facts) != (before.generation, before.facts):
            self._breaker = Breaker(self._breaker_policy)
            self.disconnect()
        if worker.lifecycle != "active":
            self.disconnect()
        if worker.cut:
            for reservation in self._reservations:
                reservation.cut(EngineError("The worker was drained by force", status=503, code="worker_drained"))

    def reserve(self, rank: Rank, model_id: str, plan: "Plan") -> Reservation:
        if self._engine is None:
            assert self.worker.facts
            self._engine = self._connect(self.worker.endpoint, self.worker.facts.runtime_type)
        model = next(model for model in self.worker.models if model.id == model_id)
        reservation = Reservation(self, rank, self._engine, model, plan)
        rank.in_flight += 1
        self._reservations.add(reservation)
        return reservation

    def release(self, reservation: Reservation) -> None:
        if reservation not in self._reservations:
            return
        self._reservations.remove(reservation)
        reservation.rank.in_flight -= 1
        if reservation.engine is not self._engine:
            self._close_if_unused(reservation.engine)
        if not self._reservations and self.worker.lifecycle == "draining":
            self._on_drain_news()

    def record_success(self) -> None:
        self._breaker.record_success()

    def record_failure(self, error: EngineError) -> None:
        if isinstance(error, TransportError):
            self.answered_at = -math.inf
        if error.is_fault:
            self._breaker.record_fault(error.message)

    def disconnect(self) -> None:
        """Later requests get a new connection. Running ones keep theirs."""
        engine, self._engine = self._engine, None
        if engine is not None:
            self._close_if_unused(engine)

    async def close(self) -> None:
        self.disconnect()
        await asyncio.gather(*self._closing)

    def _make_ranks(self) -> list[Rank]:
        count = min((self.worker.facts and self.worker.facts.dp_size) or 1, _MOST_RANKS)
        return [Rank(self, index if count > 1 else None) for index in range(count)]

    def _close_if_unused(self, engine: Engine) -> None:
        if all(reservation.engine is not engine for reservation in self._reservations):
            task = asyncio.create_task(engine.close())
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)
