"""Finding tool calls in text. What proves not to be a whole call is returned as text."""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial

from corral.prompts.parsers.base import Parsed, ToolCall, Trimmer, load_json, make_call
from corral.prompts.parsers.call_stream import CallStream, marked_json
from corral.prompts.parsers.tool_formats import Syntax, ToolFormat, read_json
from corral.prompts.parsers.values import Schema, schema_of_argument, with_schema_type
from corral.prompts.stops import StopMatcher

_BRACKETS = ("{", "[")
_BETWEEN_CALLS = " \t\r\n;,"
_LIST_SEPARATOR = re.compile(r"\s*[\[,]\s*")
_MAX_READS = 8


def known_calls(read: Callable[[str], list[ToolCall]], text: str, tools: Collection[str]) -> list[ToolCall]:
    """Empty unless all of the text is calls to these tools."""
    try:
        calls = read(text)
    except ValueError:
        return []
    return calls if all(call.name in tools for call in calls) else []


class ToolParser:
    def __init__(
        self, tool_format: ToolFormat, tools: Mapping[str, Schema], *, streams: bool = False, thought_end: str = ""
    ) -> None:
        """With `streams`, a long call comes in pieces. With `thought_end`, the text before a call is reasoning."""
        self._streams, self._thought_end, in_thought = streams, thought_end, bool(thought_end)
        self._format, self._tools, self._is_in_thought = tool_format, tools, in_thought
        # Bare JSON in a thought is the model's draft, and not its call.
        syntaxes = [s for s in tool_format.syntaxes if not (in_thought and s.opener in (*_BRACKETS, "```json"))]
        self._syntaxes = {syntax.opener: syntax for syntax in syntaxes}
        self._prefixes = {syntax.opener: syntax.prefixes(list(tools)) for syntax in syntaxes if syntax.prefixes}
        self._openers = StopMatcher(self._syntaxes)
        self._trimmer = Trimmer(at_start=in_thought)
        self._block: _Block | None = None
        self._calls = CallStream(lambda text: (), tools)
        self._is_after_call = False

    def for_thought(self, closer: str) -> "ToolParser":
        return ToolParser(self._format, self._tools, streams=self._streams, thought_end=closer)

    @property
    def is_in_value(self) -> bool:
        """Whether what comes next may be part of an argument, even if it looks like the thought's end."""
        return self._block is not None and self._block.prefixes is None and self._block.may_be_in_value

    def push(self, text: str, out: Parsed) -> None:
        while text:
            text = self._read_block(self._block, text, out) if self._block else self._read_text(text, out)

    def finish(self, out: Parsed) -> None:
        # Models often leave the closer out.
        while self._block:
            self.push(self._end_block(self._block, out), out)
        self._add_text(self._openers.flush(), out)
        if not (self._is_after_call or self._is_in_thought):
            out.text += self._trimmer.flush()

    def _read_text(self, text: str, out: Parsed) -> str:
        before, opener, rest = self._openers.push(text)
        self._add_text(before, out)
        if opener is None:
            return ""
        syntax, prefixes = self._syntaxes[opener], self._prefixes.get(opener)
        self._block = _GrammarBlock(syntax, prefixes, self._tools) if syntax.grammar else _Block(syntax, prefixes)
        value_ends = syntax.grammar.value_ends if syntax.grammar else ""
        self._calls = CallStream(partial(self._read_marked, syntax), self._tools, value_ends)
        return opener + rest if opener in _BRACKETS else rest

    def _read_block(self, block: "_Block", text: str, out: Parsed) -> str:
        end = next((index + 1 for index, character in enumerate(text) if block.ends_with(character)), None)
        if self._streams:
            self._calls.push(text[:end], out)
        return "" if end is None else self._end_block(block, out) + text[end:]

    def _read_marked(self, syntax: Syntax, body: str) -> list[ToolCall]:
        if syntax.grammar:
            opener = "" if syntax.opener in _BRACKETS else syntax.opener
            calls = syntax.grammar.read(syntax.grammar.marked(opener + body), self._tools)[0]
        else:
            calls = known_calls(syntax.read, marked_json(body, syntax.quotes), self._tools)
        return [*map(self._with_schema_types, calls)]

    def _end_block(self, block: "_Block", out: Parsed) -> str:
        """Returns the text to parse again, if the block turned out not to be a call or went past its calls."""
        self._block = None
        syntax, written = block.syntax, block.written()
        if block.prefixes is not None:
            self._add_text(syntax.opener, out)
            return written.removeprefix(syntax.opener)
        if syntax.grammar:
            calls, end = syntax.grammar.read(written, self._tools)
        else:
            body = "".join(block.characters).removesuffix(syntax.closer or "")
            calls, end = known_calls(syntax.read, body, self._tools), len(written)
        if not calls and self._is_in_thought and self._thought_end in written:
            draft, _, answer = written.partition(self._thought_end)
            self._add_text(draft, out)
            self._trimmer, self._is_in_thought = Trimmer(at_start=True), False
            return answer
        if not calls:
            self._add_text(written, out)
            return ""
        self._calls.finish([*map(self._with_schema_types, calls)], out)
        if self._is_in_thought:
            self._trimmer.flush()
        self._is_after_call, self._is_in_thought = True, False
        rest = written[end:]
        return rest.lstrip().removeprefix(self._thought_end) if self._thought_end else rest

    def _with_schema_types(self, call: ToolCall) -> ToolCall:
        given, parameters = load_json(call.arguments), self._tools[call.name]
        typed = {name: with_schema_type(value, schema_of_argument(parameters, name)) for name, value in given.items()}
        return call if typed == given else make_call(call.name, typed)

    def _add_text(self, text: str, out: Parsed) -> None:
        if self._is_after_call:
            text = text.lstrip(_BETWEEN_CALLS)
            self._is_after_call = not text
        if self._is_in_thought:
            out.reasoning += self._trimmer.push(text)
        else:
            out.text += self._trimmer.push(text)


