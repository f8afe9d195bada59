"""Taking turns with the other routers' queues, so that a model's last slots go to the request whose turn it is."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from corral.dispatch.model_queue import ModelQueue, Place, rank_of
from corral.domain.keys import PriorityClass
from corral.routing.hints import QueueState, Turn
from corral.routing.request import RouteRequest
from corral.routing.table import RoutingTable

#: About the time that a hint takes there and back. A request that is alone waits this long for a model's last slots.
CLAIM_SECS = 0.004
# Another router's request may be unable to use a slot, or its hint be lost, and then the slot must not stay empty.
_PATIENCE_SECS = 0.25
# Free slots for each router.
_PLENTY = 2


@dataclass
class _Group:
    """A model, or the models that share workers."""

    #: By router id.
    heads: dict[str, Turn] = field(default_factory=dict)
    headrooms: dict[str, int] = field(default_factory=dict)
    #: The classes of the requests that have started here, and that the others have yet to hear of.
    started: list[PriorityClass] = field(default_factory=list)
    claimed_at: float = 0.0
    deferring_since: float = math.inf


class PeerQueues:
    def __init__(self, table: RoutingTable, queues: dict[str, ModelQueue]) -> None:
        self.router_id = ""
        self._table, self._shared, self._queues = table, table.shared, queues
        self._groups: dict[str, _Group] = defaultdict(_Group)
        self._changed: set[str] = set()
        #: This router's starts that the others may not have heard of yet, and the time of the first.
        self._unheard, self._unheard_since = 0, 0.0
        self._epoch = time.time() - time.monotonic()

    @property
    def count(self) -> int:
        return self._shared.peers

    def can_start(self, route: RouteRequest, queue: ModelQueue | None) -> bool:
        """Without asking: only if there would be room even if every router did the same at this moment."""
        model = self._table.resolve(route.model)
        if (group := self._groups.get(queue.group if queue else model)) and group.heads:
            return False
        if (now := time.monotonic()) - self._unheard_since > CLAIM_SECS:
            self._unheard, self._unheard_since = 0, now
        self._unheard += 1
        entry = self._table.entries.get(model)
        return entry is None or entry.has_free_slots(route, self._unheard * (self.count + 1))

    def secs_to_defer(self, head: Place, is_starving: bool, now: float) -> float:
        """For a request that has room, and whose turn it is here. 0 if it is its turn among all the routers."""
        group = self._groups[head.item.queue.group]
        if (claiming := group.claimed_at + CLAIM_SECS - now) > 0:
            return claiming
        if not group.heads or self._turn(head, is_starving) < min(group.heads.values()):
            return 0
        entry, route = self._table.entries.get(self._table.resolve(head.item.route.model)), head.item.route
        # They are waiting for something else than slots, such as their prompts' turn.
        if entry is None or entry.has_free_slots(route, _PLENTY * (self.count + 1)):
            return 0
        group.deferring_since = min(group.deferring_since, now)
        return max(group.deferring_since + _PATIENCE_SECS - now, 0)

    def headroom(self, queue: ModelQueue) -> int:
        group = self._groups.get(queue.group)
        return max(group.headrooms.values(), default=0) if group else 0

    def record_arrival(self, queue: ModelQueue, now: float) -> None:
        if self.count and queue.count == 1:
            self._groups[queue.group].claimed_at = now
        self.record_change(queue)

    def record_start(self, queue: ModelQueue, priority: PriorityClass) -> None:
        if self.count:
            self._groups[queue.group].started.append(priority)

    def record_full(self, queue: ModelQueue) -> None:
        if group := self._groups.get(queue.group):
            group.deferring_since = math.inf

    def record_change(self, queue: ModelQueue) -> None:
        if self.count:
            self._changed.add(queue.group)
            self._shared.is_urgent = True
            self._shared.on_change()

    def describe(self, *, is_whole: bool) -> dict[str, QueueState]:
        names, self._changed = self._changed, set()
        names |= {
            one.group for one in self._queues.values() if is_whole or any(a.changed for a in one.accounts.values())
        }
        return {name: self._describe(name) for name in names if name in self._queues}

    def take(self, router_id: str, states: Mapping[str, QueueState], *, is_whole: bool) -> None:
        if is_whole:
            for name in self._groups.keys() - states.keys():
                self._groups[name].heads.pop(router_id, None)
                self._groups[name].headrooms.pop(router_id, None)
            for name in self._groups.keys() - self._queues.keys():
                del self._groups[name]
        for name, state in states.items():
            if name in self._queues or name in self._table.snapshot.models:
                self._take(router_id, self._queues.get(name) or self._queues.setdefault(name, ModelQueue(name)), state)

    def _take(self, router_id: str, first: ModelQueue, state: QueueState) -> None:
        group = self._groups[first.group]
        group.headrooms[router_id] = state.headroom
        group.heads.pop(router_id, None)
        if state.head:
            group.heads[router_id] = state.head
        for priority, clock in state.clocks.items():
            first.accounts[priority].clock = max(first.accounts[priority].clock, clock)
        for priority, key, served in state.served:
            first.accounts[priority].served[key] = served
        for priority in state.started:
            group.deferring_since = math.inf
            for queue in self._members(first.group):
                queue.pass_over(priority)
        # The order of this router's requests may have changed with the keys' service.
        if (state.served or state.started) and any(queue.count for queue in self._members(first.group)):
            self.record_change(first)

    def _describe(self, name: str) -> QueueState:
        members, group, accounts, now = (
            list(self._members(name)),
            self._groups[name],
            self._queues[name].accounts,
            time.monotonic(),
        )
        head = min((self._turn(*queue.next(now)) for queue in members if queue.count), default=None)
        served = [(priority, key, one.served[key]) for priority, one in accounts.items() for key in one.changed]
        for account in accounts.values():
            account.changed.clear()
        started, group.started = group.started, []
        clocks = {priority: one.clock for priority, one in accounts.items() if one.clock}
        return QueueState(head, max((queue.headroom for queue in members), default=0), clocks, served, started)

    def _members(self, name: str) -> Iterator[ModelQueue]:
        return (queue for queue in self._queues.values() if queue.group == name)

    def _turn(self, place: Place, is_starving: bool) -> Turn:
        served = place.item.queue.served(place)
        return Turn(-1 if is_starving else rank_of(place), served, self._epoch + place.arrived_at, self.router_id)
