"""What a router learns beside its requests: the engines' loads and caches."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Hashable, Iterator
from contextlib import aclosing, suppress
from functools import partial
from random import random
from typing import Any

from corral.dispatch.router import Router
from corral.domain.engine_errors import DeadConnection, EngineError, Unsupported
from corral.routing.cache_mirror import CacheMirror
from corral.routing.prefixes import PrefixIndex
from corral.routing.target import Target

log = logging.getLogger(__name__)

# A large fleet is polled less often, so that the router has time for its requests.
_MAX_POLLS_PER_SEC = 100
_POLL_TIMEOUT_SECS = 5
_FIRST_RETRY_SECS, _LONGEST_RETRY_SECS = 0.25, 30.0

Watch = Callable[[], Coroutine[Any, Any, None]]


class Monitor:
    def __init__(self, router: Router, load_interval_secs: float) -> None:
        self._router = router
        self._load_interval_secs = load_interval_secs
        self._watches: dict[Hashable, asyncio.Task[None]] = {}

    async def follow_table(self) -> None:
        """Start and end watches, to match what the policies in force need."""
        wanted = dict(self._wanted())
        for key in self._watches.keys() - wanted.keys():
            self._watches.pop(key).cancel()
        for key in wanted.keys() - self._watches.keys():
            self._watches[key] = asyncio.create_task(_logged(wanted[key]))

    async def close(self) -> None:
        for task in self._watches.values():
            task.cancel()
        await asyncio.gather(*self._watches.values(), return_exceptions=True)

    def _wanted(self) -> Iterator[tuple[Hashable, Watch]]:
        for entry in self._router.table.entries.values():
            for pool in entry.pools():
                if not pool.policy.reads_loads or sum(len(target.ranks) for target in pool.ready) < 2:
                    continue
                index = pool.policy.index if entry.common_config else None
                for target in pool.ready:
                    yield target, partial(self._poll, target)
                    if index is not None:
                        key = target, target.worker.generation, id(target.ranks), id(index)
                        yield key, partial(self._follow_cache, target, index)

    async def _poll(self, target: Target) -> None:
        try:
            await asyncio.sleep(self._pause() * random())
            while True:
                own, loads = [rank.load.in_flight + rank.load.hinted_requests for rank in target.ranks], {}
                engine = self._router.clients.acquire(target)
                try:
                    with suppress(EngineError, TimeoutError):
                        async with asyncio.timeout(_POLL_TIMEOUT_SECS):
                            loads = {load.dp_rank: load for load in await engine.read_loads()}
                finally:
                    self._router.clients.release(engine)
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

    async def _follow_cache(self, target: Target, index: PrefixIndex) -> None:
        """Until it is cancelled, or the engine says that it sends no events."""
        pause = _FIRST_RETRY_SECS
        async with self._router.clients.open_own(target) as engine:
            while True:
                mirrors: dict[int, CacheMirror] = {}
                try:
                    async with aclosing(engine.cache_events()) as batches:
                        async for number, events in batches:
                            if 0 <= number < len(target.ranks):
                                mirror = mirrors.setdefault(number, CacheMirror(target.ranks[number], index))
                                for event in events:
                                    mirror.apply(event)
                                    await asyncio.sleep(0)
                            pause = _FIRST_RETRY_SECS
                except Unsupported:
                    return
                except DeadConnection:  # the engine has just answered
                    pause = _FIRST_RETRY_SECS
                except EngineError:
                    pass
                finally:
                    for mirror in mirrors.values():
                        mirror.clear()
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_RETRY_SECS)

    def _pause(self) -> float:
        return max(self._load_interval_secs, len(self._router.snapshot.workers) / _MAX_POLLS_PER_SEC)


async def _logged(watch: Watch) -> None:
    try:
        await watch()
    except Exception:
        log.exception("Watching a worker failed")