class _Block:
    """The text from an opener to the end of its calls."""

    def __init__(self, syntax: Syntax, prefixes: Sequence[str] | None) -> None:
        self.syntax = syntax
        self.characters: list[str] = []
        #: The prefixes that the block may still match. None once one has matched.
        self.prefixes = None if prefixes and "" in prefixes else prefixes
        self._start = ""
        self._quote = ""
        self._is_escaped = False
        self._depth = 0
        #: Whether a `{` or `(` has opened, so that the `]` of Mistral's `[ARGS]` does not end the block.
        self._has_object = False

    @property
    def may_be_in_value(self) -> bool:
        return bool(self._quote or self.syntax.grammar)

    def written(self) -> str:
        return ("" if self.syntax.opener in _BRACKETS else self.syntax.opener) + "".join(self.characters)

    def ends_with(self, character: str) -> bool:
        self.characters.append(character)
        if self.prefixes is not None and not character.isspace():
            self._start += character
            matching = [prefix for prefix in self.prefixes if prefix.startswith(self._start)]
            self.prefixes = None if self._start in matching else matching
            if self.prefixes == []:
                return True
        return self._closes(character)

    def _closes(self, character: str) -> bool:
        if self._quote:
            if character == self._quote and not self._is_escaped:
                self._quote = ""
            self._is_escaped = character == "\\" and not self._is_escaped
        elif character in self.syntax.quotes:
            self._quote = character
        elif closer := self.syntax.closer:
            return character == closer[-1] and "".join(self.characters[-len(closer) :]) == closer
        elif character in "{[(":
            self._depth += 1
            self._has_object |= character != "["
        elif character in "}])":
            self._depth -= 1
            return self._depth <= 0 and self._has_object
        return False


class _GrammarBlock(_Block):
    """Its values may have no quotes, so only reading it tells whether a closer is the end or part of a value."""

    def __init__(self, syntax: Syntax, prefixes: Sequence[str] | None, tools: Mapping[str, Schema]) -> None:
        super().__init__(syntax, prefixes)
        self._tools = tools
        self._characters_read = 0

    def _closes(self, character: str) -> bool:
        closer, length = self.syntax.closer, len(self.characters)
        if not (closer and self.syntax.grammar and character == closer[-1]) or self.prefixes is not None:
            return False
        # Bounded, or a value full of closers would take quadratic time. The calls are then read a little later.
        if "".join(self.characters[-len(closer) :]) != closer or self._characters_read > _MAX_READS * length:
            return False
        self._characters_read += length
        return self.syntax.grammar.is_whole(self.written(), self._tools)


class ConstrainedCallsParser:
    """For text that is all calls, in JSON, as constrained decoding makes it."""

    def __init__(self, read: Callable[[str], list[ToolCall]], tools: Mapping[str, Schema], *, streams: bool) -> None:
        self._read, self._tools, self._streams = read, tools, streams
        self._pieces: list[str] = []
        self._calls = CallStream(lambda text: self._known(marked_json(text)), tools)

    def push(self, text: str, out: Parsed) -> None:
        self._pieces.append(text)
        if self._streams:
            self._calls.push(text, out)

    def finish(self, out: Parsed) -> None:
        calls = self._known(text := "".join(self._pieces))
        self._calls.finish(calls, out)
        out.text += "" if calls else text

    def _known(self, text: str) -> list[ToolCall]:
        return known_calls(self._read, text, self._tools) if text.strip() else []


def read_whole_calls(text: str) -> list[ToolCall]:
    """From a JSON list of calls, which may be cut short."""
    calls, at = list[ToolCall](), 0
    with suppress(ValueError, RecursionError):
        while separator := _LIST_SEPARATOR.match(text, at):
            _, at = json.JSONDecoder().raw_decode(text, separator.end())
            calls += read_json(text[separator.end() : at])
    return calls
