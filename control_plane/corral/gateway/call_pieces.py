"""Putting the pieces of an HTTP worker's streamed tool calls in order. Engines number and cut them in many ways."""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field

from corral.prompts.parsers.base import Parsed, ToolCall, load_json, new_call_id
from corral.prompts.parsers.call_stream import MIN_STREAMED_CHARACTERS


@dataclass
class _Call:
    id: str
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    length: int = 0
    #: How many of the pieces have been passed on.
    sent: int = 0
    is_closed: bool = False

    @property
    def is_whole(self) -> bool:
        with suppress(ValueError):
            return isinstance(load_json("".join(self.pieces)), dict)
        return False

    def is_followed_by(self, name: str, call_id: str | None, arguments: str) -> bool:
        """Some engines give all calls one index or one id, and some repeat the name, or a new id, in every piece."""
        if self.name and name != self.name:
            return True
        has_new_id = bool(call_id) and call_id != self.id
        return (arguments.lstrip().startswith("{") or (has_new_id and not arguments)) and self.is_whole

    def take(self, *, is_last: bool) -> ToolCall:
        piece = ToolCall(self.name, "".join(self.pieces[self.sent :]), self.id, not self.sent, is_last)
        self.sent = len(self.pieces)
        return piece


class CallPieces:
    """One call is passed on at a time, and the others wait."""

    def __init__(self) -> None:
        self._waiting: deque[_Call] = deque()
        self._by_index: dict[int | None, _Call] = {}

    @property
    def is_streaming(self) -> bool:
        return bool(self._waiting and self._waiting[0].sent)

    def add(self, index: int | None, call_id: str | None, name: str | None, arguments: str) -> None:
        call = self._by_index.get(index)
        if call and name and name != call.name and index is not None and not (call_id or call.pieces):
            call.name += name  # a name may come in pieces too
        elif call is None or (name and call.is_followed_by(name, call_id, arguments)):
            call = self._by_index[index] = self._by_index[None] = _Call(call_id or new_call_id())
            self._waiting.append(call)
            self._close_whole_calls()
        call.name = call.name or name or ""
        if arguments:
            call.pieces.append(arguments)
            call.length += len(arguments)

    def pass_on(self, out: Parsed) -> None:
        while self._waiting and self._waiting[0].is_closed:
            out.add_call(self._waiting.popleft().take(is_last=True))
        call = self._waiting[0] if self._waiting else None
        if call and call.name and call.length >= MIN_STREAMED_CHARACTERS and call.sent < len(call.pieces):
            out.add_call(call.take(is_last=False))

    def finish(self, out: Parsed) -> None:
        while self._waiting:
            call = self._waiting.popleft()
            out.add_call(call.take(is_last=not call.sent or call.is_whole))

    def _close_whole_calls(self) -> None:
        """A later call has begun, but an engine may still go back to an earlier one that is not whole."""
        if len(self._waiting) > 1:
            self._waiting[-2].is_closed = self._waiting[-2].is_whole
