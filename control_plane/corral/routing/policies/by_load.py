"""Policies that look at load alone."""

import random
from collections.abc import Sequence

from corral.domain.policies import Parameters
from corral.routing.candidates import Candidates
from corral.routing.policies.base import Policy
from corral.routing.request import RouteRequest
from corral.routing.target import Rank

_FULLEST_CACHE = 0.999


class LeastLoad(Policy):
    name = "least_load"
    reads_loads = True

    def choose(self, candidates: Candidates, request: RouteRequest) -> Rank:
        return _shortest_wait(candidates.sample(), self.parameters)


class PowerOfTwo(Policy):
    name = "power_of_two"
    reads_loads = True

    def choose(self, candidates: Candidates, request: RouteRequest) -> Rank:
        metric = self.parameters.power_of_two_load_metric
        if metric == "least_requests":
            return candidates.lightest()
        pair = random.sample(candidates.ranks, min(len(candidates), 2))
        return _fewest_requests(pair) if metric == "requests" else _shortest_wait(pair, self.parameters)


def _shortest_wait(ranks: Sequence[Rank], parameters: Parameters) -> Rank:
    def wait(rank: Rank) -> tuple[float, float]:
        load, report, mean = rank.load, rank.load.report, parameters.least_load_mean_prefill_tokens
        assert report
        queued = report.num_waiting_uncached_tokens or report.num_waiting_reqs * mean
        tokens = queued + (min(load.sent_since, load.in_flight) + 1) * mean
        usage = min(report.token_usage, _FULLEST_CACHE)
        pressure = parameters.least_load_kv_pressure_weight * usage / (1 - usage)
        secs = tokens / (report.gen_throughput or parameters.least_load_default_throughput) + pressure
        return secs * rank.cost, rank.weighted_requests_with_one_more()

    # Seconds cannot be compared with a count.
    return min(ranks, key=wait) if all(rank.load.report for rank in ranks) else _fewest_requests(ranks)


def _fewest_requests(ranks: Sequence[Rank]) -> Rank:
    return min(ranks, key=Rank.weighted_requests_with_one_more)
