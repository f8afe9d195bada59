"""A routing key stays on its worker for as long as that worker can take it."""

import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from corral.domain.policies import Parameters
from corral.routing.candidates import Candidates
from corral.routing.target import Rank

_MAX_KEYS = 100_000


class _Pin(NamedTuple):
    #: Its worker, and the one that stands in for it.
    ranks: tuple[Rank, ...]
    used_at: float


class Pins:
    def __init__(self) -> None:
        self._pins: OrderedDict[int, _Pin] = OrderedDict()
        self._counts: Counter[Rank] = Counter()
        self._swept_at = 0.0

    def choose(self, key: str, candidates: Candidates, parameters: Parameters, delegate: Callable[[], Rank]) -> Rank:
        now = time.monotonic()
        if now - self._swept_at >= parameters.eviction_interval_secs:
            self._swept_at = now
            while self._pins and now - next(iter(self._pins.values())).used_at > parameters.max_idle_secs:
                self._drop(next(iter(self._pins)))
        # A header can be long, and two keys that share a hash only share a worker.
        digest = hash(key)
        ranks = self._drop(digest)
        chosen = next((rank for rank in ranks if rank in candidates), None)
        if chosen is None:
            chosen = self._assign(candidates, parameters, delegate)
            ranks = (*ranks[-1:], chosen)
        self._pins[digest] = _Pin(ranks, now)
        self._counts.update(ranks)
        if len(self._pins) > _MAX_KEYS:
            self._drop(next(iter(self._pins)))
        return chosen

    def _assign(self, candidates: Candidates, parameters: Parameters, delegate: Callable[[], Rank]) -> Rank:
        match parameters.assignment_mode:
            case "random":
                return candidates.draw()
            case "min_load":
                return candidates.lightest()
            case "min_group":
                return min(candidates.sample(), key=lambda rank: (self._counts[rank] + 1) * rank.cost)
        return delegate()

    def _drop(self, digest: int) -> tuple[Rank, ...]:
        ranks = self._pins.pop(digest).ranks if digest in self._pins else ()
        for rank in ranks:
            self._counts[rank] -= 1
            if not self._counts[rank]:
                del self._counts[rank]
        return ranks
