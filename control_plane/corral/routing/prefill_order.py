"""Choosing which waiting prompt is computed next, and where, among workers that compute prompts one after another.

Such a worker gets its next prompt only when it has nearly finished those that it has. Until then a shorter prompt can
still go first, and another worker can still take it.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from corral.routing.policies.cache_and_load import CacheAndLoad
from corral.routing.pool import Pool
from corral.routing.request import RouteRequest
from corral.routing.target import Rank

#: A worker with fewer prompt tokens left than this gets more. It is about one step's worth, so the engine stays busy.
_LOW_WATER_TOKENS = 2048
#: Each second of waiting counts as this many seconds less of prefill, so that long prompts get their turn.
_AGEING = 0.1


class Waiting(NamedTuple):
    request: RouteRequest
    secs: float


def applies(pool: Pool, now: float) -> bool:
    """Only the default policy can weigh waiting for a cached prefix against starting elsewhere."""
    return isinstance(pool.policy, CacheAndLoad) and pool.shared.prefills_in_turn_until > now


def secs_until_room(pool: Pool, now: float) -> list[float]:
    return [_secs_until_room(rank, now) for target in pool.ready for rank in target.ranks]


def choose(pool: Pool, queues: Iterable[Sequence[Waiting]], now: float) -> RouteRequest | None:
    """The first that can start, with its `rank` set. `queues` has each key's requests, in the keys' order."""
    policy = pool.policy
    assert isinstance(policy, CacheAndLoad)
    #: The tokens of the requests that go first, and that wait for the rank.
    ahead: dict[Rank, float] = {}
    for queue in queues:
        for request, _ in sorted(queue, key=lambda one: _cost(pool, policy, one, now)):
            if not (candidates := pool.candidates(request)) or pool.policy.is_pinned(request):
                return request
            rank, uncached = policy.best(candidates, request, now, ahead)
            # The end of a prompt that is not streamed cannot be seen, so its worker's backlog is only a guess.
            if not (request.streams or rank.target.is_grpc) or _secs_until_room(rank, now) <= 0:
                request.rank = rank
                return request
            ahead[rank] = ahead.get(rank, 0) + uncached
    return None


def _cost(pool: Pool, policy: CacheAndLoad, waiting: Waiting, now: float) -> float:
    if not (candidates := pool.candidates(waiting.request)):
        return 0
    rank, uncached = policy.best(candidates, waiting.request, now, {})
    return uncached / rank.load.timed_rate - _AGEING * waiting.secs if rank.load.timed_rate else -waiting.secs


def _secs_until_room(rank: Rank, now: float) -> float:
    if rank.target.learned.prefills_in_turn_until < now or not (rate := rank.load.timed_rate):
        return 0
    return (rank.load.tokens_left(now) - _LOW_WATER_TOKENS) / rate
