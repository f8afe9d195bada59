"""The worker with the fewest requests in flight from this router, weighted by its cost."""

from collections.abc import Sequence

from corral.routing.policies.round_robin import RoundRobin
from corral.routing.request import RouteRequest
from corral.routing.target import Rank


class LeastLoad:
    def __init__(self) -> None:
        self._tie_breaker = RoundRobin()

    def choose(self, candidates: Sequence[Rank], request: RouteRequest) -> Rank:
        loads = [(rank.in_flight + 1) * rank.target.worker.spec.cost for rank in candidates]
        least = min(loads)
        lightest = [rank for rank, load in zip(candidates, loads, strict=True) if load == least]
        return self._tie_breaker.choose(lightest, request)
