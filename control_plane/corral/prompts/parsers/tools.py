"""Finding tool calls in text. A call is emitted only once complete, since a malformed one is returned as text."""

from collections.abc import Callable, Collection, Sequence

from corral.prompts.parsers.base import Parsed, ToolCall, Trimmer
from corral.prompts.parsers.tool_formats import Syntax, ToolFormat
from corral.prompts.stops import StopMatcher

_BRACKETS = ("{", "[")
_BETWEEN_CALLS = " \t\r\n;,"


def known_calls(read: Callable[[str], list[ToolCall]], text: str, tools: Collection[str]) -> list[ToolCall]:
    """Empty unless all of the text is calls to these tools."""
    try:
        calls = read(text)
    except ValueError:
        return []
    return calls if all(call.name in tools for call in calls) else []


class ToolParser:
    def __init__(self, tool_format: ToolFormat, tools: Collection[str]) -> None:
        self._tools = tools
        self._syntaxes = {syntax.opener: syntax for syntax in tool_format.syntaxes}
        self._prefixes = {syntax.opener: syntax.prefixes(tools) for syntax in tool_format.syntaxes if syntax.prefixes}
        self._openers = StopMatcher(self._syntaxes)
        self._trimmer = Trimmer(at_start=False)
        self._block: _Block | None = None
        self._is_after_call = False

    def push(self, text: str, out: Parsed) -> None:
        while text:
            text = self._read_block(self._block, text, out) if self._block else self._read_text(text, out)

    def finish(self, out: Parsed) -> None:
        # Models often leave the closer out.
        while self._block:
            self.push(self._end_block(self._block, out), out)
        self._add_text(self._openers.flush(), out)
        if not self._is_after_call:
            out.text += self._trimmer.flush()

    def _read_text(self, text: str, out: Parsed) -> str:
        before, opener, rest = self._openers.push(text)
        self._add_text(before, out)
        if opener is None:
            return ""
        self._block = _Block(self._syntaxes[opener], self._prefixes.get(opener))
        return opener + rest if opener in _BRACKETS else rest

    def _read_block(self, block: "_Block", text: str, out: Parsed) -> str:
        for index, character in enumerate(text):
            if block.ends_with(character):
                return self._end_block(block, out) + text[index + 1 :]
        return ""

    def _end_block(self, block: "_Block", out: Parsed) -> str:
        """Returns the text to parse again, if the block turned out not to be a call."""
        self._block = None
        syntax, body = block.syntax, "".join(block.characters)
        written = body if syntax.opener in _BRACKETS else syntax.opener + body
        if block.prefixes is not None:
            self._add_text(syntax.opener, out)
            return written.removeprefix(syntax.opener)
        if calls := known_calls(syntax.read, body.removesuffix(syntax.closer or ""), self._tools):
            out.calls += calls
            self._is_after_call = True
        else:
            self._add_text(written, out)
        return ""

    def _add_text(self, text: str, out: Parsed) -> None:
        if self._is_after_call:
            text = text.lstrip(_BETWEEN_CALLS)
            self._is_after_call = not text
        out.text += self._trimmer.push(text)


class _Block:
    """The text from an opener to the end of its calls."""

    def __init__(self, syntax: Syntax, prefixes: Sequence[str] | None) -> None:
        self.syntax = syntax
        self.characters: list[str] = []
        #: The prefixes that the block may still match. None once one has matched.
        self.prefixes = prefixes
        self._start = ""
        self._quote = ""
        self._is_escaped = False
        self._depth = 0
        #: Whether a `{` or `(` has opened, so that the `]` of Mistral's `[ARGS]` does not end the block.
        self._has_object = False

    def ends_with(self, character: str) -> bool:
        self.characters.append(character)
        if self.prefixes is not None and not character.isspace():
            self._start += character
            matching = [prefix for prefix in self.prefixes if prefix.startswith(self._start)]
            self.prefixes = None if self._start in matching else matching
            if self.prefixes == []:
                return True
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


class ConstrainedCallsParser:
    """For a response that constrained decoding has limited to tool calls."""

    def __init__(self, read: Callable[[str], list[ToolCall]], tools: Collection[str]) -> None:
        self._read = read
        self._tools = tools
        self._parts: list[str] = []

    def push(self, text: str, out: Parsed) -> None:
        self._parts.append(text)

    def finish(self, out: Parsed) -> None:
        text = "".join(self._parts)
        calls = known_calls(self._read, text, self._tools) if text.strip() else []
        out.calls += calls
        out.text += "" if calls else text
