"""Where the request will start soonest, with the work that it would waste there weighed in."""

import time
from collections.abc import Mapping

from corral.routing.candidates import Candidates
from corral.routing.policies.base import IndexingPolicy
from corral.routing.prefixes import Match
from corral.routing.request import RouteRequest
from corral.routing.target import Rank

# Less, such as a template's opening, is no reason to leave other workers idle.
_MIN_WORTH_TOKENS = 64
# What another router has likely just sent to a rank that it prefers. In a burst, all would otherwise pick the idlest.
_UNHEARD_PROMPTS = 1.25


class CacheAndLoad(IndexingPolicy):
    name = "cache_and_load"
    _usual_tokens = 0.0

    def choose(self, candidates: Candidates, request: RouteRequest) -> Rank:
        if self.index is None:
            return candidates.lightest()
        return self.best(candidates, request, time.monotonic(), {})[0]

    def commit(self, rank: Rank, request: RouteRequest) -> Match:
        self._usual_tokens = 0.98 * (self._usual_tokens or request.prompt.tokens) + 0.02 * request.prompt.tokens
        return super().commit(rank, request)

    def best(
        self, candidates: Candidates, request: RouteRequest, now: float, ahead: Mapping[Rank, float]
    ) -> tuple[Rank, int]:
        """With the tokens that it has not cached. `ahead` has the tokens that wait in the router for each rank."""
        assert self.index is not None
        tokens, usual = request.prompt.tokens, self._usual_tokens or request.prompt.tokens
        per_uncached, per_request = self.parameters.uncached_weight, self.parameters.decode_weight

        def score(contender: tuple[Rank, int]) -> float:
            rank, cached = contender
            cached = cached if cached >= _MIN_WORTH_TOKENS else 0
            # An uncached token delays this request, all that queue behind it, and those whose prefix it evicts.
            work = rank.load.queued_tokens(now, usual) + per_uncached * (tokens - cached)
            if rank.is_anothers:
                work += rank.target.shared.crossed_share * _UNHEARD_PROMPTS * usual
            return (work + (ahead.get(rank, 0) if ahead else 0) + per_request * (rank.load.requests + 1)) * rank.cost

        rank, cached = min(self.contenders(self.index, candidates, request), key=score)
        return rank, tokens - cached


class Manual(CacheAndLoad):
    """Routing keys are pinned. Requests without one, and new keys under `delegate`, are placed as by its parent."""

    name = "manual"
    pins_keys = True
