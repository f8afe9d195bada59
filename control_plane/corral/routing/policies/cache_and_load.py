"""Where the request will start soonest, with the work that it would waste there weighed in."""

import time

from corral.routing.candidates import Candidates
from corral.routing.policies.base import IndexingPolicy
from corral.routing.request import RouteRequest
from corral.routing.target import Rank

# Less, such as a template's opening, is no reason to leave other workers idle.
_MIN_WORTH_TOKENS = 64


class CacheAndLoad(IndexingPolicy):
    name = "cache_and_load"
    _usual_tokens = 0.0

    def choose(self, candidates: Candidates, request: RouteRequest) -> Rank:
        if self.index is None:
            return candidates.lightest()
        now, tokens = time.monotonic(), request.prompt.tokens
        usual = self._usual_tokens = 0.98 * (self._usual_tokens or tokens) + 0.02 * tokens
        per_uncached, per_request = self.parameters.uncached_weight, self.parameters.decode_weight

        def score(contender: tuple[Rank, int]) -> float:
            rank, cached = contender
            cached = cached if cached >= _MIN_WORTH_TOKENS else 0
            # An uncached token delays this request, all that queue behind it, and those whose prefix it evicts.
            work = rank.load.queued_tokens(now, usual) + per_uncached * (tokens - cached)
            return (work + per_request * (rank.load.requests + 1)) * rank.cost

        return min(self.contenders(self.index, candidates, request), key=score)[0]


class Manual(CacheAndLoad):
    """Routing keys are pinned. Requests without one, and new keys under `delegate`, are placed as by its parent."""

    name = "manual"
    pins_keys = True
