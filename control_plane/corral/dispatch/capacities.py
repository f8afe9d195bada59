"""Keeping each worker's limit current: from its load reports, and from the other routers' demand."""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from weakref import WeakKeyDictionary

from corral.dispatch.router import Router
from corral.domain.engine_errors import EngineError
from corral.domain.routers import KeyDemand, ModelDemand, add_demands, add_up
from corral.routing.capacity_shares import own_slots
from corral.routing.target import Target

LOOK_SECS = 0.5

_MAX_READS_AT_ONCE = 25
_READ_TIMEOUT_SECS = 2
# Before an engine that gave no report is asked again.
_NO_REPORT_SECS = 30
# With fewer in flight, no queue is worth asking about.
_MIN_IN_FLIGHT = 3


class CapacityWatch:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._ask_again_at: WeakKeyDictionary[Target, float] = WeakKeyDictionary()
        self._has_shared = False

    async def look(self) -> None:
        shared, now = self._router.shared, time.monotonic()
        for target in self._router.table.targets.values():
            if target.learned.value:
                target.learned.check(is_full=target in shared.full, now=now)
                target.update_limit()
        crowded = [t for t in shared.busy if _may_be_queueing(t) and self._ask_again_at.get(t, 0) < now]
        await asyncio.gather(*map(self._read, random.sample(crowded, min(len(crowded), _MAX_READS_AT_ONCE))))

    def share_with(self, reports: Mapping[str, Mapping[str, ModelDemand]], heard: Collection[str]) -> None:
        """`reports` are by router. This one and those that it hears have one share of a declared capacity together."""
        others = add_up(one for router_id, one in reports.items() if router_id not in heard)
        if not (others or self._has_shared):
            return
        own = add_up([self._router.queue_depths(), *(reports.get(router_id, {}) for router_id in heard)])
        mine, theirs = (defaultdict[Target, dict[str, KeyDemand]](dict) for _ in range(2))
        for model, entry in self._router.table.entries.items():
            for pool in entry.pools():
                slots = sum(target.worker.spec.capacity or 0 for target in pool.ready)
                for target in pool.ready:
                    if capacity := target.worker.spec.capacity:
                        mine[target] = add_demands(mine[target], _by_key(own.get(model)), capacity / slots)
                        theirs[target] = add_demands(theirs[target], _by_key(others.get(model)), capacity / slots)
        for target, demand in mine.items():
            capacity = target.worker.spec.capacity or 1
            target.update_limit(own_slots(capacity, demand, theirs[target]) / capacity if theirs[target] else 1.0)
        self._has_shared = bool(others)

    async def _read(self, target: Target) -> None:
        before, loads = target.all_in_flight, []
        engine = self._router.clients.acquire(target)
        try:
            with suppress(EngineError, TimeoutError):
                async with asyncio.timeout(_READ_TIMEOUT_SECS):
                    loads = await engine.read_loads()
        finally:
            self._router.clients.release(engine)
        if loads:
            target.learned.take_report(list(loads), min(before, target.all_in_flight), time.monotonic())
            target.update_limit()
            shared = target.shared
            shared.prefills_in_turn_until = max(shared.prefills_in_turn_until, target.learned.prefills_in_turn_until)
        else:
            self._ask_again_at[target] = time.monotonic() + _NO_REPORT_SECS


def _may_be_queueing(target: Target) -> bool:
    spec = target.worker.spec
    is_learning = spec.capacity is None and spec.worker_type == "regular" and target.worker.status == "ready"
    return (
        is_learning and target.unanswered > 0 and (target.all_in_flight >= _MIN_IN_FLIGHT or bool(target.learned.value))
    )


def _by_key(demand: ModelDemand | None) -> Mapping[str, KeyDemand]:
    if demand is None or not (requests := demand.running + demand.waiting):
        return {}
    # A router that has not yet seen the capacity reports no keys.
    return demand.keys or {"": KeyDemand("standard", 1, requests)}
