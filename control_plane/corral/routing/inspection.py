"""Asking an engine what a failed request cannot tell: whether it has died, and whether it still has the model."""

import asyncio
import time
from collections import deque
from collections.abc import Coroutine
from typing import Any, TypeVar

from corral.domain.workers import ServedModel, Worker
from corral.engines.base import Engine, EngineError, EngineInfo
from corral.engines.detection import deadline
from corral.routing.leg import Leg
from corral.routing.target import Shared, Target

T = TypeVar("T")

# An engine that is crashing may pass its health check for some seconds more.
_WATCH_SECS, _POLL_SECS = 5.0, 0.25
_HEALTH_TIMEOUT_SECS = 3.0
_DESCRIBE_TIMEOUT_SECS = 2.0


class ModelGone(EngineError):
    status = 503
    code = "no_available_workers"

    def __init__(self, model_id: str) -> None:
        super().__init__(f"The worker no longer serves the model {model_id}, and no other could take the request")


class Inspector:
    """Requests that ask at the same time share one call."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        #: For each worker that is being watched, the answers that are due and until when, oldest first.
        self._watches: dict[Target, deque[tuple[asyncio.Future[bool], float]]] = {}
        self._descriptions: dict[Target, asyncio.Task[EngineInfo | None]] = {}
        self._running: set[asyncio.Task[Any]] = set()

    def dies_soon(self, target: Target) -> asyncio.Future[bool]:
        answer: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        if target.worker.health_error:
            answer.set_result(True)
            return answer
        if target not in self._watches:
            self._watches[target] = deque()
            self._start(self._watch(target))
        self._watches[target].append((answer, time.monotonic() + _WATCH_SECS))
        return answer

    async def has_lost_model(self, leg: Leg) -> bool:
        """False if the engine does not say."""
        target = leg.target
        if target not in self._descriptions:
            self._descriptions[target] = self._start(self._describe(target))
        if (info := await asyncio.shield(self._descriptions[target])) is None:
            # This request will make the connection, and the next must not take that for an answer.
            target.may_have_changed |= leg.engine.must_reconnect
            return False
        listed = {model.id for model in info.models}
        # Until a refresh has caught up, each request asks again.
        target.may_have_changed = any(_is_gone(model, target.worker, listed) for model in target.worker.models)
        return _is_gone(leg.model, target.worker, listed)

    async def close(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    def _start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    async def _watch(self, target: Target) -> None:
        due = self._watches[target]
        try:
            while due:
                await asyncio.sleep(_POLL_SECS)
                is_dead = await self._is_dead(target)
                target.was_found_dead |= is_dead
                while due and (is_dead or due[0][1] < time.monotonic()):
                    due.popleft()[0].set_result(is_dead)
        finally:
            del self._watches[target]

    async def _is_dead(self, target: Target) -> bool:
        try:
            async with self._connect(target) as engine, asyncio.timeout(_HEALTH_TIMEOUT_SECS):
                await engine.check_health()
        except EngineError as error:
            return error.status >= 500
        except TimeoutError:  # it may only be busy, which is for the prober to judge
            return target.worker.health_error is not None
        return False

    async def _describe(self, target: Target) -> EngineInfo | None:
        worker = target.worker
        try:
            async with self._connect(target) as engine, deadline(_DESCRIBE_TIMEOUT_SECS):
                info = await engine.describe()
        except EngineError as error:
            target.was_found_dead |= error.status >= 500
            return None
        finally:
            del self._descriptions[target]
        if target.may_have_changed:  # it could not be reached, and now it can
            target.was_found_dead = False
        if self._shared.incidents:
            self._shared.incidents.engine_described(worker, info)
        return info

    def _connect(self, target: Target) -> Engine:
        assert target.worker.facts
        return self._shared.connect(target.worker.endpoint, target.worker.facts.runtime_type)


def _is_gone(model: ServedModel, worker: Worker, listed: set[str]) -> bool:
    """A spec may name a model that the engine has never listed."""
    assert worker.facts
    was_listed = model.id in worker.facts.bindings or all(named.id != model.id for named in worker.spec.models)
    return was_listed and model.engine_name not in listed
