"""Each worker takes one range of prompt lengths, so that short prompts do not wait behind long ones."""

import math
import time
from bisect import bisect_left, bisect_right
from collections import Counter, deque
from itertools import accumulate

from corral.routing.candidates import Candidates
from corral.routing.policies.base import Policy
from corral.routing.prefixes import TOKEN_BYTES
from corral.routing.request import RouteRequest
from corral.routing.target import Rank

_REMEMBERED_PROMPTS = 4096
_FIRST_LONGEST_TOKENS = 1024


class Bucket(Policy):
    name = "bucket"

    def __init__(self, *, computes_prompts: bool) -> None:
        super().__init__(computes_prompts=computes_prompts)
        self._lengths: deque[int] = deque(maxlen=_REMEMBERED_PROMPTS)
        #: As of the last drawing: the recent lengths in order, and the tokens up to each.
        self._sorted: list[int] = []
        self._totals: list[int] = []
        self._drawn_at = -math.inf
        #: Tokens sent since then.
        self._sent: Counter[Rank] = Counter()

    def choose(self, candidates: Candidates, request: RouteRequest) -> Rank:
        parameters, now, tokens = self.parameters, time.monotonic(), request.prompt.tokens
        if now - self._drawn_at >= parameters.bucket_adjust_interval_secs:
            self._drawn_at, self._sent, self._sorted = now, Counter(), sorted(self._lengths)
            self._totals = [0, *accumulate(self._sorted)]
        rank = candidates.at_share(self._share_below(tokens))
        lightest = min(candidates.sample(), key=self._weighted_characters)
        own, least = self._weighted_characters(rank), self._weighted_characters(lightest)
        is_ahead = own - least > parameters.balance_abs_threshold and own > least * parameters.balance_rel_threshold
        rank = lightest if is_ahead else rank
        self._lengths.append(tokens)
        self._sent[rank] += tokens
        return rank

    def _share_below(self, tokens: int) -> float:
        """Of the recent work, which the ranges divide evenly."""
        if not self._totals[-1]:
            return tokens / _FIRST_LONGEST_TOKENS
        below, up_to = (self._totals[find(self._sorted, tokens)] for find in (bisect_left, bisect_right))
        return (below + up_to) / 2 / self._totals[-1]

    def _weighted_characters(self, rank: Rank) -> float:
        return self._sent[rank] * TOKEN_BYTES * rank.cost
