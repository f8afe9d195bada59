"""The worker with the longest cached prefix, unless that is short or the worker is far busier than the rest."""

from corral.routing.candidates import Candidates
from corral.routing.policies.base import IndexingPolicy
from corral.routing.request import RouteRequest
from corral.routing.target import Rank


class CacheAware(IndexingPolicy):
    name = "cache_aware"

    def choose(self, candidates: Candidates, request: RouteRequest) -> Rank:
        if self.index is not None:
            parameters, mean = self.parameters, candidates.mean_requests()
            most = max(mean + parameters.balance_abs_threshold, mean * parameters.balance_rel_threshold)
            holders = [
                (rank, cached)
                for rank, cached in self.contenders(self.index, candidates, request)
                if cached > parameters.cache_threshold * request.prompt.tokens and rank.weighted_requests <= most
            ]
            if holders:
                return max(holders, key=lambda holder: (holder[1], -holder[0].weighted_requests))[0]
        return candidates.lightest()
