"""The ranks that can take a leg right now."""

import random
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from operator import attrgetter

from corral.routing.target import Rank

# A choice among this many is nearly as good as one among all, and costs the same in any fleet.
_SAMPLE_SIZE = 16
_TURN = attrgetter("turn")


class Candidates:
    """Kept for as long as they stay the same, so that what is derived from them is worked out once."""

    def __init__(self, ranks: Sequence[Rank], everyone: Sequence[Rank]) -> None:
        self.ranks = ranks
        #: With those that are out for now.
        self.everyone = everyone

    def __len__(self) -> int:
        return len(self.ranks)

    def __contains__(self, rank: object) -> bool:
        return rank in self._members

    def sample(self) -> list[Rank]:
        """Some of a large pool. Or all of a small one, the longest unused first, so that ties take turns."""
        if len(self.ranks) <= _SAMPLE_SIZE:
            return sorted(self.ranks, key=_TURN)
        start = random.randrange(len(self.ranks))
        return self._shuffled_twice[start : start + _SAMPLE_SIZE]

    def draw(self) -> Rank:
        """At random, by weight."""
        return self.at_share(random.random())

    def at_share(self, share: float) -> Rank:
        """The ranks divide 0 to 1 by weight. The last also takes all beyond."""
        weights = self._cumulative_weights
        return self.ranks[bisect_right(weights, share * weights[-1], hi=len(weights) - 1)]

    def mean_requests(self) -> float:
        sample = self.sample()
        return sum(rank.weighted_requests for rank in sample) / len(sample)

    def lightest(self) -> Rank:
        return min(self.sample(), key=Rank.weighted_requests_with_one_more)

    @cached_property
    def least_cost(self) -> float:
        return min(rank.cost for rank in self.ranks)

    @cached_property
    def is_uniform(self) -> bool:
        return len({rank.cost for rank in self.ranks}) == 1

    @cached_property
    def _cumulative_weights(self) -> list[float]:
        return list(accumulate(1 / rank.cost for rank in self.ranks))

    @cached_property
    def _members(self) -> frozenset[Rank]:
        return frozenset(self.ranks)

    @cached_property
    def _shuffled_twice(self) -> list[Rank]:
        return random.sample(self.ranks, len(self.ranks)) * 2
