"""Strict decoding of what operators send, with errors that name the field and the fix."""

import codecs
import difflib
import re
from collections.abc import Hashable, Iterable, Iterator
from functools import cache
from typing import Any, ClassVar, TypeVar, cast

import msgspec
from msgspec import inspect

from corral.domain.errors import InvalidRequest

T = TypeVar("T")

_BOOLEANS = {"yes": "true", "on": "true", "no": "false", "off": "false"}
_LONE_SURROGATE = re.compile(rb"(?<!\\)\\ud[89ab][0-9a-f]{2}(?!\\ud[c-f])", re.IGNORECASE)
# Bounded, because the search is slow and holds the GIL.
_SEARCHED_BYTES = 1 << 20


class Input(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A document written by an operator."""

    #: Fields that SMG takes and Corral does not act on.
    unsupported: ClassVar[frozenset[str]] = frozenset()
    #: Other accepted spellings of a field, each in any letter case.
    synonyms: ClassVar[dict[str, str]] = {}
    #: Whether the error for an unknown field lists all valid fields, instead of suggesting the closest.
    lists_fields: ClassVar[bool] = False


class InvalidValue(InvalidRequest):
    code = "invalid_value"

    def __init__(self, path: str, problem: str) -> None:
        super().__init__(f"Bad {path or 'body'}: {problem}", param=path or None)
        #: The message without the field's name, for callers that show the field themselves.
        self.problem = problem


def decode(body: bytes, into: type[T]) -> T:
    body = body.removeprefix(codecs.BOM_UTF8)
    try:
        document = msgspec.json.decode(body) if body.strip() else {}
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise invalid_json(body, error) from None
    return convert(document, into)


def convert(document: Any, into: type[T], *, from_text: bool = False) -> T:
    """With `from_text`, numbers and booleans may be given as strings."""
    shape = _shape(cast(Hashable, into))
    document = _checked(document, shape, "")
    try:
        return msgspec.convert(document, into, strict=not from_text)
    except msgspec.ValidationError as error:
        raise invalid_field(error) from None
    except InvalidValue as error:
        # A nested struct's own check does not know where in the document it stands.
        path = next(_invalid_structs(document, shape, "", strict=not from_text), "")
        raise InvalidValue(f"{path}.{error.param}".strip("."), error.problem) from None


def invalid_json(body: bytes, error: Exception) -> InvalidRequest:
    # msgspec misreports a lone surrogate as truncated input.
    half = _LONE_SURROGATE.search(body, 0, _SEARCHED_BYTES + 12)
    cause = f"{half[0].decode()} is half of a character" if half and half.start() < _SEARCHED_BYTES else error
    return InvalidRequest(f"The body is not valid JSON: {cause}", code="invalid_json")


def invalid_field(error: msgspec.ValidationError) -> InvalidRequest:
    # msgspec gives the field's path only in its message.
    problem, _, place = str(error).partition(" - at ")
    problem, place = problem[:1000], place[:1000]  # they may quote the client's value
    if missing := re.fullmatch(r"Object missing required field `(.+)`", problem):
        param = f"{place.strip('`$')}.{missing[1]}".lstrip(".")
        return InvalidRequest(f"The field {param!r} is required", code="missing_required_parameter", param=param)
    return InvalidValue(place.rpartition("`$")[2].strip("`."), problem)


def suggestion(word: str, valid: Iterable[str]) -> str:
    choices = sorted(valid)
    nearest = difflib.get_close_matches(word[:1024].lower(), choices, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Valid ones: {', '.join(choices) or 'none'}."


@cache
def _shape(into: Hashable) -> inspect.Type:
    return inspect.type_info(into)


def _checked(value: Any, shape: inspect.Type, path: str) -> Any:
    """Check field names and choices, which msgspec would refuse without saying what is valid."""
    match shape, value:
        case inspect.Metadata(), _:
            return _checked(value, shape.type, path)
        case inspect.UnionType(), _:
            for option in shape.types:
                value = _checked(value, option, path)
        case inspect.StructType(), dict():
            return _checked_fields(value, shape, path)
        case inspect.VarTupleType(), list():
            return [_checked(item, shape.item_type, f"{path}[{index}]") for index, item in enumerate(value)]
        case inspect.LiteralType(), str():
            choice = value.strip().lower()
            if choice not in shape.values:
                raise InvalidValue(path, f"{value!r} is not one of {', '.join(map(str, shape.values))}")
            return choice
        # YAML's `yes` and `.5`. The results are still strings, which msgspec accepts only with `from_text`.
        case inspect.BoolType(), str():
            return _BOOLEANS.get(value.lower(), value)
        case inspect.FloatType(), str() if value.startswith("."):
            return f"0{value}"
    return value


def _checked_fields(document: dict[str, Any], shape: inspect.StructType, path: str) -> dict[str, Any]:
    assert issubclass(shape.cls, Input)
    fields = {field.encode_name: field.type for field in shape.fields}
    checked = {}
    for written, value in document.items():
        name = shape.cls.synonyms.get(written.lower(), written)
        place = f"{path}.{written}".lstrip(".")
        if name in shape.cls.unsupported:
            message = f"Corral does not act on the field {place!r}; leave it out"
            raise InvalidRequest(message, code="unsupported_field", param=place)
        if name not in fields:
            advice = f"Valid ones: {', '.join(fields)}." if shape.cls.lists_fields else suggestion(name, fields)
            message = f"Unknown field {place!r}. {advice}"
            raise InvalidRequest(message, code="unknown_field", param=place)
        if name in checked:
            raise InvalidRequest(f"The field {name!r} is given under two names", param=place)
        checked[name] = _checked(value, fields[name], place)
    return checked


def _invalid_structs(value: Any, shape: inspect.Type, path: str, *, strict: bool) -> Iterator[str]:
    """The paths of the structs that fail their own checks, innermost first."""
    match shape, value:
        case inspect.Metadata(), _:
            yield from _invalid_structs(value, shape.type, path, strict=strict)
        case inspect.UnionType(), _:
            for option in shape.types:
                yield from _invalid_structs(value, option, path, strict=strict)
        case inspect.VarTupleType(), list():
            for index, item in enumerate(value):
                yield from _invalid_structs(item, shape.item_type, f"{path}[{index}]", strict=strict)
        case inspect.StructType(), dict():
            fields = {field.encode_name: field.type for field in shape.fields}
            for name, item in value.items():
                yield from _invalid_structs(item, fields[name], f"{path}.{name}", strict=strict)
            try:
                msgspec.convert(value, shape.cls, strict=strict)
            except InvalidValue:
                yield path
