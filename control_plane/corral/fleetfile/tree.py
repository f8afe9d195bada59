"""YAML or JSON, read into mappings and lists that know their lines.

Scalars stay text, and the field that they are in gives them their type. So the label `region: no` is not a boolean.
The tree is built from the parser's events, which is what lets it bound aliases and nesting.
"""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import yaml

from corral.fleetfile import syntax_errors
from corral.fleetfile.problems import Place, Problem, fatal

#: For all the files of one apply together.
MAX_BYTES = 5_000_000
_MAX_DEPTH = 20
# Bounds alias expansion. A value weighs its length in characters plus _VALUE_WEIGHT.
_MAX_WEIGHT = 4 * MAX_BYTES
_VALUE_WEIGHT = 20
_MAX_NUMBER_LENGTH = 32
_NULLS = ("", "~", "null", "Null", "NULL")
_SURROGATE_PAIR = re.compile(r"(?<!\\)\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}", re.IGNORECASE)
# The YAML parser rejects a blank line that contains a tab.
_BLANK_LINE = re.compile(r"^ *\t[ \t]*(?=\r?$)", re.MULTILINE)
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class Fields(dict[str, Any]):
    def __init__(self) -> None:
        self.lines: dict[str, int] = {}
        #: The keys whose values were written with no quotes.
        self.unquoted: set[str] = set()


class Items(list[Any]):
    def __init__(self) -> None:
        self.lines: list[int] = []
        self.unquoted: set[int] = set()


def with_yaml_types(node: Any) -> Any:
    """For a part whose fields are not Corral's. Its unquoted numbers and booleans become such, as YAML has it."""
    if isinstance(node, Fields):
        return {key: _typed(one) if key in node.unquoted else with_yaml_types(one) for key, one in node.items()}
    if isinstance(node, Items):
        return [_typed(one) if index in node.unquoted else with_yaml_types(one) for index, one in enumerate(node)]
    return node


def _typed(text: str) -> Any:
    if len(text) <= _MAX_NUMBER_LENGTH:
        with suppress(yaml.YAMLError, ValueError):
            if isinstance(value := yaml.safe_load(text), int | float) and math.isfinite(value):
                return value
    return text


def read_value(text: str) -> Any:
    """Of a text that has one document."""
    documents = Parser([]).documents(decode_text(text.encode(errors="replace")))
    if len(documents) > 1:
        raise fatal(documents[1][0], "a second document begins here")
    return documents[0][1] if documents else None


def decode_text(data: bytes, file: str = "") -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise fatal(line, "not UTF-8 or UTF-16; save the file as UTF-8", file) from None
    if control := yaml.reader.Reader.NON_PRINTABLE.search(text):
        line = text.count("\n", 0, control.start()) + 1
        raise fatal(line, f"the control character {control[0]!r} is not allowed", file)
    if text.lstrip().startswith("{"):
        # JSON escapes an emoji as a surrogate pair, which YAML does not accept.
        return _SURROGATE_PAIR.sub(lambda pair: json.loads(f'"{pair[0]}"'), text)
    return text


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


class Parser:
    """For all the files of one fleet, which share the bound on aliases."""

    def __init__(self, problems: list[Problem]) -> None:
        self._problems = problems
        self._weight = 0

    def documents(self, text: str, file: str = "") -> list[tuple[int, Any]]:
        """Those that are not empty, each with its first line. Raises if the text cannot be read to its end."""
        text = _BLANK_LINE.sub("", text)
        self._events, self._file = self._parse(text), file
        self._anchors: dict[str, tuple[Any, int, Any]] = {}
        try:
            roots = (event for event in self._events if isinstance(event, yaml.NodeEvent))
            return [(_line(root), value) for root in roots if (value := self._value(root, 0)) is not None]
        except yaml.MarkedYAMLError as error:
            raise syntax_errors.explain(error, self._last_event, text, file) from None

    def _parse(self, text: str) -> Iterator[Any]:
        self._last_event = None
        for event in yaml.parse(text, _Loader):
            self._last_event = event
            yield event

    def _value(self, event: Any, depth: int) -> Any:
        if depth > _MAX_DEPTH:
            raise fatal(_line(event), f"nested more than {_MAX_DEPTH} deep", self._file)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise fatal(
                    _line(event), f"the alias *{event.anchor} refers to no complete anchor above it", self._file
                )
            value, weight, _ = self._anchors[event.anchor]
            self._weigh(event, weight)
            return value
        if event.tag and not event.tag.startswith("tag:yaml.org,2002:"):
            raise fatal(_line(event), f"the tag {event.tag} is not supported", self._file)
        weight_before = self._weight
        self._weigh(event, _VALUE_WEIGHT)
        if isinstance(event, yaml.ScalarEvent):
            self._weigh(event, len(event.value))
            value = None if not event.style and event.value in _NULLS else event.value
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self._items(depth + 1)
        else:
            value = self._fields(depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = value, self._weight - weight_before, event
        return value

    def _is_unquoted(self, event: Any) -> bool:
        event = self._anchors[str(event.anchor)][2] if isinstance(event, yaml.AliasEvent) else event
        return isinstance(event, yaml.ScalarEvent) and not (event.style or event.tag or event.value in _NULLS)

    def _items(self, depth: int) -> Items:
        items = Items()
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            items.lines.append(_line(event))
            items.append(self._value(event, depth))
            if self._is_unquoted(event):
                items.unquoted.add(len(items) - 1)
        return items

    def _fields(self, depth: int) -> Fields:
        fields, merged = Fields(), []
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key, value = self._value(event, depth), self._value(value_event := next(self._events), depth)
            if not isinstance(key, str):
                raise fatal(_line(event), "a key must be text", self._file)
            key = key.strip()
            if key == "<<" and not getattr(event, "style", None):
                merged += [(_line(event), other) for other in (value if isinstance(value, Items) else [value])]
            elif key in fields:
                place = Place(_line(event), key, self._file)
                self._problems.append(Problem(place, f"already given on line {fields.lines[key]}"))
            else:
                fields[key], fields.lines[key] = value, _line(event)
                if self._is_unquoted(value_event):
                    fields.unquoted.add(key)
        for line, other in merged:
            if not isinstance(other, Fields):
                raise fatal(line, "<< must merge a mapping", self._file)
            fields.unquoted |= other.unquoted - fields.keys()
            for key in other.keys() - fields.keys():
                fields[key], fields.lines[key] = other[key], other.lines[key]
        return fields

    def _weigh(self, event: Any, weight: int) -> None:
        self._weight += weight
        if self._weight > _MAX_WEIGHT:
            raise fatal(_line(event), "the file holds too many values, once its aliases are expanded", self._file)
