"""Policies that look at neither the request nor the load."""

from corral.routing.candidates import Candidates
from corral.routing.policies.base import Policy
from corral.routing.request import RouteRequest
from corral.routing.target import Rank

# Its multiples spread evenly over 0 to 1, however few are taken.
_GOLDEN_RATIO = 0.6180339887498949


class RoundRobin(Policy):
    name = "round_robin"
    _turn = -1

    def choose(self, candidates: Candidates, request: RouteRequest) -> Rank:
        self._turn += 1
        if candidates.is_uniform:
            return candidates.ranks[self._turn % len(candidates)]
        return candidates.at_share(self._turn * _GOLDEN_RATIO % 1)


class Random(Policy):
    name = "random"

    def choose(self, candidates: Candidates, request: RouteRequest) -> Rank:
        return candidates.draw()


class Passthrough(Policy):
    name = "passthrough"

    def choose(self, candidates: Candidates, request: RouteRequest) -> Rank:
        return candidates.ranks[0]
