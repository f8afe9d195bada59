"""Following a response on its way to the client, whichever kind of worker made it."""

import re
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from msgspec import Raw, Struct

from corral.domain.errors import CorralError
from corral.gateway.apis.responses.response import event
from corral.gateway.exchange import END_OF_STREAM

#: Takes a response's id and its JSON, and says whether it was stored.
Save = Callable[[str, bytes], Awaitable[bool]]

# Quotes inside JSON strings are escaped, so generated text cannot match these.
_HAS_RESPONSE = re.compile(rb'"response"\s*:\s*\{')
_SEQUENCE_NUMBER = re.compile(rb'"sequence_number"\s*:\s*(\d{1,9})')
_DATA = re.compile(rb"^(data: ?)([^\r\n]+)", re.MULTILINE)
_MALFORMED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class _Response(Struct):
    id: str
    output: list[Raw] | None = None
    status: str | None = None


class _Event(Struct):
    type: str
    response: Raw


class Recorder:
    """Stores the response before the client has its end, so that a follow-up always finds it.

    It changes a response only to name the previous one, or to say that it could not be stored.
    """

    def __init__(self, previous_id: str | None, save: Save | None) -> None:
        self._previous_id, self._save = previous_id, save
        self._response: bytes | None = None
        self._last_events = b""

    async def whole(self, body: bytes) -> bytes:
        return await self._record(body, is_last=True)

    async def events(self, events: bytes) -> bytes:
        self._last_events = events if b"data:" in events else self._last_events
        if not _HAS_RESPONSE.search(events):
            return events
        pieces = _DATA.split(events)
        for at in range(2, len(pieces), 3):
            pieces[at] = await self._read_event(pieces[at])
        return b"".join(pieces)

    def failure(self, error: CorralError) -> bytes:
        """OpenAI's clients raise at the first event, and Codex reads the second."""
        last = int([-1, *_SEQUENCE_NUMBER.findall(self._last_events)][-1])
        cause = {"code": error.code, "message": error.message}
        events = event("error", last + 1, **cause, param=error.param, error=error.body()["error"])
        # After a keep-alive, a stream can fail before its response has begun.
        begun = self._response or msgspec.json.encode(
            {"id": f"resp_{uuid.uuid4().hex}", "object": "response", "output": []}
        )
        failed = _changed(begun, status="failed", error=cause, store=False)
        return events + event("response.failed", last + 2, response=Raw(failed)) + END_OF_STREAM

    async def _read_event(self, data: bytes) -> bytes:
        try:
            found = msgspec.json.decode(data, type=_Event)
        except _MALFORMED:
            return data
        sent = bytes(found.response)
        response = await self._record(sent, is_last=found.type in ("response.completed", "response.incomplete"))
        return data if response is sent else _changed(data, response=Raw(response))

    async def _record(self, response: bytes, *, is_last: bool) -> bytes:
        try:
            found = msgspec.json.decode(response, type=_Response)
        except _MALFORMED:
            return response
        if self._previous_id:
            response = _changed(response, previous_response_id=self._previous_id)
        self._response = response
        is_finished = is_last and found.output is not None and found.status in (None, "completed", "incomplete")
        if self._save and is_finished and not await self._save(found.id, response):
            return _changed(response, store=False)
        return response


def _changed(document: bytes, **fields: Any) -> bytes:
    return msgspec.json.encode(msgspec.json.decode(document, type=dict[str, Raw]) | fields)
