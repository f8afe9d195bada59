"""The interface of a routing policy."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from typing import ClassVar

from msgspec.structs import replace

from corral.domain.policies import Parameters
from corral.routing.candidates import Candidates
from corral.routing.policies.pins import Pins
from corral.routing.prefixes import NO_MATCH, Match, PrefixIndex
from corral.routing.request import RouteRequest
from corral.routing.target import Rank


class Policy(ABC):
    """One instance serves one role of one model, and lives across snapshots."""

    name: ClassVar[str]
    #: Whether the engines are polled for it.
    reads_loads: ClassVar[bool] = False
    pins_keys: ClassVar[bool] = False

    def __init__(self, *, computes_prompts: bool) -> None:
        self.parameters = Parameters()
        #: Of the policies that keep one, for a role that has a prefix cache.
        self.index: PrefixIndex | None = None
        self.pins = Pins()
        #: What the other routers have yet to hear of: each prompt's rank, its keys, and its uncached tokens.
        self.placed: list[tuple[Rank, list[int], int]] = []
        #: The same in every router.
        self.instance_name = ""

    def configure(self, parameters: Parameters) -> None:
        self.parameters = parameters

    def place(self, candidates: Candidates, request: RouteRequest) -> Rank:
        if (self.pins_keys or self.parameters.routing_key_override) and (key := request.routing_key):
            pinning = self.parameters if self.pins_keys else replace(self.parameters, assignment_mode="delegate")
            return self.pins.choose(key, candidates, pinning, lambda: self.choose(candidates, request))
        return self.choose(candidates, request)

    def is_pinned(self, request: RouteRequest) -> bool:
        """Whether it must go to its own worker, even if that is full."""
        return (self.pins_keys or self.parameters.routing_key_override) and bool(request.routing_key)

    @abstractmethod
    def choose(self, candidates: Candidates, request: RouteRequest) -> Rank:
        """Pick one of the candidates. There is at least one, and all can take the request."""

    def commit(self, rank: Rank, request: RouteRequest) -> Match:
        """The request goes to this rank. Returns what the rank is believed to have of it."""
        return NO_MATCH

    def retract(self, rank: Rank, request: RouteRequest, match: Match) -> None:
        """The rank has not computed the prompt after all. `match` is what `commit` returned."""
        if self.index is not None:
            keys = request.prompt.keys(self.index.ends)
            self.index.deny(keys[bisect_right(self.index.ends, match.tokens) :], rank)


class IndexingPolicy(Policy):
    reads_loads = True

    def __init__(self, *, computes_prompts: bool) -> None:
        super().__init__(computes_prompts=computes_prompts)
        self.index = PrefixIndex() if computes_prompts else None

    def configure(self, parameters: Parameters) -> None:
        super().configure(parameters)
        if self.index is not None:
            self.index.configure(parameters.block_size, parameters.max_tree_size)

    def commit(self, rank: Rank, request: RouteRequest) -> Match:
        if self.index is None:
            return NO_MATCH
        keys = request.prompt.keys(self.index.ends)
        match = self.index.match(self.index.known(keys), rank)
        self.index.record(keys, rank, request.prompt.tokens - match.tokens)
        if keys and rank.target.shared.peers:
            self.placed.append((rank, keys, request.prompt.tokens - match.tokens))
        return match

    def contenders(self, index: PrefixIndex, candidates: Candidates, request: RouteRequest) -> list[tuple[Rank, int]]:
        """A sample of the candidates and the prompt's likely holders, each with the tokens that it has cached."""
        ranks, known = candidates.sample(), index.known(request.prompt.keys(index.ends))
        if not known:
            return [(rank, 0) for rank in ranks]
        if len(ranks) < len(candidates):
            ranks += [rank for rank in index.likely_holders(known, 2) if rank in candidates]
        return [(rank, index.match(known, rank).tokens) for rank in ranks]
