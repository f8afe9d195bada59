"""The worker with the fewest requests in flight from this router, weighted by its cost."""

from collections.abc import Sequence

from corral.routing.policies.base import RouteRequest
from corral.routing.policies.round_robin import RoundRobin
from corral.routing.target import Target


class LeastLoad:
    def __init__(self) -> None:
        self._tie_breaker = RoundRobin()

    def choose(self, candidates: Sequence[Target], request: RouteRequest) -> Target:
        loads = [(target.in_flight + 1) * target.worker.spec.cost for target in candidates]
        least = min(loads)
        lightest = [target for target, load in zip(candidates, loads, strict=True) if load == least]
        return self._tie_breaker.choose(lightest, request)
