"""Asking an engine what a failed request cannot tell: whether it has died, and whether it still has the model."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from corral.dispatch.clients import EngineClients
from corral.dispatch.leg import Leg
from corral.domain.engine_errors import EngineError, ModelGone, NotDelivered, TransportError
from corral.domain.engine_reports import EngineInfo
from corral.domain.workers import Worker
from corral.routing.target import Target

T = TypeVar("T")

# An engine that is crashing may pass its health check for some seconds more.
_WATCH_SECS, _POLL_SECS = 5.0, 0.25
_RECOVERY_WATCH_SECS = 60.0
_HEALTH_TIMEOUT_SECS = 3.0
_DESCRIBE_TIMEOUT_SECS = 2.0


class Inspector:
    """Requests that ask at the same time share one call."""

    def __init__(self, clients: EngineClients, on_described: Callable[[Worker, EngineInfo], None]) -> None:
        self._clients = clients
        self._on_described = on_described
        #: For each worker that is being watched, the open questions with their deadlines, oldest first.
        self._watches: dict[Target, deque[tuple[asyncio.Future[bool], float]]] = {}
        self._descriptions: dict[Target, asyncio.Task[EngineInfo | TransportError | None]] = {}
        self._running: set[asyncio.Task[Any]] = set()

    def dies_soon(self, target: Target) -> asyncio.Future[bool]:
        answer: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        if target.worker.health_error or target.worker.is_hung:
            answer.set_result(True)
            return answer
        if target not in self._watches:
            self._watches[target] = deque()
            self._start(self._watch(target))
        self._watches[target].append((answer, time.monotonic() + _WATCH_SECS))
        return answer

    async def require_model(self, leg: Leg) -> None:
        """Raises if the engine cannot be reached, or no longer lists the model. A ready one that is slow passes."""
        target = leg.target
        if target not in self._descriptions:
            self._descriptions[target] = self._start(self._describe(target))
        info = await asyncio.shield(self._descriptions[target])
        if isinstance(info, TransportError):
            if not leg.is_sent:
                leg.mark_sent()  # it counts as a try at this worker, as a refused connection does
            raise NotDelivered(info.message)
        if all(model.id != leg.model.id for model in target.worker.models):  # a refresh has overtaken the request
            raise ModelGone(leg.model.id)
        if info is not None:
            listed = {model.id for model in info.models}
            gone = [model.id for model in target.listed_models if model.engine_name not in listed]
            # Until a refresh has caught up, each request asks again.
            target.may_have_changed = bool(gone)
            if leg.model.id in gone:
                raise ModelGone(leg.model.id)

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
        due, ends_at = self._watches[target], time.monotonic() + _RECOVERY_WATCH_SECS
        try:
            # It may recover before the prober notices, and then its next death must count again.
            while due or (target.was_found_dead and target.worker.status == "ready" and time.monotonic() < ends_at):
                await asyncio.sleep(_POLL_SECS)
                target.was_found_dead = is_dead = await self._is_dead(target)
                while due and (is_dead or due[0][1] < time.monotonic()):
                    due.popleft()[0].set_result(is_dead)
        finally:
            del self._watches[target]

    async def _is_dead(self, target: Target) -> bool:
        try:
            async with self._clients.open_own(target) as engine, asyncio.timeout(_HEALTH_TIMEOUT_SECS):
                await engine.check_health()
        except EngineError as error:
            return error.status >= 500
        except TimeoutError:  # it may only be busy, which is for the prober to judge
            return target.worker.health_error is not None
        return False

    async def _describe(self, target: Target) -> EngineInfo | TransportError | None:
        worker = target.worker
        try:
            async with self._clients.open_own(target) as engine, asyncio.timeout(_DESCRIBE_TIMEOUT_SECS):
                info = await engine.describe()
        except EngineError as error:
            target.was_found_dead |= error.status >= 500
            return error if isinstance(error, TransportError) else None
        except TimeoutError:
            # The prober finds it down too, so a request would only wait there.
            return TransportError(worker.health_error) if worker.health_error else None
        finally:
            del self._descriptions[target]
        if target.may_have_changed:  # it could not be reached, and now it can
            target.was_found_dead = False
        self._on_described(worker, info)
        return info
