"""Telling a busy worker from a hung one, while a check waits for its answer."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from corral.domain.engine_errors import EngineError
from corral.domain.workers import LongRequest, Traffic, Worker
from corral.engines import catalog
from corral.engines.base import Engine
from corral.engines.detection import deadline
from corral.engines.http import HttpPool
from corral.store import routers
from corral.store.database import Database

T = TypeVar("T")

_POLL_SECS = 1.0
_READ_TIMEOUT_SECS = 2.0
# Routers report every second, so a shorter silence may only be a report that is on its way.
_MIN_SILENCE_SECS = 5.0
#: The longest that a check waits at a worker that is making progress.
MAX_QUEUE_SECS = 300.0
# The longest that one chunk of a prompt is taken to need, and the fewest requests that can fill an engine that batches.
_CHUNK_SECS, _FULL_BATCH = 45.0, 8
_CLOCK_MARGIN_SECS = 2.0


@dataclass(frozen=True)
class _Signs:
    """What one look at a worker has shown."""

    #: Whether a router has had output from it, or its own counters have changed, since the last look.
    has_moved: bool
    has_counters: bool
    batches: bool
    requests: int
    long_requests: list[LongRequest]

    def has_long_request_from_before(self, sent_at: float, silent_secs: float) -> bool:
        """Whether a check that was sent then may be queued behind work that cannot be seen."""
        phases = {one.phase for one in self.long_requests if one.sent_at <= sent_at + _CLOCK_MARGIN_SECS}
        if "prompt" in phases and not (self.has_counters and self.batches and silent_secs > _CHUNK_SECS):
            return True
        return "answer" in phases and not self.has_counters and not (self.batches and self.requests < _FULL_BATCH)


class Progress:
    def __init__(self, database: Database, http: HttpPool) -> None:
        self._database = database
        self._http = http

    async def wait(
        self, answer: asyncio.Task[Any], workers: Sequence[Worker], timeout_secs: float, silence_limit_secs: float
    ) -> Literal["answered", "silent", "busy"]:
        """The timeout counts only time in which the first of the workers shows no progress.

        While it has requests, one of them may be ahead of the check, so it gets the model's silence limit at least.
        """
        marks: dict[Hashable, Hashable] = {}
        began_at = looked_at = time.monotonic()
        sent_at, silent_secs = time.time(), 0.0
        while not (await asyncio.wait([answer], timeout=min(_POLL_SECS, timeout_secs / 2)))[0]:
            signs = await self._look(workers, marks)
            # Bounded, so that a pause of this process is not taken for the worker's silence.
            elapsed, looked_at = min(time.monotonic() - looked_at, _POLL_SECS + _READ_TIMEOUT_SECS), time.monotonic()
            silent_secs = 0 if signs.has_moved else silent_secs + elapsed
            limit = max(timeout_secs, silence_limit_secs, _MIN_SILENCE_SECS) if signs.requests else timeout_secs
            is_queued = signs.has_long_request_from_before(sent_at, silent_secs)
            if silent_secs >= limit and not is_queued and not answer.done():
                return "silent"
            if (signs.has_moved or is_queued) and looked_at - began_at > max(MAX_QUEUE_SECS, timeout_secs):
                return "busy"
        return "answered"

    async def traffic(self, worker: Worker) -> list[Traffic]:
        """Each router's."""
        return list((await self._database.read(routers.traffic_of, [worker.id])).values())

    async def ask(self, worker: Worker, call: Callable[[Engine], Awaitable[T]], otherwise: T) -> T:
        assert worker.facts
        with suppress(EngineError):
            engine = catalog.connect(worker.endpoint, worker.facts.runtime_type, self._http)
            async with engine, deadline(_READ_TIMEOUT_SECS):
                return await call(engine)
        return otherwise

    async def _look(self, workers: Sequence[Worker], marks: dict[Hashable, Hashable]) -> _Signs:
        """Those of the first worker or, if the check may be in a partner's queue, that partner's."""
        own, *partners = [await self._look_at(worker, marks) for worker in workers]
        for worker, signs in zip(workers[1:], partners, strict=True):
            if not own.has_moved and (signs.has_moved or signs.long_requests):
                vitals = await self.ask(worker, lambda engine: engine.read_vitals(), None)
                if vitals and vitals.waiting:
                    return signs
        return own

    async def _look_at(self, worker: Worker, marks: dict[Hashable, Hashable]) -> _Signs:
        def has_moved(source: str, mark: Hashable) -> bool:
            before, marks[worker.id, source] = marks.get((worker.id, source), mark), mark
            return before != mark

        assert worker.facts
        traffic = await self.traffic(worker)
        moved = has_moved("routers", sum(one.activity.progress for one in traffic))
        if (counters := await self.ask(worker, lambda engine: engine.read_progress(), None)) is not None:
            moved |= has_moved("engine", counters)
        return _Signs(
            has_moved=moved,
            has_counters=(worker.id, "engine") in marks,
            batches=catalog.engine_class(worker.endpoint, worker.facts.runtime_type).batches_in_chunks,
            requests=sum(one.in_flight for one in traffic),
            long_requests=[one.activity.long_request for one in traffic if one.activity.long_request],
        )
