"""One HTTP request and its response, over raw ASGI."""

import asyncio
import io
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, MutableMapping
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple, Protocol

import msgspec

from corral.domain.engine_errors import BadResponse
from corral.domain.errors import ClientLeft, CorralError, InvalidRequest
from corral.gateway.limits import RequestMemory
from corral.telemetry.context import ID_HEADER, RequestContext

Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Any]]
Send = Callable[[Any], Awaitable[None]]
Headers = Iterable[tuple[bytes, bytes]]

#: In a scope, the error with which the server has answered a request that did not arrive whole.
REFUSAL = "corral.refusal"
#: In a scope, what the server calls with the reason if the connection ends. ASGI's way costs a task per request.
ON_DISCONNECT = "corral.on_disconnect"
#: In a scope, what makes the server send the head with the first bytes of the body, and so saves a system call.
HOLD_HEAD = "corral.hold_head"
#: In a scope, the server's `BodyWriter`.
BODY_WRITER = "corral.body_writer"
END_OF_STREAM = b"data: [DONE]\n\n"
JSON_HEADER = (b"content-type", b"application/json")
#: Without it, nginx holds a stream's events back.
NO_BUFFERING_HEADER = (b"x-accel-buffering", b"no")
STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    NO_BUFFERING_HEADER,
)
# How long a client that is not reading gets to take an error.
_LAST_EVENT_SECS = 30
# Copying more would cost more than a second write.
_MAX_JOINED_BYTES = 64 << 10


def sse(document: Any) -> bytes:
    return b"data: " + msgspec.json.encode(document) + b"\n\n"


class ErrorFormat(NamedTuple):
    """How an API reports an error: as a response's body, and as the end of a stream that has begun."""

    body: Callable[[CorralError], Any]
    last_events: Callable[[Any], bytes]


OPENAI_ERRORS = ErrorFormat(lambda error: error.body(), lambda body: sse(body) + END_OF_STREAM)


class BodyWriter(Protocol):
    """Writes a piece of a stream without ASGI's `send`, which needs a task."""

    def can_write_piece(self) -> bool: ...

    def write_piece(self, data: bytes) -> None: ...


class Reply(Protocol):
    """Where a response goes: `respond` for a whole one, or `begin`, `write` and `end` for a stream's events."""

    @property
    def begun(self) -> bool: ...

    async def respond(self, status: int, body: bytes, headers: Headers) -> None: ...

    def begin(self, status: int, headers: Headers) -> None: ...

    async def write(self, data: bytes) -> None: ...

    async def end(self, data: bytes = b"") -> None: ...


