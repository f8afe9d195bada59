"""The interface of a routing policy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from corral.routing.target import Rank


@dataclass(frozen=True, slots=True)
class RouteRequest:
    model: str
    #: With lower-case names.
    headers: Mapping[str, str]
    #: The only models that the caller may use or hear of, if it is limited.
    allowed: Sequence[str] = ()


class Policy(Protocol):
    """One instance serves one model, and lives across snapshots."""

    def choose(self, candidates: Sequence[Rank], request: RouteRequest) -> Rank:
        """Pick one of the candidates. There is at least one, and all can take the request."""
