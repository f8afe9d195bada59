"""Converting a file's mappings and lists to typed values. It goes on after a problem, to report them all by line."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from corral.domain.decoding import InvalidValue, convert, suggestion
from corral.domain.errors import InvalidRequest
from corral.domain.specs import Name
from corral.fleetfile.problems import InvalidFleet, Place, Problem
from corral.fleetfile.tree import Fields, Items

T = TypeVar("T")

_MAX_PROBLEMS = 1000


def locate(place: Place, fields: Fields, path: str | None) -> Place:
    """Locate a field path such as `steps[1].http.url`, at the line of its deepest part that is in the file."""
    if not path or not fields.lines:
        return place
    line = place.line
    node: Any = fields
    for key in re.findall(r"[^.\[\]]+", path):
        if isinstance(node, Fields):
            line, node = node.lines.get(key, line), node.get(key)
        elif isinstance(node, Items) and key.isdecimal() and int(key) < len(node):
            line, node = node.lines[int(key)], node[int(key)]
    return place.at(line, f"{place.field}.{path}")


class FieldReader:
    def __init__(self, problems: list[Problem]) -> None:
        self.problems = problems

    def items(self, value: Any, place: Place, expected: str, limit: int) -> Iterator[tuple[Any, Place]]:
        if not self.expect(Items, value, place, expected):
            return
        if len(value) > limit:
            self.record(place, f"it may have at most {limit} entries")
        for index, (item, line) in enumerate(zip(value[:limit], value.lines, strict=False)):
            yield item, place.at(line, f"{place.field}[{index}]")

    def convert_whole(self, fields: Any, shape: type[T], place: Place) -> T | None:
        """For a shape whose fields depend on each other, so that only its first problem can be told."""
        if not self.expect(Fields, fields, place, "keys and values"):
            return None
        try:
            return convert(fields, shape, from_text=True)
        except InvalidRequest as error:
            self.record(
                locate(place, fields, error.param), error.problem if isinstance(error, InvalidValue) else error.message
            )
            return None

    def fields(self, value: Any, place: Place) -> Iterator[tuple[str, Any, Place]]:
        if not self.expect(Fields, value, place, "keys and values"):
            return
        for key, item in value.items():
            yield key, item, place.at(value.lines[key], f"{place.field}.{key}".lstrip("."))

    def unknown_key(self, key: str, place: Place, valid: Collection[str]) -> None:
        self.record(place, f"unknown key. {suggestion(key, valid)}")

    def convert_valid(
        self,
        fields: Fields,
        shape: type[T],
        required: dict[str, Any],
        place: Place,
        advice: Mapping[str, str] = {},
    ) -> T:
        """Convert the valid fields, and record a problem for each invalid one."""
        try:
            return convert(required | fields, shape, from_text=True)
        except InvalidRequest as error:
            valid, first_error, known_problems = required, error, len(self.problems)
        for key, value in fields.items():
            # Each key of a nested mapping is converted separately, so that all its errors are found.
            parts = [{name: item} for name, item in value.items()] if isinstance(value, Fields) else []
            for part in parts or [value]:
                try:
                    convert(required | {key: part}, shape, from_text=True)
                except InvalidRequest as error:
                    message = advice.get(key) or (error.problem if isinstance(error, InvalidValue) else error.message)
                    self.record(locate(place, fields, error.param), message)
                    if error.param == key:
                        break
            with suppress(InvalidRequest):
                convert(valid | {key: value}, shape, from_text=True)
                valid = valid | {key: value}
        if len(self.problems) == known_problems:
            self.record(locate(place, fields, first_error.param), first_error.message)
        return convert(valid, shape, from_text=True)

    def check_name(self, name: str, place: Place) -> None:
        try:
            convert(name, Name)
        except InvalidRequest:
            self.record(place, "a name must have 1 to 512 characters, on one line")

    def expect(self, kind: type, value: Any, place: Place, expected: str) -> bool:
        if value is None:
            self.record(place, f"expected {expected}, and found nothing. Is the file cut short?")
        elif not isinstance(value, kind):
            self.record(place, f"expected {expected}")
        return isinstance(value, kind)

    def record(self, place: Place, message: str) -> None:
        self.problems.append(Problem(place, message))
        if len(self.problems) >= _MAX_PROBLEMS:
            raise InvalidFleet(self.problems)
