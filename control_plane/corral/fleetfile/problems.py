"""Errors in a fleet file, collected so that all are reported at once."""

from collections.abc import Iterable
from dataclasses import dataclass

from corral.domain.errors import InvalidRequest

_MAX_SHOWN = 50


@dataclass(frozen=True)
class Place:
    #: None for what came from flags.
    line: int | None
    field: str = ""

    def __str__(self) -> str:
        return ", ".join(filter(None, [f"line {self.line}" if self.line else "", self.field]))


@dataclass(frozen=True)
class Problem:
    place: Place
    message: str

    def __str__(self) -> str:
        return ": ".join(filter(None, [str(self.place), self.message]))


class InvalidFleet(InvalidRequest):
    code = "invalid_fleet"

    def __init__(self, problems: Iterable[Problem]) -> None:
        found = sorted(dict.fromkeys(problems), key=lambda problem: problem.place.line or 0)
        lines = [str(problem) for problem in found[:_MAX_SHOWN]]
        if len(found) > _MAX_SHOWN:
            lines.append(f"and {len(found) - _MAX_SHOWN} more")
        message = lines[0] if len(found) == 1 else "\n  ".join([f"{len(found)} problems:", *lines])
        super().__init__(message, param=found[0].place.field or None)


def fatal(line: int | None, message: str) -> InvalidFleet:
    return InvalidFleet([Problem(Place(line), message)])
