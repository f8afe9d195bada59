"""Reasoning between two tags, at the start of a response."""

from corral.prompts.parsers.base import Parsed, Parser, Trimmer
from corral.prompts.parsers.tools import ToolParser
from corral.prompts.stops import StopMatcher


class ThinkParser:
    """Hands what follows the reasoning to another parser. `is_open` says that the prompt has opened the tag."""

    def __init__(self, tags: tuple[str, str], inner: Parser, *, is_open: bool) -> None:
        self._opener = tags[0]
        self._closer = StopMatcher([tags[1]])
        self._inner = inner
        self._is_open = is_open
        self._spaces: list[str] = []
        self._start = ""
        # A call that begins inside the thought ends it.
        self._thought: Parser = inner.for_thought(tags[1]) if isinstance(inner, ToolParser) else _PlainThought()
        self._read = self._read_start

    def push(self, text: str, out: Parsed) -> None:
        self._read(text, out)

    def finish(self, out: Parsed) -> None:
        if self._read == self._read_start:
            self._continue_without_tag(out)
        if self._read == self._read_reasoning:
            self._thought.push(self._closer.flush(), out)
            self._thought.finish(out)
        self._inner.finish(out)

    def _read_start(self, text: str, out: Parsed) -> None:
        if not self._start:
            trimmed = text.lstrip()
            self._spaces.append(text[: len(text) - len(trimmed)])
            text = trimmed
        self._start += text
        if self._start.startswith(self._opener):
            self._read = self._read_reasoning
            self._read(self._start.removeprefix(self._opener), out)
        elif not self._opener.startswith(self._start):
            self._continue_without_tag(out)

    def _continue_without_tag(self, out: Parsed) -> None:
        self._read = self._read_reasoning if self._is_open else self._inner.push
        self._read("".join(self._spaces) + self._start, out)

    def _read_reasoning(self, text: str, out: Parsed) -> None:
        while True:
            reasoning, closer, text = self._closer.push(text)
            self._thought.push(reasoning, out)
            if not closer:
                return
            if not (isinstance(self._thought, ToolParser) and self._thought.is_in_value):
                break
            self._thought.push(closer, out)
        self._thought.finish(out)
        self._read = self._skip_gap
        self._read(text, out)

    def _skip_gap(self, text: str, out: Parsed) -> None:
        if text := text.lstrip():
            self._read = self._inner.push
            self._read(text, out)


class _PlainThought:
    def __init__(self) -> None:
        self._trimmer = Trimmer(at_start=True)

    def push(self, text: str, out: Parsed) -> None:
        out.reasoning += self._trimmer.push(text)

    def finish(self, out: Parsed) -> None:
        pass
