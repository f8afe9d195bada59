"""Removing what some models write around their plain text, such as `<|START_RESPONSE|>`."""

import re
from collections.abc import Sequence

from corral.prompts.parsers.base import Parsed, Parser
from corral.prompts.parsers.grammar import TAG
from corral.prompts.stops import StopMatcher


class Unwrapped:
    """Filters another parser's text, and not its input, since a call may contain the same tags."""

    def __init__(self, wrappers: Sequence[str], inner: Parser) -> None:
        self._wrappers = StopMatcher(wrappers)
        self._inner = inner
        self._has_text = False

    def push(self, text: str, out: Parsed) -> None:
        earlier, out.text = out.text, ""
        self._inner.push(text, out)
        out.text = earlier + self._filter(out.text)

    def finish(self, out: Parsed) -> None:
        earlier, out.text = out.text, ""
        self._inner.finish(out)
        out.text = earlier + self._filter(out.text)
        # The engine stops at the end token, which may stand in the middle of the last wrapper.
        if not re.match(TAG, rest := self._wrappers.flush()):
            out.text += rest

    def _filter(self, text: str) -> str:
        kept = []
        while text:
            before, _, text = self._wrappers.push(text)
            kept.append(before if self._has_text else before.lstrip())
            self._has_text |= bool(kept[-1])
        return "".join(kept)
