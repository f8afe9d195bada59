"""One HTTP/1.1 connection. A general client would cost more CPU time than all else that the router does."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import cast

import httptools

from corral.domain.engine_errors import BadResponse, TransportError
from corral.transport import tls
from corral.transport.waiter import Handler, Waiter

_MAX_UNREAD_BYTES = 64 << 10
_MAX_HEAD_BYTES = 64 << 10


class ClosedUnanswered(TransportError):
    pass


class Response(asyncio.Protocol):
    """One connection, and the response that is coming on it. `release` hands it on to the next request."""

    _transport: asyncio.Transport

    def __init__(self, idle: "deque[Response]") -> None:
        self.status = 0
        #: With lower-case names.
        self.headers: list[tuple[bytes, bytes]] = []
        self.opened_at = self.idle_since = 0.0
        #: When a request last went out, or something came.
        self.active_at = 0.0
        self.is_idle = False
        #: Whether reading has had to wait for the client, during this response.
        self.was_paused = False
        self.on_close: Callable[[Response], None] | None = None
        self._idle = idle
        self._parser = httptools.HttpResponseParser(self)
        self._waiter = Waiter(asyncio.get_running_loop())
        self._unread = b""
        self._head_bytes = 0
        self._is_complete = True
        self._is_reusable = self._is_paused = self._is_tls = False
        self._failure: TransportError | None = None

    @property
    def is_open(self) -> bool:
        return self._failure is None and not self._transport.is_closing()

    @property
    def is_waiting(self) -> bool:
        return not (self._is_complete or self._is_paused)

    @property
    def is_reusable(self) -> bool:
        # An engine may answer before it has read the request.
        return self._is_complete and self._is_reusable and not (self._unread or self._transport.get_write_buffer_size())

    def header(self, name: bytes) -> bytes:
        for found, value in self.headers:
            if found == name:
                return value
        return b""

    async def send(self, head: bytes, body: bytes) -> None:
        """Returns once the response's head has come."""
        try:
            self.write(head, body)
            await self.read_head()
        except BaseException:
            self.close()
            raise

    def write(self, head: bytes, body: bytes) -> None:
        self.status, self.headers, self._head_bytes, self._is_complete = 0, [], 0, False
        self.active_at, self.is_idle, self.was_paused = time.monotonic(), False, False
        if self.is_open:
            self._transport.writelines((head, body))

    async def read_head(self) -> None:
        while not self.status:
            await self._more()

    async def read_some(self, pass_on: Callable[[bytes], bool] | None = None) -> bytes:
        """Empty at the end. `pass_on` is offered what comes meanwhile, and what it takes is not returned."""

        def offer() -> bool:
            if self._is_complete or self._is_paused or self._failure or not (pass_on and pass_on(self._unread)):
                return False
            self._unread = b""
            return True

        while not self._unread and not self._is_complete:
            await self._more(offer)
        data, self._unread = self._unread, b""
        if self._is_paused and self.is_open:
            self._is_paused = False
            self._transport.resume_reading()
        return data

    async def read(self, limit: int) -> bytes:
        parts, size = [], 0
        while part := await self.read_some():
            parts.append(part)
            if (size := size + len(part)) > limit:
                raise BadResponse(f"its answer is larger than {limit} bytes")
        return b"".join(parts)

    def release(self) -> None:
        """Unless the response was read to its end, this closes the connection, and the engine stops its work."""
        if self.is_reusable:
            self.idle_since, self.is_idle = time.monotonic(), True
            self._idle.append(self)
        else:
            self.close()

    def close(self) -> None:
        self._transport.abort()

    def fail(self, failure: TransportError) -> None:
        self._failure, self._is_reusable = self._failure or failure, False
        self.close()

    def _more(self, handler: Handler | None = None) -> "asyncio.Future[bool]":
        if self._failure:
            raise self._failure
        return self._waiter.wait(handler)

    def _fail(self, message: str) -> None:
        self.fail(TransportError(message))

    def _unanswered(self, cause: Exception | None) -> TransportError:
        message = "it closed the connection without answering"
        if self._is_tls and not (self.status or self.idle_since):
            return tls.late_refusal(cause) or ClosedUnanswered(f"{message}; {tls.SILENT_REFUSAL_HINT}")
        return ClosedUnanswered(message)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._is_tls = transport.get_extra_info("sslcontext") is not None
        self.opened_at = time.monotonic()

    def data_received(self, data: bytes) -> None:
        self.active_at = time.monotonic()
        if self._is_complete:  # nothing was asked
            self._fail("it sent more than its answer")
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._fail(
                "its answer is garbled" if self.status else "it does not answer in HTTP/1.1; is the URL's scheme right?"
            )
        if not self.status:
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES:
                self._fail("its answer's headers are too long")
        elif len(self._unread) > _MAX_UNREAD_BYTES and not self._is_paused and self.is_open:
            self._is_paused = self.was_paused = True
            self._transport.pause_reading()
        self._waiter.offer()

    def connection_lost(self, exc: Exception | None) -> None:
        has_length = self.header(b"content-length") or self.header(b"transfer-encoding")
        if self.status and not (has_length or exc or self._failure):
            self._is_complete = True
        elif self.status or self._head_bytes:
            self._failure = self._failure or TransportError("the connection broke in the middle of its answer")
        self._failure = self._failure or self._unanswered(exc)
        self._is_reusable = False
        del self._parser  # it refers back to this
        self._waiter.wake()
        if on_close := self.on_close:
            self.on_close = None
            on_close(self)

    def on_message_begin(self) -> None:
        if self.status:
            raise ValueError("a second answer")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:
            self.headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) > 599:
            raise ValueError("no such status")
        if status >= 200:
            self.status, self._is_reusable = status, self._parser.should_keep_alive()
        else:
            self.headers = []

    def on_body(self, body: bytes) -> None:
        self._unread += body

    def on_message_complete(self) -> None:
        self._is_complete = bool(self.status)
