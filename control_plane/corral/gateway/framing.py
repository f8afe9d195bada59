"""Following an engine's event stream without parsing it."""

import re

from corral.engines.base import EngineError

_MAX_EVENT_BYTES = 16 << 20
_BOUNDARIES = (b"\n\n", b"\n\r\n")
# Quotes inside JSON strings are escaped, so generated text cannot match either of these.
_FINISH = re.compile(rb'"finish_reason"\s*:\s*"[^"]')
_DONE = re.compile(rb"^data: ?\[DONE\]\r?$", re.MULTILINE)


class EventFramer:
    """Passes on whole events only, so that an error event can follow at any moment."""

    def __init__(self, choices: int) -> None:
        self.saw_done = False
        self._unfinished = max(choices, 1)
        self._partial = bytearray()

    @property
    def is_complete(self) -> bool:
        # Some engines never send [DONE].
        return self.saw_done or self._unfinished <= 0

    def push(self, chunk: bytes) -> bytes:
        if not self._partial and chunk.endswith(b"\n\n"):
            return self._noted(chunk)
        searched = max(len(self._partial) - 2, 0)
        self._partial += chunk
        ends = [at + len(mark) for mark in _BOUNDARIES if (at := self._partial.rfind(mark, searched)) >= 0]
        end = max(ends, default=0)
        events = bytes(self._partial[:end])
        del self._partial[:end]
        if len(self._partial) > _MAX_EVENT_BYTES:
            raise EngineError(f"it sent an event larger than {_MAX_EVENT_BYTES >> 20} MiB")
        return self._noted(events)

    def flush(self) -> bytes:
        """What came after the last whole event. Anything but a [DONE] there may be cut short."""
        rest = bytes(self._partial)
        if _DONE.search(rest):
            self.saw_done = True
        elif rest.strip() and not self.saw_done:
            self._unfinished = 1
        return rest

    def _noted(self, events: bytes) -> bytes:
        self._unfinished -= len(_FINISH.findall(events))
        if b"[DONE]" in events and _DONE.search(events):
            self.saw_done = True
        return events
