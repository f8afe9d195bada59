"""Holding requests while their model's workers are full, so that they can still be ordered and placed."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

from corral.dispatch.admission import Slot
from corral.dispatch.model_queue import ModelQueue, Place, Waiter, rank_of
from corral.dispatch.peer_queues import PeerQueues
from corral.domain.access import Caller
from corral.domain.errors import Overloaded
from corral.domain.routers import KeyDemand, ModelDemand
from corral.routing import prefill_order
from corral.routing.pool import Pool
from corral.routing.prefill_order import Waiting
from corral.routing.request import RouteRequest
from corral.routing.table import RoutingTable
from corral.telemetry.context import RequestContext
from corral.telemetry.metrics import Metric, gauge

# Room can also come with time, as when a circuit turns half open.
_RECHECK_SECS, _MIN_RECHECK_SECS = 0.1, 0.002
_MAX_COMPARED = 24
# Long enough for a report to reach the autoscaler.
_PASSED_SECS = 3.0
# Of a model's slots, for interactive requests.
_MAX_HEADROOM_SHARE = 0.2


@dataclass(frozen=True)
class QueueLimits:
    """For all of a router's models together."""

    size: int
    max_bytes: int
    timeout_secs: float


class Queues:
    """A request whose turn has come selects its worker with no await between. So only one is woken at a time."""

    def __init__(self, table: RoutingTable, limits: QueueLimits) -> None:
        self._table, self._limits = table, limits
        self._queues: dict[str, ModelQueue] = {}
        self.peers = PeerQueues(table, self._queues)
        self._woken: Place | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._passed_over: dict[str, float] = {}
        self._bytes = 0
        self.waiting = 0

    def can_start(self, route: RouteRequest, context: RequestContext) -> bool:
        queue = self._queues.get(self._table.resolve(route.model))
        is_behind_others = queue is not None and queue.count > 0
        if self.waiting and not is_behind_others and self._woken:
            return False  # the slot that it sees may be another model's request's
        if is_behind_others or not self._has_room(queue, route, is_urgent=context.caller.priority == "interactive"):
            return False
        if self.peers.count and not self.peers.can_start(route, queue):
            return False
        pool = self._ordered_pool(route, now := time.monotonic())
        return pool is None or prefill_order.choose(pool, [[Waiting(route, 0)]], now) is not None

    def can_retry_at_once(self, route: RouteRequest) -> bool:
        return self._has_room(None, route, is_urgent=True)

    async def wait(
        self, route: RouteRequest, context: RequestContext, size: int, slot: Slot | None, *, is_retry: bool = False
    ) -> Place:
        """Returns when it is the request's turn, and a worker has room. Meanwhile others may have its `slot`."""
        queue, loop, began = self._queue_of(route), asyncio.get_running_loop(), time.monotonic()
        waiter = Waiter(queue, route, size, loop.create_future())
        place = queue.add(waiter, context.caller, route.prompt.tokens, began, goes_first=is_retry)
        self.waiting, self._bytes = self.waiting + 1, self._bytes + size
        self.peers.record_arrival(queue, began)
        try:
            self.wake_next()
            self._keep_within_limits()
            async with asyncio.timeout(self._limits.timeout_secs):
                await _await_turn(waiter, slot)
                # A retry, or a new snapshot, may have come between.
                while not self._has_room(queue, route, is_urgent=True):
                    waiter.turn, self._woken = loop.create_future(), None
                    self.wake_next()
                    await _await_turn(waiter, slot)
        except BaseException as error:
            if place in place.flow.waiting:
                queue.remove(place)
                self._forget(place)
            if isinstance(error, TimeoutError):
                raise self._refusal(route, f"this request has waited {self._limits.timeout_secs:g} s") from None
            raise
        else:
            queue.start(place)
            self.peers.record_start(queue, place.caller.priority)
            for other in self._queues.values():
                if other is not queue and other.accounts is queue.accounts:
                    other.pass_over(place.caller.priority)
            self._forget(place)
            return place
        finally:
            context.queue_secs += time.monotonic() - began
            if self._woken is place:
                self._woken = None
            loop.call_soon(self.wake_next)

    def begin_interactive(self, route: RouteRequest) -> ModelQueue:
        """The caller counts the request out of that queue when it ends."""
        (queue := self._queue_of(route)).count_interactive(1)
        return queue

    def wake_next(self) -> None:
        if self._woken or not self.waiting:
            return
        now = time.monotonic()
        heads = [queue.next(now) for queue in self._queues.values() if queue.count]
        heads.sort(key=lambda head: (-1 if head[1] else rank_of(head[0]), head[0].item.queue.served(head[0])))
        delay = _RECHECK_SECS
        for head, is_starving in heads:
            queue, route, place = head.item.queue, head.item.route, cast(Place | None, head)
            if not self._has_room(queue, route, is_urgent=is_starving or head.caller.priority == "interactive"):
                self.peers.record_full(queue)
                continue
            if secs_to_wait := self.peers.count and self.peers.secs_to_defer(head, is_starving, now):
                delay = min(delay, secs_to_wait)
                continue
            if not is_starving and (pool := self._ordered_pool(route, now)):
                secs = prefill_order.secs_until_room(pool, now)
                delay = min([delay, *(one for one in secs if one > 0)])
                place = self._next_prefill(queue, pool, now) if min(secs, default=0) <= 0 else None
            if place and not place.item.turn.done():
                self._woken = place
                place.item.turn.set_result(None)
                return
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(max(delay, _MIN_RECHECK_SECS), self.wake_next)

    def on_room(self) -> None:
        if self.waiting:
            # Later, since the worker that has room may be about to fail, or to leave the table.
            asyncio.get_running_loop().call_soon(self.wake_next)

    def on_new_table(self) -> None:
        entries = self._table.entries
        for model, queue in list(self._queues.items()):
            if not (model in entries or queue.count or queue.interactive_running):
                del self._queues[model]
        self._share_accounts()
        self.on_room()

    def depths(self, running: Mapping[str, Sequence[Caller]]) -> dict[str, ModelDemand]:
        """`running` has, by model, the caller of each request that is at a worker."""
        now = time.monotonic()
        self._passed_over = {model: at for model, at in self._passed_over.items() if now - at < _PASSED_SECS}
        models = {*running, *self._passed_over, *(model for model, queue in self._queues.items() if queue.count)}
        return {model: self._demand(model, running.get(model, ())) for model in models}

    def pass_over(self, model: str) -> None:
        """A route has sent a request elsewhere, since the model has no replica. That must start one too."""
        self._passed_over[model] = time.monotonic()

    def metrics(self) -> Iterator[Metric]:
        empty = ModelQueue()
        counts = {model: self._queues.get(model, empty).counts() for model in self._table.counted_models}
        depths: dict[tuple[str, ...], float] = {(m, name): n for m in counts for name, n in counts[m].items()}
        yield gauge("corral_queue_requests", "Requests that wait for a worker.", ("model", "priority"), depths)

    def _demand(self, model: str, running: Sequence[Caller]) -> ModelDemand:
        queue, entry, keys = self._queues.get(model) or ModelQueue(), self._table.entries.get(model), {}
        if entry and any(worker.spec.capacity for worker in entry.model.workers):
            waiting = Counter({place.caller: len(place.flow.waiting) for place in queue.newest_of_each_key()})
            keys = {c.id: KeyDemand(c.priority, c.weight, count) for c, count in (Counter(running) + waiting).items()}
        interactive, standard, batch = queue.counts().values()
        return ModelDemand(len(running), interactive, standard, batch, keys, model in self._passed_over)

    def _share_accounts(self) -> None:
        """Gives the same accounts to the models that are joined by workers that they share."""
        group_of: dict[str, set[str]] = {}
        for models in {tuple(t.worker.model_ids) for t in self._table.targets.values() if len(t.worker.models) > 1}:
            group = set(models).union(*(group_of.get(model, ()) for model in models))
            group_of |= dict.fromkeys(group, group)
        for model, group in group_of.items():
            first, own = (self._queues.setdefault(name, ModelQueue(name)) for name in (min(group), model))
            own.accounts, own.group = first.accounts, min(group)

    def _queue_of(self, route: RouteRequest) -> ModelQueue:
        model = self._table.resolve(route.model)
        return self._queues.get(model) or self._queues.setdefault(model, ModelQueue(model))

    def _has_room(self, queue: ModelQueue | None, route: RouteRequest, *, is_urgent: bool) -> bool:
        if self._table.awaits_replica(route):
            return False
        if (entry := self._table.entries.get(self._table.resolve(route.model))) is None:
            return True  # so that it is refused
        if is_urgent or not queue or not (wanted := max(queue.headroom, self.peers.headroom(queue))):
            return entry.has_room(route)
        if entry.has_room(route, wanted):
            return True
        slots = sum(target.limit for target in entry.answering)
        return entry.has_room(route, int(min(wanted, slots * _MAX_HEADROOM_SHARE)))

    def _keep_within_limits(self) -> None:
        """Refuses from the lowest class, and there from the key with most waiting, so that a flood locks nobody out."""
        while (is_many := self.waiting - bool(self._woken) > self._limits.size) or self._bytes > self._limits.max_bytes:
            newest = (one for queue in self._queues.values() for one in queue.newest_of_each_key())
            undecided = [one for one in newest if not one.item.turn.done()]
            if not undecided:
                return
            place = max(undecided, key=lambda one: (rank_of(one), _claim(one, by_count=is_many), one.arrived_at))
            place.item.queue.remove(place)
            self._forget(place)
            full = f"{self._limits.size:,} requests" if is_many else f"{self._limits.max_bytes >> 20:,} MiB"
            place.item.turn.set_exception(self._refusal(place.item.route, f"the queue is at its limit of {full}"))

    def _forget(self, place: Place) -> None:
        self.waiting, self._bytes = self.waiting - 1, self._bytes - place.item.size
        self.peers.record_change(place.item.queue)

    def _ordered_pool(self, route: RouteRequest, now: float) -> Pool | None:
        """The model's workers, if requests wait for their prompts' turn there."""
        entry = self._table.entries.get(self._table.resolve(route.model))
        return entry.only_pool if entry and entry.only_pool and prefill_order.applies(entry.only_pool, now) else None

    def _next_prefill(self, queue: ModelQueue, pool: Pool, now: float) -> Place | None:
        by_key = list(queue.in_turn(_MAX_COMPARED))
        waiting = ([Waiting(place.item.route, now - place.arrived_at) for place in places] for places in by_key)
        chosen = prefill_order.choose(pool, waiting, now)
        return next((place for places in by_key for place in places if place.item.route is chosen), None)

    def _refusal(self, route: RouteRequest, cause: str) -> Overloaded:
        model = self._table.resolve(route.model)
        if self._table.awaits_replica(route):
            return Overloaded(f"No replica of {model} has finished starting, and {cause}")
        return Overloaded(f"The workers of {model} are full, and {cause}")


async def _await_turn(waiter: Waiter, slot: Slot | None) -> None:
    if slot and not waiter.turn.done():
        slot.give_back()
    await waiter.turn
    if slot:
        await slot.take_again()


def _claim(place: Place, *, by_count: bool) -> float:
    """About how much of the queue its key takes, for its weight."""
    return len(place.flow.waiting) * (1 if by_count else place.item.size) / place.caller.weight
