"""Routes: names that clients use as a model, and that lead to real ones."""

from typing import Annotated

from msgspec import Meta

from corral.domain.decoding import Input, InvalidValue
from corral.domain.specs import Name

#: A route may lead to other routes, this many deep.
MAX_ROUTE_DEPTH = 4
_MAX_TARGETS = 16

SplitWeight = Annotated[float, Meta(ge=0, le=1_000_000)]


class Route(Input, frozen=True, omit_defaults=True):
    """Its targets are models, aliases or other routes."""

    split: Annotated[
        dict[Name, SplitWeight], Meta(max_length=_MAX_TARGETS, description="Each target's share, as a weight.")
    ]
    fallback: Annotated[
        tuple[Name, ...], Meta(max_length=_MAX_TARGETS, description="Tried in order, when a target is down or full.")
    ] = ()

    def __post_init__(self) -> None:
        if not any(self.split.values()):
            raise InvalidValue("split", "it needs a model with a weight above 0, as in {my-model: 100}")
