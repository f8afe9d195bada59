"""Asking an engine what a failed request cannot tell: whether it has died, and whether it still has the model."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from corral.domain.workers import ServedModel, Worker
from corral.engines.base import Engine, EngineError, EngineInfo, TransportError
from corral.engines.detection import deadline
from corral.routing.leg import Leg
from corral.routing.target import Shared, Target

T = TypeVar("T")

# A process that is crashing may answer for a moment longer.
_EXIT_SECS = 0.25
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
        self._health_checks: dict[Target, asyncio.Task[bool]] = {}
        self._descriptions: dict[Target, asyncio.Task[EngineInfo | None]] = {}
        self._running: set[asyncio.Task[Any]] = set()

    def has_died(self, target: Target) -> asyncio.Task[bool]:
        if target not in self._health_checks:
            self._health_checks[target] = self._start(self._check_health(target))
        return self._health_checks[target]

    async def has_lost_model(self, leg: Leg) -> bool:
        """False if the engine does not say."""
        target = leg.target
        if target not in self._descriptions:
            self._descriptions[target] = self._start(self._describe(target))
        if (info := await asyncio.shield(self._descriptions[target])) is None:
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

    async def _check_health(self, target: Target) -> bool:
        await asyncio.sleep(_EXIT_SECS)
        del self._health_checks[target]  # a later failure needs a later answer
        try:
            async with self._connect(target) as engine, deadline(_HEALTH_TIMEOUT_SECS):
                await engine.check_health()
        except EngineError:
            target.was_found_dead = True
            return True
        return False

    async def _describe(self, target: Target) -> EngineInfo | None:
        worker = target.worker
        try:
            async with self._connect(target) as engine, deadline(_DESCRIBE_TIMEOUT_SECS):
                info = await engine.describe()
        except EngineError as error:
            target.was_found_dead |= isinstance(error, TransportError)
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
