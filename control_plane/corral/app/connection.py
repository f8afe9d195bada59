"""A client's connection: uvicorn's HTTP/1.1, with limits on what it sends and on how long it takes."""

import asyncio
import fcntl
import resource
import termios
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal, cast

import msgspec
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from corral.domain.errors import ClientLeft, CorralError, InvalidRequest, Overloaded
from corral.gateway.apis import error_format
from corral.gateway.exchange import BODY_WRITER, HOLD_HEAD, ON_DISCONNECT, REFUSAL

_MAX_HEAD_BYTES = 64 << 10
_MAX_HEADERS = 256
_MIN_BODY_BYTES_PER_SEC = 500
# The parser cannot be stopped, so it is fed this much at a time.
_SLICE_BYTES = 4096
# Tiny chunks are slow to parse, so other connections get a turn after this much.
_TURN_BYTES = 64 << 10
_CHECKS_PER_TIMEOUT = 8
_LINGER_SECS = 5
_SHUTDOWN_CHECK_SECS = 0.1
# For the database, logs and probes.
_RESERVED_FILES = 128


@dataclass(frozen=True)
class Timeouts:
    read_secs: float
    send_secs: float


class _HeldHead:
    """Stands in for a response's transport for two writes, which uvicorn makes for its head and its first bytes."""

    __slots__ = ("_cycle", "_head", "_transport")

    def __init__(self, cycle: RequestResponseCycle, transport: asyncio.Transport) -> None:
        self._cycle, self._transport, self._head = cycle, transport, b""

    def write(self, data: bytes) -> None:
        if not self._head:
            self._head = data
            return
        self._cycle.transport = self._transport
        self._transport.write(self._head + data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class Clients:
    """A server's connections, which must not use up its files."""

    def __init__(self, on_count: Callable[[int], None] = lambda count: None) -> None:
        self._on_count = on_count
        self.open: set[Connection] = set()
        #: Those with no request, and those whose request's body is still arriving. The oldest are first.
        self.idle: OrderedDict[Connection, None] = OrderedDict()
        self.uploading: OrderedDict[Connection, None] = OrderedDict()

    @property
    def room(self) -> int:
        return _max_connections() - len(self.open)

    def admit(self, connection: "Connection") -> bool:
        """At the limit, another is closed for it. False if all are being answered."""
        limit = _max_connections()
        while len(self.open) >= limit and (oldest := self._oldest_waiting()):
            self.forget(oldest)
            oldest.transport.abort()
        self.open.add(connection)
        self.idle[connection] = None
        self._on_count(len(self.open))
        return len(self.open) <= limit

    def forget(self, connection: "Connection") -> None:
        self.open.discard(connection)
        self._on_count(len(self.open))
        self.idle.pop(connection, None)
        self.uploading.pop(connection, None)

    def _oldest_waiting(self) -> "Connection | None":
        # The end of a response may not have been sent yet.
        waiting = chain(self.idle, self.uploading)
        return next((one for one in waiting if not one.count_unsent_bytes()), None)


def _max_connections() -> int:
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    # Each may need another to a worker.
    return max(files - _RESERVED_FILES, files // 2) // 2


class _Flow(FlowControl):
    """uvicorn resumes reading whenever the application asks for input, however much is waiting."""

    has_backlog = False

    def resume_reading(self) -> None:
        if not self.has_backlog:
            super().resume_reading()


class Connection(HttpToolsProtocol):
    """Time is counted in periodic checks, so a request sets no timer, and a stall of our own cuts no client."""

    flow: _Flow

    def __init__(self, *arguments: Any, timeouts: Timeouts, clients: Clients, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._timeouts = timeouts
        self._clients = clients
        self._check_secs = min(timeouts.read_secs, timeouts.send_secs) / _CHECKS_PER_TIMEOUT
        self._expecting: Literal["head", "body"] | None = "head"
        self._secs_left = timeouts.read_secs
        #: Of a head, or of what stands between a body's chunks.
        self._head_bytes = 0
        self._unparsed = b""
        self._is_refused = False
        #: The request that is being answered. `cycle` is the last one parsed, which may be pipelined behind it.
        self._running: RequestResponseCycle | None = None
        self._unsent_bytes = 0
        self._stalled_secs = 0.0
        self._closing_checks = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _Flow(transport)
        self._timer = self.loop.call_later(self._check_secs, self._check)
        if not self._clients.admit(self):
            self._refuse(Overloaded(f"The server is at its limit of {_max_connections()} connections"))

    def connection_lost(self, exc: Exception | None) -> None:
        self._clients.forget(self)
        self._timer.cancel()
        self._unparsed = b""
        self._disconnect(self._running)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._is_refused:
            return
        if self._unparsed or self.pipeline:
            self._keep(self._unparsed + data)
        else:
            self._parse(data)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._expect_head()

    def on_headers_complete(self) -> None:
        if len(self.headers) > _MAX_HEADERS:
            self._refuse(_head_too_large(f"more than {_MAX_HEADERS} headers"))
        if self._is_refused:
            return
        super().on_headers_complete()
        scope = cast(dict[str, Any], self.scope)
        scope[HOLD_HEAD], scope[BODY_WRITER] = self._hold_head, self
        self._expecting, self._secs_left, self._head_bytes = "body", self._timeouts.read_secs, 0
        if not self.pipeline:
            self._running = self.cycle
            self._clients.idle.pop(self, None)
            self._clients.uploading[self] = None

    def on_body(self, body: bytes) -> None:
        if self._is_refused:
            return
        super().on_body(body)
        self._head_bytes = 0
        # The rest of a body that is already answered earns no more time.
        if not self.cycle.response_complete:
            self._secs_left = min(self._secs_left + len(body) / _MIN_BODY_BYTES_PER_SEC, self._timeouts.read_secs)

    def on_message_complete(self) -> None:
        if not self._is_refused:
            super().on_message_complete()
            self._expecting, self._head_bytes = None, 0
            self._clients.uploading.pop(self, None)
            self.flow.resume_reading()  # only reading shows that the client has left

    def on_response_complete(self) -> None:
        self._running = self.pipeline[-1][0] if self.pipeline else None
        super().on_response_complete()
        if self in self._clients.open:
            if self._running is None:
                self._clients.idle[self] = None
            elif self._expecting == "body" and not self.pipeline:
                self._clients.uploading[self] = None
        if self._unparsed and not self.pipeline:
            self.loop.call_soon(self._parse_backlog)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stalled_secs = 0

    def can_write_piece(self) -> bool:
        cycle = self._running
        if cycle is None or cycle.disconnected or not cycle.chunked_encoding or cycle.transport is not self.transport:
            return False
        return not (self.flow.write_paused or self.transport.is_closing())

    def write_piece(self, data: bytes) -> None:
        self.transport.write(b"%x\r\n%b\r\n" % (len(data), data))

    def _hold_head(self) -> None:
        if self._running:
            self._running.transport = cast(asyncio.Transport, _HeldHead(self._running, self.transport))

    def _expect_head(self) -> None:
        if self._expecting is None:
            self._expecting, self._secs_left = "head", self._timeouts.read_secs

    def _parse(self, data: bytes) -> None:
        # Empty lines before a request count as its head, though the parser skips them.
        self._expect_head()
        at = 0
        while at < min(len(data), _TURN_BYTES) and not self.pipeline:
            piece = data[at : at + min(_SLICE_BYTES, _MAX_HEAD_BYTES - self._head_bytes)]
            at += len(piece)
            self._head_bytes += len(piece)
            super().data_received(piece)
            if self._head_bytes >= _MAX_HEAD_BYTES:
                self._refuse(_head_too_large(f"more than {_MAX_HEAD_BYTES} bytes of URL and headers"))
            if self._is_refused or self.transport.is_closing():
                return
        if at < len(data) or self.pipeline:
            self._keep(data[at:])
            if not self.pipeline:
                self.loop.call_soon(self._parse_backlog)

    def _keep(self, unparsed: bytes) -> None:
        self._unparsed, self.flow.has_backlog = unparsed, len(unparsed) > _TURN_BYTES
        if self.flow.has_backlog:
            self.flow.pause_reading()
        elif self.pipeline:
            # Only reading shows that the client has left.
            self.flow.resume_reading()

    def _parse_backlog(self) -> None:
        if self._unparsed and not (self.pipeline or self.transport.is_closing()):
            data, self._unparsed, self.flow.has_backlog = self._unparsed, b"", False
            if len(self.cycle.body if self.cycle else b"") <= _TURN_BYTES or self._running is None:
                self.flow.resume_reading()
            self._parse(data)

    def _check(self) -> None:
        self._timer = self.loop.call_later(self._check_secs, self._check)
        if self._has_stopped_reading() or self._only_awaits_close_notify():
            self.transport.abort()
        elif self._is_refused or self.transport.is_closing():
            return
        elif self._waits_for_client():
            self._secs_left -= self._check_secs
            if self._secs_left < -self._check_secs / 2:
                self._refuse(self._too_slow())
        elif not (self._running or self.timeout_keep_alive_task):
            # uvicorn sets none after a body that ended later than its response.
            self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.transport.close)

    def _waits_for_client(self) -> bool:
        if self._expecting == "head":
            return self._running is None
        is_held_back = self.flow.read_paused or self.pipeline or (self.cycle and self.cycle.waiting_for_100_continue)
        return self._expecting == "body" and not is_held_back

    def count_unsent_bytes(self) -> int:
        unsent = self.transport.get_write_buffer_size()
        # A TLS transport does not count what it has encrypted and handed on.
        if unsent or self.scheme == "https":
            # The kernel's buffer is large, so a slow reader's progress shows there long before it does in ours.
            with suppress(OSError):
                descriptor = self.transport.get_extra_info("socket").fileno()
                unsent += memoryview(fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4))).cast("i")[0]
        return unsent

    def _only_awaits_close_notify(self) -> bool:
        """Closing TLS waits for the client's reply, which an idle client does not send."""
        is_sent = self.scheme == "https" and self.transport.is_closing() and not self._unsent_bytes
        self._closing_checks = self._closing_checks + 1 if is_sent else 0
        # One look could fall between the kernel's emptying its buffer and our filling it again.
        return self._closing_checks > 2

    def _has_stopped_reading(self) -> bool:
        unsent = self.count_unsent_bytes()
        self._stalled_secs = self._stalled_secs + self._check_secs if unsent and unsent == self._unsent_bytes else 0
        self._unsent_bytes = unsent
        return self._stalled_secs >= self._timeouts.send_secs

    def _too_slow(self) -> InvalidRequest:
        limit = f"{self._timeouts.read_secs:g} s (--header-read-timeout-secs)"
        if self._expecting == "head":
            message = f"The request's headers did not arrive within {limit}"
        else:
            message = f"The request's body fell behind {_MIN_BODY_BYTES_PER_SEC} bytes a second for {limit}"
        return InvalidRequest(message, code="request_read_timeout", status=408)

    def _refuse(self, error: CorralError) -> None:
        """Answers in the application's place, and reads no further request."""
        if self._is_refused or self.transport.is_closing():
            return
        self._is_refused = True
        self._keep(b"")
        self.flow.resume_reading()
        in_body = self._expecting == "body"
        if self.pipeline and in_body:
            self.transport.abort()
            return
        if self._running and not in_body:
            # An earlier request's response must not be broken into.
            self.cycle.keep_alive = False
            return
        if not (in_body and self.cycle.response_started):
            self.transport.write(error_response(error, self.scope["path"] if in_body else ""))
        if in_body:
            cast(dict[str, Any], self.scope)[REFUSAL] = error
        self._disconnect(self._running)
        # Closing with input unread would reset the connection, and the client could lose the answer.
        if self.transport.can_write_eof():  # TLS cannot
            self.transport.write_eof()
        self.loop.call_later(_LINGER_SECS, self.transport.close)

    def _disconnect(self, cycle: RequestResponseCycle | None) -> None:
        if cycle:
            cycle.disconnected, cycle.waiting_for_100_continue = True, False
            cycle.message_event.set()
            scope = cast(dict[str, Any], cycle.scope)
            if interrupt := scope.get(ON_DISCONNECT):
                interrupt(scope.get(REFUSAL) or ClientLeft())

    def shutdown(self) -> None:
        if self.scheme == "https":
            self._timer.cancel()
            self._check_secs = min(self._check_secs, _SHUTDOWN_CHECK_SECS)
            self._timer = self.loop.call_later(self._check_secs, self._check)
        if self._is_refused and (self._running is None or self._running.disconnected):
            self.transport.close()
        else:
            super().shutdown()


def _head_too_large(what: str) -> InvalidRequest:
    return InvalidRequest(f"The request has {what}", code="headers_too_large", status=431)


def error_response(error: CorralError, path: str) -> bytes:
    body = msgspec.json.encode(error_format(path).body(error))
    head = b"content-type: application/json\r\ncontent-length: %d\r\nx-smg-error-code: %b\r\nconnection: close\r\n\r\n"
    return STATUS_LINE[error.status] + head % (len(body), error.code.encode()) + body
