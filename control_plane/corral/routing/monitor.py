"""What a router learns beside its requests: the engines' loads and caches, and which streams have stalled."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Hashable, Iterator
from contextlib import suppress
from functools import partial
from random import random
from typing import Any

from corral.engines.base import EngineError, TransportError
from corral.routing.cache_mirror import follow_cache
from corral.routing.leg import JUST_NOW
from corral.routing.router import Router
from corral.routing.target import Target

log = logging.getLogger(__name__)

# A large fleet is polled less often, so that the router has time for its requests.
_MOST_POLLS_PER_SEC = 100
_POLL_TIMEOUT_SECS = 5
# A worker that fails its health checks and still streams is only slow.
_SILENT_AND_DOWN_SECS = 3

Watch = Callable[[], Coroutine[Any, Any, None]]


class Monitor:
    def __init__(self, router: Router, load_interval_secs: float, idle_timeout_secs: float) -> None:
        self._router = router
        self._load_interval_secs = load_interval_secs
        self._idle_timeout_secs = idle_timeout_secs
        self._watches: dict[Hashable, asyncio.Task[None]] = {}

    async def follow_routes(self) -> None:
        """Start and end watches, to match what the policies in force need."""
        wanted = dict(self._wanted())
        for key in self._watches.keys() - wanted.keys():
            self._watches.pop(key).cancel()
        for key in wanted.keys() - self._watches.keys():
            self._watches[key] = asyncio.create_task(_logged(wanted[key]))

    async def cut_stalled(self) -> None:
        now = time.monotonic()
        for target in self._router.shared.busy:
            is_down = target.worker.health_error is not None
            limit = min(self._idle_timeout_secs, _SILENT_AND_DOWN_SECS) if is_down else self._idle_timeout_secs
            for leg in target.legs:
                if leg.waiting_since == JUST_NOW:
                    leg.waiting_since = target.answered_at = now
                elif now - leg.waiting_since > limit:
                    leg.cut(TransportError(f"it sent nothing more for {limit:g} s", code="stream_stalled"))

    async def close(self) -> None:
        for task in self._watches.values():
            task.cancel()
        await asyncio.gather(*self._watches.values(), return_exceptions=True)

    def _wanted(self) -> Iterator[tuple[Hashable, Watch]]:
        for route in self._router.routes.values():
            for pool in route.pools():
                if not pool.policy.reads_loads or sum(len(target.ranks) for target in pool.ready) < 2:
                    continue
                index = pool.policy.index if route.common_reading else None
                for target in pool.ready:
                    yield target, partial(self._poll, target)
                    if index is not None:
                        key = target, target.worker.generation, id(target.ranks), id(index)
                        yield key, partial(follow_cache, target, index, self._router.shared.connect)

    async def _poll(self, target: Target) -> None:
        try:
            await asyncio.sleep(self._pause() * random())
            while True:
                own, loads = [rank.load.in_flight for rank in target.ranks], {}
                with suppress(EngineError, TimeoutError):
                    async with asyncio.timeout(_POLL_TIMEOUT_SECS):
                        with target.borrowed() as engine:
                            loads = {load.dp_rank: load for load in await engine.read_loads()}
                if len(loads) == 1 < len(target.ranks):
                    loads = {}  # it may be the sum of them all
                for rank, before in zip(target.ranks, own, strict=False):
                    report = loads.get(rank.index or 0)
                    rank.load.take_report(report, before, time.monotonic())
                    rank.cache_capacity = (report and report.max_total_num_tokens) or rank.cache_capacity
                await asyncio.sleep(self._pause())
        finally:
            for rank in target.ranks:
                rank.load.take_report(None, 0, 0)

    def _pause(self) -> float:
        return max(self._load_interval_secs, len(self._router.snapshot.workers) / _MOST_POLLS_PER_SEC)


async def _logged(watch: Watch) -> None:
    try:
        await watch()
    except Exception:
        log.exception("Watching a worker failed")
