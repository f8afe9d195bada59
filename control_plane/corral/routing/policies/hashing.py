"""Policies under which one key goes to one worker, on every router."""

from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from hashlib import shake_128

from corral.domain.errors import InvalidRequest, Unavailable
from corral.routing.candidates import Candidates
from corral.routing.policies.base import Policy
from corral.routing.prefixes import TOKEN_BYTES
from corral.routing.request import RouteRequest
from corral.routing.target import Rank

_KEY_HEADERS = ("x-smg-routing-key", "authorization", "x-forwarded-for", "cookie")
_TARGET_HEADER = "x-smg-target-worker"
_POINTS = 150
# How far along the ring a busy prefix may spread.
_MAX_STEPS = 8


class Ring:
    """When a worker joins or leaves, only its own keys move."""

    def __init__(self) -> None:
        self._everyone: Sequence[Rank] = ()
        self._ranks: dict[str, Rank] = {}
        self._owners: dict[int, str] = {}
        self._points: list[int] = []

    def walk(self, key: bytes | memoryview, candidates: Candidates) -> Iterator[Rank]:
        """The candidates' points, from the key's place on. A dear worker's points each take only some of the keys."""
        if candidates.everyone is not self._everyone:
            self._update(candidates.everyone)
        place, dice = _points(key, 2)
        start = bisect_left(self._points, place)
        for at in range(start - len(self._points), start):
            point = self._points[at]
            rank = self._ranks[self._owners[point]]
            if rank in candidates and (dice * point >> 32) % 2**32 / 2**32 < candidates.least_cost / rank.cost:
                yield rank

    def _update(self, everyone: Sequence[Rank]) -> None:
        before, self._everyone = self._ranks, everyone
        self._ranks = {rank.name: rank for rank in everyone}
        if before.keys() - self._ranks.keys():
            self._owners = {point: owner for point, owner in self._owners.items() if owner in self._ranks}
            self._points = [point for point in self._points if point in self._owners]
        if joined := self._ranks.keys() - before.keys():
            for name in joined:
                points = _points(name.encode(), _POINTS)
                self._owners |= dict.fromkeys(points, name)
                self._points += points
            self._points.sort()


class _OnRing(Policy):
    def __init__(self, *, computes_prompts: bool) -> None:
        super().__init__(computes_prompts=computes_prompts)
        self._ring = Ring()


class ConsistentHashing(_OnRing):
    name = "consistent_hashing"

    def is_pinned(self, request: RouteRequest) -> bool:
        return _TARGET_HEADER in request.headers or any(map(request.headers.get, _KEY_HEADERS))

    def choose(self, candidates: Candidates, request: RouteRequest) -> Rank:
        key = request.content_hash
        if key is None and _TARGET_HEADER in request.headers:
            return _targeted(candidates, request)
        key = key or next(filter(None, map(request.headers.get, _KEY_HEADERS)), "").encode()
        return next(self._ring.walk(key, candidates)) if key else candidates.draw()


class PrefixHash(_OnRing):
    name = "prefix_hash"

    def choose(self, candidates: Candidates, request: RouteRequest) -> Rank:
        parameters, mean = self.parameters, candidates.mean_requests()
        key = request.content_hash or request.prompt.data[: parameters.prefix_token_count * TOKEN_BYTES]
        most = max(mean * parameters.prefix_hash_load_factor, mean + parameters.prefix_hash_balance_abs_threshold)
        nearest = zip(range(_MAX_STEPS if key else 0), self._ring.walk(key, candidates), strict=False)
        return next((rank for _, rank in nearest if rank.weighted_requests <= most), None) or candidates.lightest()


def _points(key: bytes | memoryview, count: int) -> Sequence[int]:
    return array("Q", shake_128(key).digest(8 * count))


def _targeted(candidates: Candidates, request: RouteRequest) -> Rank:
    given = request.headers[_TARGET_HEADER].strip()
    if not (given.isascii() and given.isdecimal() and len(given) < 10):
        raise InvalidRequest("X-SMG-Target-Worker must be a worker's index, from 0", param="X-SMG-Target-Worker")
    index, everyone = int(given), candidates.everyone
    if index < len(everyone) and everyone[index] in candidates:
        return everyone[index]
    cause = "that worker cannot take requests now" if index < len(everyone) else f"there are {len(everyone)} workers"
    raise Unavailable(f"X-SMG-Target-Worker is {index}, and {cause}", code="no_available_workers")
