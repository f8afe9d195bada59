"""A small HTTP/1.1 client for engines. A general one costs the router more for each request than all else it does."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import cast

import httptools

from corral.domain.address import Address
from corral.engines.base import BadAnswer, NotDelivered, TransportError
from corral.engines.http_witness import Witness
from corral.engines.sockets import connect

# Shorter than the 5 s after which uvicorn, and so most engines, close an idle connection.
_KEEP_ALIVE_SECS = 4
_MOST_UNREAD_BYTES = 64 << 10
_MOST_HEAD_BYTES = 64 << 10
# Half of a probe's default timeout.
_HEDGE_SECS = 1.5


class _ClosedUnanswered(TransportError):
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

    def _more(self) -> "asyncio.Future[None]":
        if self._failure:
            raise self._failure
        self._waiter = self._loop.create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _fail(self, message: str) -> None:
        self.fail(TransportError(message))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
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
            if self._head_bytes > _MOST_HEAD_BYTES:
                self._fail("its answer's headers are too long")
        elif len(self._unread) > _MOST_UNREAD_BYTES and not self._is_paused and self.is_open:
            self._is_paused = self.was_paused = True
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


class _Origin:
    """The connections to one scheme, host and port."""

    def __init__(self, address: Address) -> None:
        self._address = address
        # Apart, so that an origin that gets only probes needs no witness.
        self._idle_watched: deque[Response] = deque()
        self._idle_unwatched: deque[Response] = deque()
        self._witness: Witness | None = None
        self._is_closed = False

    async def request(self, head: bytes, body: bytes, ping: bytes | None) -> Response:
        idle, closed = self._idle_watched if ping else self._idle_unwatched, None
        while idle:
            response = idle.pop()
            if response.is_open and time.monotonic() - response.idle_since < _KEEP_ALIVE_SECS:
                try:
                    if not ping:
                        return await self._send_hedged(response, head, body)
                    await response.send(head, body)
                    return response
                except _ClosedUnanswered as error:  # the engine may have closed it just as it was picked
                    closed = error
                    break
            response.close()
        try:
            return await self._send_anew(head, body, ping)
        except NotDelivered as error:
            # Then the engine may have died of the request.
            raise TransportError(f"{closed.message}; {error.message}") if closed else error from None

    def close_idle(self, before: float = math.inf) -> None:
        for idle in (self._idle_watched, self._idle_unwatched):
            while idle and idle[0].idle_since < before:
                idle.popleft().close()

    def close(self) -> None:
        self._is_closed = True
        self.close_idle()
        if self._witness:
            self._witness.close()

    async def _connect(self, idle: deque[Response]) -> Response:
        return await connect(lambda: Response(idle), self._address)

    async def _send_anew(self, head: bytes, body: bytes, ping: bytes | None) -> Response:
        response = await self._connect(self._idle_watched if ping else self._idle_unwatched)
        if ping:
            self._watch(ping, response)
            try:
                await asyncio.sleep(0)  # the witness goes first, so that a request that arrives is already watched
            except BaseException:
                response.close()
                raise
        await response.send(head, body)
        return response

    def _watch(self, ping: bytes, response: Response) -> None:
        if self._is_closed or not response.is_open:
            return
        if not (self._witness and self._witness.takes_more):
            self._witness = Witness(partial(self._connect, self._idle_unwatched), ping, partial(self._watch, ping))
        self._witness.watch(response)

    async def _send_hedged(self, kept: Response, head: bytes, body: bytes) -> Response:
        """If the kept connection is slow to answer, a new one is asked too, and the first answer counts."""
        try:
            kept.write(head, body)
            with suppress(TimeoutError):
                async with asyncio.timeout(_HEDGE_SECS):
                    await kept.read_head()
                return kept
            self.close_idle()
            return await self._race(kept, head, body)
        except BaseException:
            kept.close()
            self.close_idle()
            raise

    async def _race(self, kept: Response, head: bytes, body: bytes) -> Response:
        old, new = asyncio.create_task(kept.read_head()), asyncio.create_task(self._send_anew(head, body, None))
        winner = kept
        try:
            await asyncio.wait([old, new], return_when=asyncio.FIRST_COMPLETED)
            if _has_succeeded(new):
                winner = new.result()
                kept.close()
            else:
                await old
            return winner
        finally:
            if _has_succeeded(new) and winner is kept:
                new.result().close()
            old.cancel()
            new.cancel()


def _has_succeeded(task: asyncio.Task[Response]) -> bool:
    return task.done() and not task.cancelled() and task.exception() is None


class Connections:
    """The connections to every engine."""

    def __init__(self) -> None:
        self._origins: dict[tuple[str | None, str, int], _Origin] = {}
        self._sweep: asyncio.TimerHandle | None = None

    async def request(self, address: Address, head: bytes, body: bytes, ping: bytes | None = None) -> Response:
        """The caller must release the response.

        `ping` is a cheap request, with which a witness finds out if the connection dies. A request without one must be
        safe to send twice, and have a deadline.
        """
        key = address.scheme, address.host, address.port
        if not (origin := self._origins.get(key)):
            origin = self._origins[key] = _Origin(address)
            if self._sweep is None:
                self._close_stale()
        return await origin.request(head, body, ping)

    def close(self) -> None:
        if self._sweep:
            self._sweep.cancel()
        for origin in self._origins.values():
            origin.close()

    def _close_stale(self) -> None:
        oldest = time.monotonic() - _KEEP_ALIVE_SECS
        for origin in self._origins.values():
            origin.close_idle(oldest)
        self._sweep = asyncio.get_running_loop().call_later(_KEEP_ALIVE_SECS, self._close_stale)
