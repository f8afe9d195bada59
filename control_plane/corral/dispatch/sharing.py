"""Exchanging hints with the other routers: when to send a batch, and what to do with one that comes."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import count

import msgspec

from corral.dispatch.router import Router
from corral.routing import peers
from corral.routing.hints import Hints, IndexPart, IndexWanted, Message
from corral.routing.peers import PeerLoads
from corral.telemetry.metrics import Metric, counter, single

log = logging.getLogger(__name__)

#: A router says all that it has this often, and one that has been silent for the second time is no longer counted.
HEARTBEAT_SECS, _SILENT_SECS = 1.0, 3.0
# A quiet router tells each change at once. A busy one sends a batch this often, unless a change is urgent.
_BATCH_SECS, _BURST = 0.05, 20
# A change of this many prompt tokens moves the others' next choice.
_URGENT_TOKENS = 2048
_INDEX_PAUSE_SECS = 0.002
_KEPT_WEIGHT = 0.95
_DECODER = msgspec.msgpack.Decoder(Message)

#: Sends to all routers, or to the one that is named. It must not wait.
Send = Callable[[bytes, str | None], None]


@dataclass
class _Peer:
    loads: PeerLoads
    started_at: float
    number: int = 0
    heard_at: float = 0.0


class Sharing:
    def __init__(self, router: Router, router_id: str, send: Send) -> None:
        self._router, self._id, self._send = router, router_id, send
        self._table, self._shared, self._queues = router.table, router.shared, router.queues.peers
        self._queues.router_id, self._shared.on_change = router_id, self._on_change
        self._peers: dict[str, _Peer] = {}
        self._numbers, self._started_at = count(1), time.time()
        self._loop = asyncio.get_running_loop()
        self._is_due = False
        self._timer: asyncio.TimerHandle | None = None
        #: A token bucket: when it was last empty.
        self._emptied_at = -math.inf
        self._has_index = False
        #: A Lamport clock of placements, and its value at this router's last one, until another's has crossed that.
        self._clock = self._placed_at = 0
        #: The routers and the snapshot that the ranks were last divided for.
        self._divided_for: object = None
        self._index_senders: dict[str, asyncio.Task[None]] = {}
        self._sent_bytes = self._sent_batches = 0

    @property
    def heard(self) -> Collection[str]:
        return self._peers.keys()

    async def heartbeat(self) -> None:
        now = time.monotonic()
        for router_id in [router_id for router_id, peer in self._peers.items() if now - peer.heard_at > _SILENT_SECS]:
            self.forget(router_id)
        self.send_whole()
        if self._peers and not self._has_index:
            self._ask_for_index()
        ids = sorted([self._id, *self._peers])
        if self._divided_for != (state := (ids, self._table.snapshot.revision)) and (self._peers or self._divided_for):
            self._divided_for = state
            peers.divide_ranks(self._table, ids.index(self._id), len(ids))

    def send_whole(self) -> None:
        self._flush(is_whole=True)

    def forget(self, router_id: str) -> None:
        """Its requests are then known only from the engines' reports, if it still has any."""
        if peer := self._peers.pop(router_id, None):
            self._shared.peers = len(self._peers)
            peer.loads.take({}, is_whole=True)
            self._queues.take(router_id, {}, is_whole=True)
            self._router.queues.on_room()

    def receive(self, data: bytes) -> None:
        try:
            match message := _DECODER.decode(data):
                case Hints() if message.router_id != self._id:
                    self._take(message)
                case IndexWanted(router_id, self._id) if router_id not in self._index_senders:
                    self._index_senders[router_id] = asyncio.create_task(self._send_index(router_id))
                case IndexPart(self._id):
                    self._has_index = True
                    peers.apply_index_part(self._table, message)
        except (msgspec.DecodeError, ValueError, IndexError) as error:  # as from another version of Corral
            log.debug("A message from another router was dropped: %s", error)

    def metrics(self) -> Iterator[Metric]:
        yield single("corral_router_peers", "The other routers that this one hears.", len(self._peers))
        entries = sum(len(one.index) for one in self._table.policies.values() if one.index is not None)
        yield single("corral_prefix_index_entries", "The prefixes that it knows of, from all routers.", entries)
        yield counter("corral_hints_sent_total", "Batches sent to the other routers.", (), {(): self._sent_batches})
        yield counter("corral_hint_bytes_sent_total", "Their size.", (), {(): self._sent_bytes})

    async def close(self) -> None:
        self._shared.peers = 0
        senders = list(self._index_senders.values())
        for task in senders:
            task.cancel()
        await asyncio.gather(*senders, return_exceptions=True)

    def _take(self, hints: Hints) -> None:
        if (peer := self._peers.get(hints.router_id)) is None:
            peer = self._peers[hints.router_id] = _Peer(PeerLoads(self._table, hints.router_id), hints.started_at)
            self._shared.peers = len(self._peers)
            self._loop.call_soon(self.send_whole)
        # On one machine, each also comes by Redis.
        if hints.number <= peer.number:
            return
        peer.number, peer.heard_at = hints.number, time.monotonic()
        if hints.pools and hints.clock <= self._placed_at:  # it had not heard of that one
            self._placed_at = 0
            self._shared.crossed_share += 1 - _KEPT_WEIGHT
        self._clock = max(self._clock, hints.clock)
        for name, news in hints.pools.items():
            peers.apply_pool(self._table, name, news)
        peer.loads.take(hints.workers, is_whole=hints.is_whole)
        if hints.queues or hints.is_whole:
            self._queues.take(hints.router_id, hints.queues, is_whole=hints.is_whole)
        self._router.queues.on_room()

    def _ask_for_index(self) -> None:
        """The router that has run for longest knows most."""
        oldest = min(self._peers, key=lambda router_id: self._peers[router_id].started_at)
        if self._peers[oldest].started_at < self._started_at:
            self._send(msgspec.msgpack.encode(IndexWanted(self._id, oldest)), oldest)

    async def _send_index(self, to: str) -> None:
        try:
            for part in peers.index_parts(self._table, to):
                self._send(msgspec.msgpack.encode(part), to)
                await asyncio.sleep(_INDEX_PAUSE_SECS)
        finally:
            del self._index_senders[to]

    def _on_change(self) -> None:
        """Called within a request, which must have been sent on before any of this is done."""
        if not self._is_due and (self._timer is None or self._is_urgent):
            self._is_due = True
            self._loop.call_soon(self._flush_if_due)

    @property
    def _is_urgent(self) -> bool:
        return self._shared.is_urgent or abs(self._shared.changed_tokens) >= _URGENT_TOKENS

    def _flush_if_due(self) -> None:
        self._is_due, now = False, time.monotonic()
        self._emptied_at = max(self._emptied_at, now - _BURST * _BATCH_SECS)
        if self._is_urgent:
            self._flush()
        elif self._timer is None:
            self._emptied_at += _BATCH_SECS
            if self._emptied_at <= now:
                self._flush()
            else:
                self._timer = self._loop.call_later(self._emptied_at - now, self._flush_on_time)

    def _flush_on_time(self) -> None:
        self._timer = None
        self._flush()

    def _flush(self, *, is_whole: bool = False) -> None:
        shared, policies = self._shared, self._table.policies
        targets = shared.changed | shared.busy if is_whole else shared.changed
        workers = {target.worker.id: peers.describe_worker(target) for target in targets}
        pools = {name: peers.describe_pool(policies[name]) for name in shared.changed_pools if name in policies}
        queues = self._queues.describe(is_whole=is_whole)
        shared.changed, shared.changed_pools, shared.changed_tokens, shared.is_urgent = set(), set(), 0, False
        if pools:
            self._clock = self._placed_at = self._clock + 1
            shared.crossed_share *= _KEPT_WEIGHT
        if is_whole or workers or pools or queues:
            data = msgspec.msgpack.encode(
                Hints(self._id, next(self._numbers), self._started_at, is_whole, workers, pools, queues, self._clock)
            )
            self._sent_batches, self._sent_bytes = self._sent_batches + 1, self._sent_bytes + len(data)
            self._send(data, None)
