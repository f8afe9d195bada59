"""Reading tool calls by the fixed texts that a template writes around their names, keys and values."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from corral.prompts.parsers.base import ToolCall, make_call
from corral.prompts.parsers.call_stream import MARK, marked_json
from corral.prompts.parsers.values import Schema, from_text, read_literal, schema_of_argument, skip_space

#: A fixed text as its tags, words and punctuation. White space between them is free.
Pieces = tuple[str, ...]
#: The piece for what differs from call to call, such as an id, an index or a type's name.
VARIABLE = "\0"
#: The pattern of what is usually a token of its own.
TAG = r"<[^<>\s]+>|\[/?[A-Z_]{3,}\]|◁/?\w+▷"

_CHECKED_PIECES, _MAX_ENDING = 2, 512
_KEY = r"""[^\s<>/"'=:,(){}\[\]][^\n<>"'=(){}]{0,200}?"""


@dataclass(frozen=True)
class CallGrammar:
    """`opening NAME first_key KEY key_end VALUE value_end (next_key KEY …) call_end (next_call NAME …) closing`"""

    opening: Pieces
    first_key: Pieces
    key_end: Pieces
    value_end: Pieces
    next_key: Pieces
    call_end: Pieces
    #: In place of all from `first_key` to `call_end`, for a call with no arguments.
    no_arguments: Pieces
    #: None if the template writes one call at a time.
    next_call: Pieces | None
    closing: Pieces
    #: What only a string stands between. Empty if nothing tells a string from a number.
    quotes: tuple[str, str]
    #: Whether a string's own quotes and line breaks are escaped.
    escapes: bool
    #: The white space that the template puts before and after each value.
    padding: tuple[str, str]
    #: Words in `key_end` by which the format says that a value is a string, as in `string="true"`.
    string_marks: Pieces

    def read(self, text: str, tools: Mapping[str, Schema]) -> tuple[list[ToolCall], int]:
        """The whole calls to these tools with which the text begins, and where they end."""
        calls, end = list[ToolCall](), 0
        at = _match(self.opening, text, 0, then_name=True)
        with suppress(ValueError):
            while at is not None:
                call, end = self._read_call(text, at, tools)
                calls.append(call)
                at = None if self.next_call is None else _match(self.next_call, text, end, then_name=True)
        return calls, _skip_some(self.closing, text, end) if calls else 0

    def is_whole(self, text: str, tools: Mapping[str, Schema]) -> bool:
        """Whether it is calls and nothing else, with every piece of their end."""
        calls, end = self.read(text, tools)
        ending = self.closing or self.call_end[-_CHECKED_PIECES:]
        has_ending = _compile(_pattern(ending) + r"\Z").search(text, max(len(text) - _MAX_ENDING, 0))
        return bool(calls) and end == len(text) and bool(has_ending)

    def marked(self, text: str) -> str:
        """A text that stops inside a value, with the mark and what would end its call."""
        ending = "".join(self.value_end + self.call_end).replace(VARIABLE, "0")
        return (text + MARK + self.quotes[1] if self.value_ends else marked_json(text, "\"'")) + ending

    @cached_property
    def value_ends(self) -> str:
        """The first characters of what may follow a value. Empty if strings are escaped, and so end beyond doubt."""
        if self.quotes[0]:
            return "" if self.escapes else self.quotes[1][0]
        after = [self.value_end] if self.value_end else [self.next_key, self.call_end, self.next_call, self.closing]
        return "".join(pieces[0][0] for pieces in after if pieces)

    def _read_call(self, text: str, at: int, tools: Mapping[str, Schema]) -> tuple[ToolCall, int]:
        at = skip_space(text, at)
        for name in sorted((name for name in tools if text.startswith(name, at)), key=len, reverse=True):
            after = at + len(name)
            if key := self._first_key.match(text, after):
                arguments, end = self._read_arguments(text, key, tools[name])
                return make_call(name, arguments), end
            if (empty := _match(self._required_for_none, text, after)) is not None:
                return make_call(name, {}), _skip_some(self.no_arguments[len(self._required_for_none) :], text, empty)
        raise ValueError("not a call to one of the tools")

    def _read_arguments(self, text: str, first: re.Match[str], parameters: Schema) -> tuple[dict[str, Any], int]:
        arguments, key = {}, first
        while True:
            schema = schema_of_argument(parameters, key["key"])
            arguments[key["key"]], following = self._read_value(text, key, schema)
            if following["key"] is None:
                return arguments, _skip_some(self.call_end[1:], text, following.end())
            key = following

    def _read_value(self, text: str, key: re.Match[str], schema: Schema) -> tuple[Any, re.Match[str]]:
        """The value, and the match of what follows it: the next key, or the call's end."""
        start, (opener, closer) = key.end(), self.quotes
        if opener and not self.escapes and text.startswith(opener, at := skip_space(text, start)):
            following = _required(
                _compile(re.escape(closer) + r"\s*+" + self._after_value).search(text, at + len(opener))
            )
            return text[at + len(opener) : following.start()], following
        if opener:
            value, end = read_literal(text, start, "" if opener in "\"'" else opener)
            return value, _required(_compile(self._after_value).match(text, skip_space(text, end)))
        following = _required(_compile(self._after_value).search(text, start))
        written = text[start : following.start()].removeprefix(self.padding[0]).removesuffix(self.padding[1])
        if written.startswith("<![CDATA[") and written.endswith("]]>"):
            return written[len("<![CDATA[") : -len("]]>")], following
        is_string = all(mark in split(key["end"]) for mark in self.string_marks) if self.string_marks else None
        return from_text(written, schema, is_string=is_string), following

    @cached_property
    def _first_key(self) -> re.Pattern[str]:
        return re.compile(r"\s*+" + self._key(self.first_key))

    @cached_property
    def _after_value(self) -> str:
        """Models often leave out all of a call's end but its first piece. Without that piece, it was cut short."""
        call_end = _pattern(self.call_end[:1]) or rf"(?={_pattern(self.next_call or self.closing) or '$'}|\Z)"
        space = r"\s*+" if self.value_end else ""
        return f"{_pattern(self.value_end)}{space}(?:{self._key(self.next_key)}|{call_end})"

    @cached_property
    def _required_for_none(self) -> Pieces:
        """Up to the first piece that tells a call with no arguments from one that was cut short before them."""
        return self.no_arguments[: shared_length(self.no_arguments, self.first_key) + 1]

    def _key(self, before: Pieces) -> str:
        space = r"\s*+" if before else ""
        return rf"{_pattern(before)}{space}(?P<key>{_KEY})\s*+(?P<end>{_pattern(self.key_end)})"


def split(text: str) -> Pieces:
    return tuple(re.findall(r"""<\|"\|>|<[^<>\s\0"=]+>|\[/?[A-Z_]{3,}\]|\w+|\S""", text))


def shared_length(one: Sequence[str], other: Sequence[str]) -> int:
    """Of their common start."""
    return next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def _pattern(pieces: Pieces, *, then_name: bool = False) -> str:
    # A variable just before a name must not take that name's letters.
    variable = r"[\w.:-]{0,128}" if not then_name else r"[\w-]{0,128}"
    return r"\s*+".join(variable if piece == VARIABLE else re.escape(piece) for piece in pieces)


@lru_cache(maxsize=1024)
def _compile(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern)


def _match(pieces: Pieces, text: str, at: int, *, then_name: bool = False) -> int | None:
    found = _compile(r"\s*+" + _pattern(pieces, then_name=then_name)).match(text, at)
    return found.end() if found else None


def _skip_some(pieces: Pieces, text: str, at: int) -> int:
    """Past as many of the pieces as are there."""
    for count in range(len(pieces), 0, -1):
        if (end := _match(pieces[:count], text, at)) is not None:
            return end
    return at


def _required(found: re.Match[str] | None) -> re.Match[str]:
    if found is None:
        raise ValueError("the call is cut short")
    return found
