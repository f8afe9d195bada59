"""Routes: names that clients use as a model, and that lead to real ones."""

from typing import Annotated

from msgspec import Meta

from corral.domain.decoding import Input, InvalidValue
from corral.domain.specs import Name

#: A route may lead to other routes, this many deep.
MAX_ROUTE_DEPTH = 4
MAX_ROUTES = 500
_MAX_TARGETS = 16
_MAX_WEIGHT = 1_000_000

# `Route` checks the range, since msgspec's error would not name the target. A whole number is shown as one.
SplitWeight = Annotated[int | float, Meta(extra_json_schema={"minimum": 0, "maximum": _MAX_WEIGHT})]


class Route(Input, frozen=True, omit_defaults=True):
    """Its targets are models, aliases or other routes."""

    split: Annotated[
        dict[Name, SplitWeight], Meta(max_length=_MAX_TARGETS, description="Each target's share, as a weight.")
    ]
    fallback: Annotated[
        tuple[Name, ...], Meta(max_length=_MAX_TARGETS, description="Tried in order, when a target is down or full.")
    ] = ()

    def __post_init__(self) -> None:
        for target, weight in self.split.items():
            if not 0 <= weight <= _MAX_WEIGHT:
                raise InvalidValue(f"split.{target}", f"a weight is a number from 0 to {_MAX_WEIGHT}")
        if not any(self.split.values()):
            raise InvalidValue("split", "it needs a model with a weight above 0, as in {my-model: 100}")

    @property
    def sides(self) -> list[str]:
        """The targets of its split that get requests."""
        return [target for target, weight in self.split.items() if weight]

    def share_of(self, target: str) -> float:
        return self.split.get(target, 0) / sum(self.split.values())

    def fields(self) -> dict[str, str]:
        """Each target, with the path of the field that first names it."""
        paths = {target: f"split.{target}" for target in self.split}
        for index, target in enumerate(self.fallback):
            paths.setdefault(target, f"fallback[{index}]")
        return paths

    def in_words(self) -> str:
        split = ", ".join(f"{side} ({self.share_of(side) * 100:.4g}%)" for side in self.sides)
        return f"{split}, and falls back to {', '.join(self.fallback)}" if self.fallback else split
