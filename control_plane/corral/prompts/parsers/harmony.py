"""gpt-oss's format: a run of messages, each with a header that names its channel and recipient."""

import re
from collections.abc import Mapping

from corral.prompts.parsers.base import Parsed, Parser, make_call
from corral.prompts.parsers.tools import ConstrainedCallsParser
from corral.prompts.parsers.values import Schema
from corral.prompts.stops import StopMatcher

FINAL_HEADER = "<|channel|>final<|message|>"
#: The model's turn ends with either.
TURN_ENDS = ("<|return|>", "<|call|>")
_BODY_ENDS = ("<|end|>", *TURN_ENDS)
MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", *_BODY_ENDS)

_HEADER_STARTS = ("<|start|>", "<|channel|>", "to=")
_CHANNEL = re.compile(r"<\|channel\|>\s*(\w+?)(?:\b|to=)")
_RECIPIENT = re.compile(r"to=([^\s<]+)")


class HarmonyParser:
    def __init__(self, tools: Mapping[str, Schema], *, in_body: bool, streams: bool = False) -> None:
        self._tools, self._streams = tools, streams
        self._header_end = StopMatcher(["<|message|>"])
        self._body_end = StopMatcher(_BODY_ENDS)
        self._header: list[str] | None = None if in_body else []
        #: A message's first characters, held until they show whether it has a header.
        self._start = ""
        self._channel = "final"
        #: Set in a message to a tool.
        self._call: Parser | None = None

    def push(self, text: str, out: Parsed) -> None:
        while text:
            text = self._read_body(text, out) if self._header is None else self._read_header(self._header, text)

    def finish(self, out: Parsed) -> None:
        if self._header is None:
            self._add(self._body_end.flush(), out)
            self._end_message(out)
        elif not self._start.startswith(_HEADER_STARTS):
            out.text += self._start

    def _read_header(self, header: list[str], text: str) -> str:
        if not self._start.startswith(_HEADER_STARTS):
            text = self._start = self._start + text if self._start else text.lstrip()
            if not text.startswith(_HEADER_STARTS):
                if any(start.startswith(text) for start in _HEADER_STARTS):
                    return ""
                self._begin_body("")
                return text
        part, end, rest = self._header_end.push(text)
        header.append(part)
        if end:
            self._begin_body("".join(header))
        return rest

    def _begin_body(self, header: str) -> None:
        channel, recipient = _CHANNEL.search(header), _RECIPIENT.search(header)
        self._channel = channel[1] if channel else "final"
        if recipient:
            name = recipient[1].removeprefix("functions.")
            self._call = ConstrainedCallsParser(
                lambda text: [make_call(name, text)], self._tools, streams=self._streams
            )
        self._header = None

    def _read_body(self, text: str, out: Parsed) -> str:
        part, end, rest = self._body_end.push(text)
        self._add(part, out)
        if end:
            self._end_message(out)
        return rest

    def _add(self, text: str, out: Parsed) -> None:
        if self._call:
            self._call.push(text, out)
        elif self._channel == "analysis":
            out.reasoning += text
        else:
            out.text += text

    def _end_message(self, out: Parsed) -> None:
        if self._call:
            self._call.finish(out)
        self._header, self._start, self._call = [], "", None
