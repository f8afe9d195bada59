"""A policy and its ranks, without a router around them."""

import time
from types import SimpleNamespace

from corral.domain.engine_reports import RankLoad
from corral.domain.policies import Parameters
from corral.routing.candidates import Candidates
from corral.routing.policies import POLICIES
from corral.routing.prefixes import PromptBytes
from corral.routing.request import RouteRequest
from corral.routing.target import Rank


def make_rank(name, cost=1.0):
    worker = SimpleNamespace(spec=SimpleNamespace(url=f"http://w{name}"))
    return Rank(SimpleNamespace(worker=worker, shared=SimpleNamespace(peers=0, crossed_share=0.0)), None, cost)


def words(word, tokens):
    return (word.encode() * tokens * 4)[: tokens * 4]


class Placer:
    """Ranks are named by their numbers."""

    def __init__(self, policy, costs=(1, 1, 1), **parameters):
        self.ranks = [make_rank(number, cost) for number, cost in enumerate(costs)]
        self.policy = POLICIES[policy](computes_prompts=True)
        self.policy.configure(Parameters(**parameters))
        self._turn = 0
        self.leave_out()

    def leave_out(self, *numbers):
        self.candidates = Candidates([rank for n, rank in enumerate(self.ranks) if n not in numbers], self.ranks)

    def choose(self, prompt=b"", headers=None):
        request = RouteRequest("m", headers or {}, prompt=PromptBytes(prompt))
        rank = self.policy.place(self.candidates, request)
        self.policy.commit(rank, request)
        rank.turn = self._turn = self._turn + 1
        return rank

    def place(self, prompt=b"", key=None, **headers):
        return self.ranks.index(self.choose(prompt, headers | ({"x-smg-routing-key": key} if key else {})))

    def queue(self, number, tokens):
        """Behind one that is under way, so that none of it is done however slowly the test runs."""
        for size in (1, tokens):
            self.ranks[number].load.begin_prefill(size, is_visible=True, now=time.monotonic())

    def report(self, number, **fields):
        self.ranks[number].load.take_report(RankLoad(**fields), 0, time.monotonic())
