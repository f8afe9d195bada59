"""Reading an argument's value, and giving it the type that the tool's schema asks for."""

import ast
import json
import math
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

Schema = Mapping[str, Any]

_MAX_DEPTH = 64
_SPACE = re.compile(r"\s*")
_NUMBER = re.compile(r"-?(?:0|[1-9]\d{0,400})(?:\.\d+)?(?:[eE][+-]?\d+)?(?![\w.])")
_WORD = re.compile(r"(?:true|false|null|none)\b", re.IGNORECASE)
_BARE_KEY = re.compile(r"[^\s:,{}\[\]]+")
_STRINGS = {quote: re.compile(rf"{quote}(?:[^{quote}\\]++|\\.)*+{quote}", re.DOTALL) for quote in "\"'"}
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}


def skip_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at


def read_literal(text: str, at: int, quote: str = "", depth: int = 0) -> tuple[Any, int]:
    """A value in JSON or Python, and where it ends. Keys may be bare. Between `quote`s nothing is escaped.

    Raises ValueError if there is none.
    """
    at = skip_space(text, at)
    first = text[at : at + 1]
    if quote and text.startswith(quote, at):
        end = text.index(quote, at + len(quote))
        return text[at + len(quote) : end], end + len(quote)
    if first in _STRINGS and (found := _STRINGS[first].match(text, at)):
        return _unescaped(found[0]), found.end()
    if first in ("[", "{") and depth < _MAX_DEPTH:
        return _read_container(text, at, quote, depth + 1)
    if found := _WORD.match(text, at):
        return {"true": True, "false": False}.get(found[0].lower()), found.end()
    if (found := _NUMBER.match(text, at)) and math.isfinite(float(found[0])):
        return json.loads(found[0]), found.end()
    raise ValueError("not a value")


def from_text(text: str, schema: Schema, *, is_string: bool | None = None) -> Any:
    """For a format that writes values without quotes. `is_string` is what the format itself says, if anything."""
    allowed = types_of(schema)
    with suppress(ValueError):
        value, end = read_literal(text, 0)
        if skip_space(text, end) == len(text) and not isinstance(value, str):
            if "string" in allowed:  # the text may be anything, so it has another type only if that is allowed too
                return value if _fits(value, allowed) and not is_string else text
            return text if is_string and not _fits(value, allowed) else value
    return text


def with_schema_type(value: Any, schema: Schema) -> Any:
    """Models quote numbers, and leave the quotes off digits that are a string."""
    allowed = types_of(schema)
    if isinstance(value, str) and allowed and "string" not in allowed:
        return from_text(value, schema, is_string=True)
    if isinstance(value, int | float) and "string" in allowed and not _fits(value, allowed):
        return json.dumps(value)
    return value


def schema_of_argument(parameters: Schema, name: str) -> Schema:
    properties = parameters.get("properties")
    schema = properties.get(name) if isinstance(properties, dict) else None
    if not isinstance(schema, dict):
        return {}
    branches = [schema, *_branches(schema)]
    return {"anyOf": [*branches, *(_referred_to(parameters, branch) for branch in branches)]}


def types_of(schema: Schema, depth: int = 0) -> set[str]:
    """Empty if the schema does not say."""
    given = schema.get("type")
    types = {one for one in (given if isinstance(given, list) else [given]) if isinstance(one, str)}
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(listed, list):
        types |= {_JSON_TYPES.get(type(value), "string") for value in listed}
    return types.union(*(types_of(branch, depth + 1) for branch in _branches(schema) if depth < 3))


def _branches(schema: Schema) -> list[Schema]:
    lists = (schema.get(keyword) for keyword in ("anyOf", "oneOf", "allOf"))
    return [
        branch for branches in lists if isinstance(branches, list) for branch in branches if isinstance(branch, dict)
    ]


def _referred_to(root: Schema, schema: Schema) -> Schema:
    reference = schema.get("$ref")
    found: Any = root if isinstance(reference, str) and reference.startswith("#/") else None
    for part in str(reference).split("/")[1:]:
        found = found.get(part) if isinstance(found, Mapping) else None
    return found if isinstance(found, dict) else {}


def _fits(value: Any, allowed: set[str]) -> bool:
    kind = _JSON_TYPES[type(value)]
    return kind in allowed or (kind == "integer" and "number" in allowed)


def _unescaped(quoted: str) -> str:
    with suppress(ValueError):
        return str(json.loads(quoted, strict=False))
    try:
        with warnings.catch_warnings(action="ignore"):  # of an unknown escape, which is kept as it is
            return str(ast.literal_eval(quoted.replace("\n", "\\n").replace("\r", "\\r")))
    except SyntaxError as error:
        raise ValueError(error) from None


def _read_container(text: str, at: int, quote: str, depth: int) -> tuple[Any, int]:
    is_object, keys, values = text[at] == "{", [], []
    at = skip_space(text, at + 1)
    while not text.startswith("}" if is_object else "]", at):
        if is_object:
            is_quoted = text.startswith((*_STRINGS, quote or '"'), at)
            bare = None if is_quoted else _BARE_KEY.match(text, at)
            key, at = (bare[0], bare.end()) if bare else read_literal(text, at, quote, depth)
            if not text.startswith(":", at := skip_space(text, at)):
                raise ValueError("a key has no value")
            keys.append(str(key))
            at += 1
        value, at = read_literal(text, at, quote, depth)
        values.append(value)
        if text.startswith(",", at := skip_space(text, at)):
            at = skip_space(text, at + 1)
        elif not text.startswith(("}", "]"), at):
            raise ValueError("a comma is missing")
    return dict(zip(keys, values, strict=True)) if is_object else values, at + 1