class Watcher(Protocol):
    """Sees a successful response before the client does, and returns what to send in its place."""

    async def whole(self, body: bytes) -> bytes: ...

    async def events(self, events: bytes) -> bytes: ...

    def failure(self, error: CorralError) -> bytes:
        """The last events of a stream that breaks."""


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        self.query: str = scope["query_string"].decode("latin-1")
        self.client_host: str | None = client[0] if (client := scope.get("client")) else None
        self.headers = {name.decode("latin-1"): value.decode(errors="replace") for name, value in scope["headers"]}
        self.context = RequestContext(self.headers.get(ID_HEADER))
        #: Once true, output has been sent, and cannot be taken back.
        self.begun = False
        #: Once true, the status is fixed. A keep-alive fixes it before any output.
        self.has_status = False
        #: What to send while a stream is quiet. Empty if there is no stream to keep open.
        self.keep_alive = b""
        self.quiet_checks = 0
        self.watcher: Watcher | None = None
        #: For whatever response is sent. They replace a worker's headers of the same names.
        self.added_headers: list[tuple[bytes, bytes]] = []
        self._asgi_scope = scope
        self._writer: BodyWriter | None = scope.get(BODY_WRITER)
        self._receive = receive
        self._send = send
        self._head: dict[str, Any] | None = None
        self._unsent = b""
        self._has_ended = False
        self._keeping_alive: asyncio.Task[None] | None = None
        self._scope: asyncio.Timeout | None = None
        self._interruption: Exception | None = None

    async def read_body(self, limit: int, memory: RequestMemory) -> bytes:
        if int(self.headers.get("content-length", 0)) > limit:
            raise _too_large(limit)
        # Joining chunks would hold the body twice.
        with io.BytesIO() as body:
            has_more = True
            while has_more:
                if (message := await self._receive())["type"] == "http.disconnect":
                    raise self._asgi_scope.get(REFUSAL) or ClientLeft()
                chunk, has_more = message.get("body", b""), message.get("more_body", False)
                if body.tell() + len(chunk) > limit:
                    raise _too_large(limit)
                memory.add(len(chunk))
                body.write(chunk)
            memory.end_upload()
            return body.getvalue()

    @asynccontextmanager
    async def interruptible(self) -> AsyncIterator[None]:
        """A block that ends when `interrupt` is called, as it is when the client disconnects."""
        self._asgi_scope[ON_DISCONNECT] = self.interrupt
        try:
            async with asyncio.timeout(None) as self._scope:
                yield
        except TimeoutError as error:
            raise self._interruption or error from None
        finally:
            self._scope = self._asgi_scope[ON_DISCONNECT] = None

    def interrupt(self, reason: Exception) -> None:
        if self._scope and not self._interruption:
            self._interruption = reason
            self._scope.reschedule(0)

    def begin(self, status: int, headers: Headers) -> None:
        """The head goes out with the first write."""
        self.begun = True
        self._set_head(status, headers)

    def send_keep_alive(self) -> None:
        """In a task of its own, since the client may not be reading. The request can still move to another worker."""
        self.quiet_checks = 0
        if self._keeping_alive is None or self._keeping_alive.done():
            self._keeping_alive = asyncio.create_task(self._write_keep_alive())

    def end_keep_alives(self) -> None:
        self.keep_alive = b""
        if self._keeping_alive:
            self._keeping_alive.cancel()

    async def write(self, data: bytes, more: bool = True) -> None:
        """Waits while the client is not reading. If that is cancelled, the data goes with the next write."""
        self.quiet_checks = 0
        if not more:
            self.end_keep_alives()
        try:
            if self.watcher:
                data = await self.watcher.events(data)
            if self._unsent:
                data, self._unsent = self._unsent + data, b""
            if self._head:
                if self.method == "POST" and len(data) < _MAX_JOINED_BYTES and HOLD_HEAD in self._asgi_scope:
                    self._asgi_scope[HOLD_HEAD]()
                await self._send_head()
            await self._send({"type": "http.response.body", "body": data, "more_body": more})
        except asyncio.CancelledError:
            self._unsent += data
            raise
        if not more:
            self._has_ended = self.context.is_complete = True

    def can_write_now(self) -> bool:
        """Whether `write_now` may take the place of `write`, since nothing would have to be waited for."""
        is_flowing = self.begun and not (self._head or self._unsent or self.watcher)
        return is_flowing and self._writer is not None and self._writer.can_write_piece()

    def write_now(self, data: bytes) -> None:
        assert self._writer
        self.quiet_checks = 0
        self._writer.write_piece(data)

    async def end(self, data: bytes = b"") -> None:
        await self.write(data, more=False)

    async def respond(self, status: int, body: bytes, headers: Headers) -> None:
        self.end_keep_alives()
        if self.has_status:
            raise BadResponse("The worker answered a request for a stream in one piece")
        if self.watcher:
            body = await self.watcher.whole(body) if status == 200 else body
            self.watcher = None
        self.begin(status, [*headers, (b"content-length", b"%d" % len(body))])
        await self.write(body, more=False)

    async def respond_json(self, status: int, document: Any, headers: Headers = ()) -> None:
        await self.respond(status, msgspec.json.encode(document), [JSON_HEADER, *headers])

    async def fail(self, error: CorralError, form: ErrorFormat = OPENAI_ERRORS) -> None:
        self.context.record_error(error)
        if self._has_ended:
            return
        body = form.body(error)
        if self.has_status:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LAST_EVENT_SECS):
                    await self.end(self.watcher.failure(error) if self.watcher else form.last_events(body))
            return
        headers = [(b"x-smg-error-code", error.code.encode())]
        if error.status in (429, 503):
            headers.append((b"retry-after", b"1"))
        if error.status == 401:
            headers.append((b"www-authenticate", b"Bearer"))
        await self.respond_json(error.status, body, headers)

    def _set_head(self, status: int, headers: Headers) -> None:
        if not self.has_status:
            # The second is Anthropic's name for it.
            ids = ((name, self.context.id.encode()) for name in (b"x-request-id", b"request-id"))
            if self.added_headers:
                added = dict(self.added_headers)
                headers = [header for header in headers if header[0] not in added] + list(added.items())
            self.has_status, self.context.status = True, status
            self._head = {"type": "http.response.start", "status": status, "headers": [*headers, *ids]}

    async def _write_keep_alive(self) -> None:
        self._set_head(200, STREAM_HEADERS)
        if self._head:
            await self._send_head()
        await self._send({"type": "http.response.body", "body": self.keep_alive, "more_body": True})

    async def _send_head(self) -> None:
        head, self._head = self._head, None
        try:
            await self._send(head)
        except asyncio.CancelledError:
            self._head = head
            raise


def _too_large(limit: int) -> InvalidRequest:
    return InvalidRequest(f"The body is larger than {limit} bytes", code="body_too_large", status=413)
