"""A routing key stays on its worker for as long as that worker can take it."""

import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from hashlib import blake2b
from typing import NamedTuple

from corral.domain.policies import Parameters
from corral.routing.candidates import Candidates
from corral.routing.target import Rank

_MAX_KEYS = 100_000
_DIGEST_BYTES = 7


class _Pin(NamedTuple):
    #: Its worker, and the one that stands in for it.
    ranks: tuple[Rank, ...]
    used_at: float
    #: Where routers disagree, the pin that has moved more often wins, and then the older.
    moves: int
    made_at: float


class Pins:
    def __init__(self) -> None:
        self._pins: OrderedDict[int, _Pin] = OrderedDict()
        self._counts: Counter[Rank] = Counter()
        self._swept_at = 0.0
        #: Those that the other routers have yet to hear of.
        self._used: set[int] = set()

    def choose(self, key: str, candidates: Candidates, parameters: Parameters, delegate: Callable[[], Rank]) -> Rank:
        now = time.monotonic()
        if now - self._swept_at >= parameters.eviction_interval_secs:
            self._swept_at = now
            while self._pins and now - next(iter(self._pins.values())).used_at > parameters.max_idle_secs:
                self._drop(next(iter(self._pins)))
        # A header can be long, and two keys that share a hash only share a worker.
        digest = int.from_bytes(blake2b(key.encode(errors="replace"), digest_size=_DIGEST_BYTES).digest())
        ranks, _, moves, made_at = self._drop(digest) or _Pin((), now, -1, 0)
        chosen = next((rank for rank in ranks if rank in candidates), None)
        if is_new := chosen is None:
            chosen = self._assign(digest, candidates, parameters, delegate)
            ranks, moves, made_at = (*ranks[-1:], chosen), moves + 1, time.time()
        assert chosen
        self._keep(digest, _Pin(ranks, now, moves, made_at))
        if (shared := chosen.target.shared).peers:
            self._used.add(digest)
            shared.is_urgent |= is_new
        return chosen

    def get(self, digest: int) -> _Pin | None:
        return self._pins.get(digest)

    def digests(self) -> list[int]:
        return list(self._pins)

    def take_used(self) -> set[int]:
        used, self._used = self._used, set()
        return used

    def adopt(self, digest: int, ranks: tuple[Rank, ...], moves: int, made_at: float) -> None:
        """Another router has used it."""
        own, theirs = self._drop(digest), _Pin(ranks, 0, moves, made_at)
        winner = own if own and (own.moves, -own.made_at) >= (moves, -made_at) else theirs
        self._keep(digest, winner._replace(used_at=time.monotonic()))

    def _assign(
        self, digest: int, candidates: Candidates, parameters: Parameters, delegate: Callable[[], Rank]
    ) -> Rank:
        match parameters.assignment_mode:
            case "random":  # by the key, so that routers which get its first requests at once agree
                return candidates.at_share(digest / 256**_DIGEST_BYTES)
            case "min_load":
                return candidates.lightest()
            case "min_group":
                return min(candidates.sample(), key=lambda rank: (self._counts[rank] + 1) * rank.cost)
        return delegate()

    def _keep(self, digest: int, pin: _Pin) -> None:
        self._pins[digest] = pin
        self._counts.update(pin.ranks)
        if len(self._pins) > _MAX_KEYS:
            self._drop(next(iter(self._pins)))

    def _drop(self, digest: int) -> _Pin | None:
        pin = self._pins.pop(digest, None)
        for rank in pin.ranks if pin else ():
            self._counts[rank] -= 1
            if not self._counts[rank]:
                del self._counts[rank]
        return pin
