"""Streaming a call's arguments while the model writes them, in any format.

The text so far gets a mark and a made-up ending, and is read as a whole call. What stands before the mark is sent.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from corral.prompts.parsers.base import Parsed, ToolCall, load_json, make_call
from corral.prompts.parsers.values import Schema, schema_of_argument, types_of

#: A noncharacter, which no text is meant to contain.
MARK = "\ufdd0"
#: Shorter arguments are sent in one piece, so a short call that proves malformed never reaches the client as a call.
MIN_STREAMED_CHARACTERS = 64

# Each reading starts from the beginning. They grow apart with the text, which keeps the total time linear.
_MIN_STEP, _STEPS_PER_LENGTH = 16, 64
# More than the fixed text and the key that stand between two values.
_MAX_SEPARATOR = 128
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_MAY_NOT_STAY_TEXT = re.compile(r"\s*(?:[\[{\d-]|<!\[|.{0,8}$)", re.DOTALL)


def marked_json(text: str, quotes: str = '"') -> str:
    """JSON or Python that stops inside a string, with the mark and all that closes it. Empty if it stops elsewhere."""
    strings = "|".join(rf"{quote}(?:[^{quote}\\]++|\\.)*+({quote}?)" for quote in quotes)
    closers = []
    for found in re.finditer(rf"{strings}|[\[\]{{}}()]", text, re.DOTALL):
        first = text[found.start()]
        if first in _CLOSERS:
            closers.append(_CLOSERS[first])
        elif first not in quotes:
            del closers[-1:]
        elif not any(found.groups()):
            return f"{text}{MARK}{first}{''.join(reversed(closers))}" if found.end() == len(text) else ""
    return ""


class CallStream:
    """For one stretch of text that may prove to be calls."""

    def __init__(
        self, read_marked: Callable[[str], Sequence[ToolCall]], tools: Mapping[str, Schema], value_ends: str = ""
    ) -> None:
        """`read_marked` gives the calls in an unfinished text, the last with the mark in it.

        `value_ends` has the characters that may begin the end of a value that is not escaped.
        """
        self._read_marked, self._tools, self._value_ends = read_marked, tools, value_ends
        self._pieces: list[str] = []
        self._length, self._next_reading = 0, MIN_STREAMED_CHARACTERS
        #: How many calls have been sent whole, and what has been sent of the next.
        self._finished = 0
        self._open: ToolCall | None = None

    def push(self, text: str, out: Parsed) -> None:
        self._pieces.append(text)
        self._length += len(text)
        # At fixed lengths, so that what is sent does not depend on how the text was chunked.
        while self._length >= self._next_reading:
            self._pieces = ["".join(self._pieces)]
            self._send_settled(self._read_marked(self._pieces[0][: self._next_reading]), out)
            self._next_reading += max(self._next_reading // _STEPS_PER_LENGTH, _MIN_STEP)

    def finish(self, calls: Sequence[ToolCall], out: Parsed) -> None:
        """Sends what the client does not yet have of these whole calls."""
        for call in calls[self._finished :]:
            sent, self._open = self._open, None
            if sent and sent.name == call.name:
                out.add_call(replace(sent, arguments=_rest(sent.arguments, call.arguments), is_first=False))
            else:
                out.add_call(call)
            self._finished += 1

    def _send_settled(self, calls: Sequence[ToolCall], out: Parsed) -> None:
        if len(calls) <= self._finished or len(settled := self._settled(calls[-1])) < MIN_STREAMED_CHARACTERS:
            return
        self.finish(calls[:-1], out)
        sent = self._open or replace(calls[-1], arguments="")
        if len(settled) > len(sent.arguments) and settled.startswith(sent.arguments):
            new = settled[len(sent.arguments) :]
            out.add_call(replace(sent, arguments=new, is_first=self._open is None, is_last=False))
            self._open = replace(sent, arguments=settled)

    def _settled(self, call: ToolCall) -> str:
        """The start of its arguments' JSON that later text cannot change. It ends inside a string."""
        arguments = load_json(call.arguments)
        key, value = next(reversed(arguments.items()), ("", None))
        if isinstance(value, str) and MARK in value:
            text = value.rpartition(MARK)[0]
            if self._value_ends:
                ends = (text.find(end, max(len(text) - _MAX_SEPARATOR, 0)) for end in self._value_ends)
                text = text[: min((at for at in ends if at >= 0), default=None)].rstrip()
            is_text = types_of(schema_of_argument(self._tools[call.name], key)) == {"string"}
            if _MAY_NOT_STAY_TEXT.match(text) and (not is_text or text.startswith("<![")):
                return ""
            call = make_call(call.name, arguments | {key: text + MARK})
        return call.arguments.rpartition(MARK)[0]


def _rest(sent: str, whole: str) -> str:
    if whole.startswith(sent):
        return whole[len(sent) :]
    # The model wrote a key twice. So does the stream, and a JSON reader keeps the later value.
    return f"{marked_json(sent).rpartition(MARK)[2][:-1]}, {whole[1:]}"
