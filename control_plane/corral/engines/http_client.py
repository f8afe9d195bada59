"""A small HTTP/1.1 client for engines. A general one costs the router more for each request than all else it does."""

import asyncio
import time
from collections import deque
from typing import cast

import httptools

from corral.domain.address import Address
from corral.engines.base import BadAnswer, NotDelivered, TransportError
from corral.engines.sockets import connect

# Shorter than the 5 s after which uvicorn, and so most engines, close an idle connection.
_KEEP_ALIVE_SECS = 4
_MOST_UNREAD_BYTES = 64 << 10
_MOST_HEAD_BYTES = 64 << 10


class _ClosedUnanswered(TransportError):
    pass


class Response(asyncio.Protocol):
    """One connection, and the response that is coming on it. `release` hands it on to the next request."""

    _transport: asyncio.Transport

    def __init__(self, idle: "deque[Response]") -> None:
        self.status = 0
        #: With lower-case names.
        self.headers: list[tuple[bytes, bytes]] = []
        self.idle_since = 0.0
        self._idle = idle
        self._parser = httptools.HttpResponseParser(self)
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None
        self._unread = b""
        self._head_bytes = 0
        self._is_complete = True
        self._is_reusable = self._is_paused = False
        self._failure: TransportError | None = None

    @property
    def is_open(self) -> bool:
        return self._failure is None and not self._transport.is_closing()

    def header(self, name: bytes) -> bytes:
        for found, value in self.headers:
            if found == name:
                return value
        return b""

    async def send(self, head: bytes, body: bytes) -> None:
        """Returns once the response's head has come."""
        self.status, self.headers, self._head_bytes, self._is_complete = 0, [], 0, False
        try:
            if self.is_open:
                self._transport.writelines((head, body))
            while not self.status:
                await self._more()
        except BaseException:
            self.close()
            raise

    async def read_some(self) -> bytes:
        """Empty at the end."""
        while not self._unread and not self._is_complete:
            await self._more()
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
                raise BadAnswer(f"its answer is larger than {limit} bytes")
        return b"".join(parts)

    def release(self) -> None:
        """Unless the response was read to its end, this closes the connection, and the engine stops its work."""
        # An engine may answer before it has read the request.
        if self._is_complete and self._is_reusable and not (self._unread or self._transport.get_write_buffer_size()):
            self.idle_since = time.monotonic()
            self._idle.append(self)
        else:
            self.close()

    def close(self) -> None:
        self._transport.abort()

    def _more(self) -> "asyncio.Future[None]":
        if self._failure:
            raise self._failure
        self._waiter = self._loop.create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _fail(self, message: str) -> None:
        self._failure, self._is_reusable = self._failure or TransportError(message), False
        self.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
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
            if self._head_bytes > _MOST_HEAD_BYTES:
                self._fail("its answer's headers are too long")
        elif len(self._unread) > _MOST_UNREAD_BYTES and not self._is_paused and self.is_open:
            self._is_paused = True
            self._transport.pause_reading()
        self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        has_length = self.header(b"content-length") or self.header(b"transfer-encoding")
        if self.status and not (has_length or exc or self._failure):
            self._is_complete = True
        elif self.status or self._head_bytes:
            self._failure = self._failure or TransportError("the connection broke in the middle of its answer")
        self._failure = self._failure or _ClosedUnanswered("it closed the connection without answering")
        self._is_reusable = False
        del self._parser  # it refers back to this
        self._wake()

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


class Connections:
    """The idle connections to every engine."""

    def __init__(self) -> None:
        self._idle: dict[tuple[str | None, str, int], deque[Response]] = {}
        self._sweep: asyncio.TimerHandle | None = None

    async def request(self, address: Address, head: bytes, body: bytes) -> Response:
        """The caller must release the response."""
        origin = address.scheme, address.host, address.port
        idle, closed = self._idle.get(origin), None
        while idle:
            response = idle.pop()
            if response.is_open and time.monotonic() - response.idle_since < _KEEP_ALIVE_SECS:
                try:
                    await response.send(head, body)
                    return response
                except _ClosedUnanswered as error:  # the engine may have closed it just as it was picked
                    closed = error
                    break
            response.close()
        try:
            response = await self._connect(address, self._idle.setdefault(origin, deque()))
        except NotDelivered as error:
            # Then the engine may have died of the request.
            raise TransportError(f"{closed.message}; {error.message}") if closed else error from None
        await response.send(head, body)
        return response

    def close(self) -> None:
        if self._sweep:
            self._sweep.cancel()
        for idle in self._idle.values():
            while idle:
                idle.pop().close()

    async def _connect(self, address: Address, idle: deque[Response]) -> Response:
        if self._sweep is None:
            self._close_stale()
        return await connect(lambda: Response(idle), address)

    def _close_stale(self) -> None:
        oldest = time.monotonic() - _KEEP_ALIVE_SECS
        for idle in self._idle.values():
            while idle and idle[0].idle_since < oldest:
                idle.popleft().close()
        self._sweep = asyncio.get_running_loop().call_later(_KEEP_ALIVE_SECS, self._close_stale)
