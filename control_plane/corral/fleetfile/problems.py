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
    #: Empty unless there are several files.
    file: str = ""

    def at(self, line: int | None, field: str) -> "Place":
        return Place(line, field, self.file)

    def __str__(self) -> str:
        return ", ".join(filter(None, [self.file, f"line {self.line}" if self.line else "", self.field]))


@dataclass(frozen=True)
class Problem:
    place: Place
    message: str

    def __str__(self) -> str:
        return ": ".join(filter(None, [str(self.place), self.message]))


class InvalidFleet(InvalidRequest):
    code = "invalid_fleet"

    def __init__(self, problems: Iterable[Problem]) -> None:
        found = sorted(dict.fromkeys(problems), key=lambda problem: (problem.place.file, problem.place.line or 0))
        lines = [str(problem) for problem in found[:_MAX_SHOWN]]
        if len(found) > _MAX_SHOWN:
            lines.append(f"and {len(found) - _MAX_SHOWN} more")
        message = lines[0] if len(found) == 1 else "\n  ".join([f"{len(found)} problems:", *lines])
        super().__init__(message, param=found[0].place.field or None)


def fatal(line: int | None, message: str, file: str = "") -> InvalidFleet:
    return InvalidFleet([Problem(Place(line, file=file), message)])
