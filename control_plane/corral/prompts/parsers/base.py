"""The parser interface. A parser's result must not depend on how the text is chunked."""

import secrets
import string
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import msgspec

_ID_CHARACTERS = string.ascii_letters + string.digits


def random_id(length: int) -> str:
    return "".join(secrets.choice(_ID_CHARACTERS) for _ in range(length))


def new_call_id() -> str:
    return f"call_{random_id(24)}"


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call, or in a stream a piece of one. Any other output before a call's last piece leaves it unfinished."""

    name: str
    #: A JSON object, or a piece of its text.
    arguments: str
    id: str = field(default_factory=new_call_id, compare=False)
    is_first: bool = True
    is_last: bool = True


@dataclass(slots=True)
class Parsed:
    """The rest of an earlier call comes before the reasoning and the text, and new calls come after them."""

    reasoning: str = ""
    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)

    def add_call(self, piece: ToolCall) -> None:
        if piece.is_first or not self.calls:
            self.calls.append(piece)
        else:
            earlier = self.calls[-1]
            self.calls[-1] = replace(earlier, arguments=earlier.arguments + piece.arguments, is_last=piece.is_last)

    @property
    def continued_call(self) -> ToolCall | None:
        return self.calls[0] if self.calls and not self.calls[0].is_first else None

    @property
    def new_calls(self) -> list[ToolCall]:
        return [call for call in self.calls if call.is_first]


class Parser(Protocol):
    def push(self, text: str, out: Parsed) -> None:
        """Add to `out` whatever later text can no longer change."""

    def finish(self, out: Parsed) -> None:
        """Add whatever was held back."""


class PlainText:
    def push(self, text: str, out: Parsed) -> None:
        out.text += text

    def finish(self, out: Parsed) -> None:
        pass


class Trimmer:
    """Holds white space back until more text follows it."""

    def __init__(self, *, at_start: bool) -> None:
        #: Whether white space is dropped, up to the next text.
        self.skipping = at_start
        self._held: list[str] = []

    def push(self, text: str) -> str:
        if self.skipping:
            text = text.lstrip()
        if trimmed := text.rstrip():
            self.skipping = False
            trimmed, text = self.flush() + trimmed, text[len(trimmed) :]
        self._held.append(text)
        return trimmed

    def flush(self) -> str:
        held, self._held = self._held, []
        return "".join(held)


def load_json(text: str) -> Any:
    """Raises ValueError if it is not JSON."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(error) from None


def make_call(name: object, arguments: object) -> ToolCall:
    """Raises ValueError unless the arguments are an object, or the JSON of one."""
    if isinstance(arguments, str):
        arguments = load_json(arguments.strip() or "{}")
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("not a tool call")
    try:
        return ToolCall(name.strip(), msgspec.json.format(msgspec.json.encode(arguments), indent=0).decode())
    except (TypeError, RecursionError) as error:
        raise ValueError(error) from None
