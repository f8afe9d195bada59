"""Rewording errors that were written for programmers, to show them beside a form's field."""

import re
from decimal import Decimal

from corral.domain.decoding import InvalidValue
from corral.domain.errors import CorralError

_TYPES = {
    "array": "a list",
    "object": "`name: value` pairs",
    "str": "text",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "null": "nothing",
}
_TYPE_NAMES = re.compile(r"`((?:{0})(?: \| (?:{0}))*)`".format("|".join(_TYPES)))
_BOUNDS = {">=": "of at least", "<=": "of at most", ">": "above", "<": "below"}
_BOUND = re.compile(r"(?<= )([<>]=?) (-?\d[\d.]*(?:e[+-]?\d+)?)")
_REWORDINGS = {
    r"Expected text matching regex .*": "It has a character that is not allowed here",
    r"((?:a whole number|a number|true or false)), got text": r"\1",
    r"Expected a list, got (.*)": r"Expected a list such as [a, b], and found \1",
    r", got ": ", and found ",
    r"of length of (at \w+ [\d,]+)": r"with a length of \1",
}
#: By the field's name.
_EXAMPLES = {
    "bootstrap_port": "8998",
    "capacity": "32",
    "check_interval_secs": "10",
    "cost": "1.5",
    "failure_threshold": "3",
    "max_concurrent": "32",
    "max_image_tiles": "4",
    "max_unavailable": "2",
    "priority": "50",
    "requests_per_minute": "600",
    "success_threshold": "2",
    "timeout_secs": "30",
    "tokens_per_minute": "200,000",
    "tokens_per_month": "2,000,000,000",
    "weight": "2.5",
}


def field_message(name: str, error: CorralError) -> str:
    # An error in a part of the field must say which part.
    is_of_whole = isinstance(error, InvalidValue) and not re.search(r"\.\w", error.param or "")
    message = error.problem if isinstance(error, InvalidValue) and is_of_whole else error.message
    message = "\n".join(map(_plain, message.split("\n")))
    return with_example(name, message) if is_of_whole else message


def with_example(name: str, message: str) -> str:
    return f"{message}. For example: {_EXAMPLES[name]}" if name in _EXAMPLES else message


def _plain(line: str) -> str:
    if "Expected `" not in line:  # how msgspec begins
        return line
    line = _TYPE_NAMES.sub(_name_types, line)
    line = _BOUND.sub(lambda bound: f"{_BOUNDS[bound[1]]} {Decimal(bound[2]).normalize():,f}", line)
    for pattern, replacement in _REWORDINGS.items():
        line = re.sub(pattern, replacement, line)
    return line


def _name_types(found: re.Match[str]) -> str:
    return " or ".join(_TYPES[name] for name in found[1].removesuffix(" | null").split(" | "))
