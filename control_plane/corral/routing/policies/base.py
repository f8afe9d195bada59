"""The interface of a routing policy."""

from collections.abc import Sequence
from typing import Protocol

from corral.routing.request import RouteRequest
from corral.routing.target import Rank


class Policy(Protocol):
    """One instance serves one role of one model, and lives across snapshots."""

    def choose(self, candidates: Sequence[Rank], request: RouteRequest) -> Rank:
        """Pick one of the candidates. There is at least one, and all can take the request."""
