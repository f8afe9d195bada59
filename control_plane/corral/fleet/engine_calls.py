"""Asking many workers' engines the same thing."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from corral.domain.engine_errors import EngineError
from corral.domain.workers import Worker
from corral.engines import catalog
from corral.engines.base import Engine
from corral.engines.detection import deadline
from corral.engines.http import HttpPool

T = TypeVar("T")

_CALLS_AT_ONCE = 100


async def ask_each(
    workers: Iterable[Worker], http: HttpPool, call: Callable[[Engine], Awaitable[T]], timeout_secs: float
) -> list[tuple[Worker, T | EngineError]]:
    """Each ready or draining worker, with its answer or its failure."""
    slots = asyncio.Semaphore(_CALLS_AT_ONCE)

    async def ask(worker: Worker) -> tuple[Worker, T | EngineError]:
        assert worker.facts
        try:
            async with (
                slots,
                catalog.connect(worker.endpoint, worker.facts.runtime_type, http) as engine,
                deadline(timeout_secs),
            ):
                return worker, await call(engine)
        except EngineError as error:
            return worker, error

    return await asyncio.gather(*(ask(w) for w in workers if w.facts and w.status in ("ready", "draining")))
