"""Writing this router's hints, and applying the others' to its own table."""

import time
from array import array
from collections.abc import Iterable, Iterator
from itertools import islice

from corral.routing.hints import IndexPart, Pin, Place, Placement, PoolNews, RankState, WorkerState
from corral.routing.policies.base import Policy
from corral.routing.table import RoutingTable
from corral.routing.target import Rank, Target

_PART_SIZE = 2000
# A CRC of less could be reversed to the text itself.
_MIN_SHARED_BLOCK_TOKENS = 8


def place_of(rank: Rank) -> Place:
    return Place(rank.target.worker.id, rank.index or 0)


def describe_worker(target: Target) -> WorkerState:
    ranks = [RankState(rank.load.in_flight, rank.load.own_prefills()) for rank in target.ranks]
    return WorkerState(ranks, target.unanswered, target.requests_total, target.learned.news)


def describe_pool(policy: Policy) -> PoolNews:
    """What it has placed and pinned since the last call."""
    placed, policy.placed = policy.placed if _shares_index(policy) else [], []
    placements = [Placement(place_of(rank), array("I", keys).tobytes(), tokens) for rank, keys, tokens in placed]
    return PoolNews(placements, _pins(policy, policy.pins.take_used()))


def divide_ranks(table: RoutingTable, position: int, routers: int) -> None:
    """Deals each pool's ranks out to the routers, as all of them do. `position` is this one's, by their ids."""
    targets = sorted(table.targets.values(), key=_dealing_order)
    for number, rank in enumerate(rank for target in targets for rank in target.ranks):
        rank.is_anothers = number % routers != position


def index_parts(table: RoutingTable, to: str) -> Iterator[IndexPart]:
    """Small enough to be made and applied between requests. The first is empty, so that there is always an answer."""
    yield IndexPart(to, "", [], [], [])
    for name, policy in list(table.policies.items()):
        digests = iter(policy.pins.digests())
        while pins := list(islice(digests, _PART_SIZE)):
            yield IndexPart(to, name, [], [], _pins(policy, pins))
        held = policy.index.held() if policy.index is not None and _shares_index(policy) else iter(())
        while batch := list(islice(held, _PART_SIZE)):
            positions = {rank: position for position, rank in enumerate(dict.fromkeys(rank for _, rank, _ in batch))}
            places = [(place_of(rank), rank.cache_clock) for rank in positions]
            yield IndexPart(to, name, places, [(key, positions[rank], at) for key, rank, at in batch], [])


class PeerLoads:
    """What one other router has at each worker. A hint about a worker that this router does not know is dropped."""

    def __init__(self, table: RoutingTable, router_id: str) -> None:
        self._table, self._router_id = table, router_id
        self._states: dict[Target, WorkerState] = {}

    def take(self, states: dict[str, WorkerState], *, is_whole: bool) -> None:
        targets, now = self._table.targets, time.monotonic()
        if is_whole:
            for target in [target for target in self._states if target.worker.id not in states]:
                self._set(target, WorkerState([], 0, self._states[target].sent, None), now)
                del self._states[target]
        for worker_id, state in states.items():
            if known := targets.get(worker_id):
                self._set(known, state, now)

    def _set(self, target: Target, state: WorkerState, now: float) -> None:
        earlier = self._states.get(target) or WorkerState([], 0, state.sent, None)
        self._states[target] = state
        for position, rank in enumerate(target.ranks):
            own = state.ranks[position] if position < len(state.ranks) else RankState(0, [])
            rank.load.take_hint(self._router_id, own.in_flight, own.prefills, now)
        change = sum(rank.in_flight for rank in state.ranks) - sum(rank.in_flight for rank in earlier.ranks)
        target.others_in_flight += change
        target.others_unanswered += state.unanswered - earlier.unanswered
        target.learned.take_hint(state.learned, max(state.sent - earlier.sent - change, 0), now)
        if target is self._table.targets.get(target.worker.id):
            target.update_limit()


def apply_pool(table: RoutingTable, name: str, news: PoolNews) -> None:
    if (policy := table.policies.get(name)) is None:
        return
    for placement in news.placements:
        if policy.index is not None and (rank := _rank_at(table, placement.place)):
            policy.index.record(array("I", placement.keys).tolist(), rank, placement.new_tokens)
    _adopt_pins(table, policy, news.pins)


def apply_index_part(table: RoutingTable, part: IndexPart) -> None:
    if (policy := table.policies.get(part.pool)) is None:
        return
    _adopt_pins(table, policy, part.pins)
    ranks = [_rank_at(table, place) for place, _ in part.places]
    for rank, (_, clock) in zip(ranks, part.places, strict=True):
        if rank:
            rank.cache_clock = max(rank.cache_clock, clock)
    for key, position, used_at in part.prefixes:
        if policy.index is not None and (rank := ranks[position]):
            policy.index.restore(key, rank, used_at + rank.cache_clock - part.places[position][1])


def _dealing_order(target: Target) -> tuple[object, ...]:
    worker = target.worker
    return worker.status, list(worker.model_ids), worker.spec.worker_type, worker.id


def _shares_index(policy: Policy) -> bool:
    return policy.parameters.block_size >= _MIN_SHARED_BLOCK_TOKENS


def _pins(policy: Policy, digests: Iterable[int]) -> list[Pin]:
    found = ((digest, policy.pins.get(digest)) for digest in digests)
    return [Pin(digest, list(map(place_of, pin.ranks)), pin.moves, pin.made_at) for digest, pin in found if pin]


def _adopt_pins(table: RoutingTable, policy: Policy, pins: list[Pin]) -> None:
    for pin in pins:
        if ranks := tuple(filter(None, (_rank_at(table, place) for place in pin.places))):
            policy.pins.adopt(pin.digest, ranks, pin.moves, pin.made_at)


def _rank_at(table: RoutingTable, place: Place) -> Rank | None:
    target = table.targets.get(place.worker_id)
    return target.ranks[place.rank] if target and 0 <= place.rank < len(target.ranks) else None
