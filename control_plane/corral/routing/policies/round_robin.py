"""Each worker in turn."""

from collections.abc import Sequence
from itertools import count

from corral.routing.request import RouteRequest
from corral.routing.target import Rank


class RoundRobin:
    def __init__(self) -> None:
        self._turns = count()

    def choose(self, candidates: Sequence[Rank], request: RouteRequest) -> Rank:
        return candidates[next(self._turns) % len(candidates)]
