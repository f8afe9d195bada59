"""gRPC calls on our own HTTP/2 client. grpcio costs more for each message, and hides the state of its connections."""

import asyncio
from collections.abc import Mapping
from contextlib import closing, suppress
from functools import cached_property
from urllib.parse import unquote

from grpc import StatusCode
from hpack.hpack import encode_integer

from corral.domain.address import Address
from corral.domain.workers import Endpoint
from corral.engines import liveness
from corral.engines.base import BadAnswer, NotDelivered, TransportError
from corral.engines.http2 import Connection, Stream, Unprocessed
from corral.engines.sockets import CONNECT_TIMEOUT_SECS, connect

#: A byte that says whether it is compressed, and four for its length.
_PREFIX_BYTES = 5
_NEVER_INDEXED = b"\x10"
_CODES = {str(code.value[0]): code for code in StatusCode}


class RpcFailed(Exception):
    def __init__(self, code: StatusCode, details: str) -> None:
        self.code = code
        self.details = details


class NoStatus(TransportError):
    """A response without a gRPC status, such as a proxy's own."""

    def __init__(self, http_status: str) -> None:
        super().__init__(f"it gave no gRPC status, and the HTTP status {http_status!r}")
        self.http_status = http_status


class Channel:
    """The connections to one server. One that has calls and is silent for `check_secs` is pinged."""

    def __init__(self, address: Address, check_secs: float | None = None) -> None:
        self._address = address
        self._check_secs = check_secs or liveness.CHECK_SECS
        self._watches: dict[Connection, asyncio.Task[None]] = {}
        self._connecting: asyncio.Task[TransportError | None] | None = None

    async def connection(self) -> Connection:
        """One with room for a stream."""
        while not (connection := next((one for one in self._watches if one.has_room), None)):
            if self._connecting is None or self._connecting.done():
                self._connecting = asyncio.create_task(self._add_connection())
            if failure := await asyncio.shield(self._connecting):
                raise NotDelivered(failure.message)
        return connection

    async def close(self) -> None:
        if self._connecting:
            self._connecting.cancel()
            await asyncio.gather(self._connecting, return_exceptions=True)
        watches = list(self._watches.values())
        for connection, watch in self._watches.items():
            connection.close()
            watch.cancel()
        await asyncio.gather(*watches, return_exceptions=True)

    async def _add_connection(self) -> TransportError | None:
        try:
            connection = await self._connect()
        except TransportError as error:
            return error
        watch = self._watches[connection] = asyncio.create_task(self._watch(connection))
        watch.add_done_callback(lambda _: self._watches.pop(connection))
        return None

    async def _connect(self) -> Connection:
        connection = await connect(Connection, self._address)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(CONNECT_TIMEOUT_SECS):
                    await connection.greeted.wait()
            if not (connection.greeted.is_set() and connection.has_room):
                raise TransportError("it accepts connections, but no gRPC calls")
        except BaseException:
            connection.close()
            raise
        return connection

    async def _watch(self, connection: Connection) -> None:
        while not connection.is_closed:
            reads = connection.reads
            await asyncio.sleep(self._check_secs)
            if connection.reads == reads and await self._is_dead(connection):
                connection.fail(liveness.dead_connection)
                # The others have probably died with it, and a retry must not find that out again.
                for other in self._watches:
                    other.retire()
            elif not (connection.has_streams or connection.is_closed):
                connection.used.clear()
                await connection.used.wait()

    async def _is_dead(self, connection: Connection) -> bool:
        answer = connection.ping()
        if await liveness.is_answered(answer, liveness.PING_SECS):
            return False
        return await liveness.is_dead(answer, self._ping_anew)

    async def _ping_anew(self) -> None:
        with closing(await self._connect()) as connection:
            await connection.ping()
            if connection.is_closed:
                raise TransportError("it closed a new connection")


class StreamingMethod:
    """One method of one server, with one request and any number of responses."""

    def __init__(self, endpoint: Endpoint, path: str, limit: int, channel: Channel | None = None) -> None:
        self.limit = limit
        self._endpoint = endpoint
        self._path = path
        self._channel = channel or Channel(endpoint.address)
        self._used: list[Connection] = []

    @property
    def is_connected(self) -> bool:
        """Whether a connection that this method has used still takes calls."""
        return any(not connection.is_leaving for connection in self._used)

    @cached_property
    def _head(self) -> bytes:
        endpoint, address = self._endpoint, self._endpoint.address
        headers = {
            ":method": "POST",
            ":scheme": "https" if address.scheme == "grpcs" else "http",
            ":path": self._path,
            ":authority": address.authority,
            "content-type": "application/grpc",
            "te": "trailers",
            "grpc-accept-encoding": "identity",
            **({"authorization": f"Bearer {endpoint.api_key}"} if endpoint.api_key else {}),
        }
        # Kept out of the header table, so that the same bytes serve every call on any connection.
        return _header_block(headers)

    def call(self, request: bytes, metadata: Mapping[str, str] | None = None) -> "Call":
        if len(request) > self.limit:
            raise RpcFailed(StatusCode.RESOURCE_EXHAUSTED, f"Message larger than max ({len(request)} vs. {self.limit})")
        head = self._head + _header_block(metadata) if metadata else self._head
        return Call(self, head, b"\0" + len(request).to_bytes(4) + request)

    async def begin(self, head: bytes, body: bytes) -> Stream:
        connection = await self._channel.connection()
        if connection not in self._used:
            self._used = [*(one for one in self._used if not one.is_leaving), connection]
        stream = connection.open_stream()
        try:
            await stream.send(head, body)
        except BaseException:
            stream.close()
            raise
        return stream

    async def close(self) -> None:
        await self._channel.close()


class Call:
    def __init__(self, method: StreamingMethod, head: bytes, body: bytes) -> None:
        self._method = method
        self._head = head
        #: Kept until the server has shown that it has it, and no longer, since images make it large.
        self._body: bytes | None = body
        self._stream: Stream | None = None
        self._buffer = bytearray()

    async def read(self) -> bytes | None:
        """The next response, or None after the last."""
        buffer = self._buffer
        stream = self._stream or await self._begin()
        while True:
            if len(buffer) >= _PREFIX_BYTES:
                size = int.from_bytes(buffer[1:_PREFIX_BYTES])
                if buffer[0] or size > self._method.limit:
                    raise BadAnswer("It sent a message that is compressed, or larger than --grpc-max-message-mb")
                if len(buffer) >= (end := _PREFIX_BYTES + size):
                    message = bytes(buffer[_PREFIX_BYTES:end])
                    del buffer[:end]
                    return message
            if stream.unread:
                self._body = None
                buffer += stream.take()
            elif stream.has_ended:
                _check_status(stream)
                return None
            elif isinstance(stream.failure, Unprocessed) and self._body:
                stream = await self._begin()
                self._body = None
            elif stream.failure:
                raise stream.failure
            else:
                await stream.news()

    def close(self) -> None:
        """Cancels it, unless it has ended."""
        stream, self._stream = self._stream, None
        if stream:
            stream.close()

    async def _begin(self) -> Stream:
        assert self._body
        self.close()
        self._stream = await self._method.begin(self._head, self._body)
        return self._stream


def _header_block(headers: Mapping[str, str]) -> bytes:
    return b"".join([_NEVER_INDEXED + _literal(name) + _literal(value) for name, value in headers.items()])


def _literal(text: str) -> bytes:
    """An HPACK string. For each call, hpack's own encoder is too slow."""
    data = text.encode()
    return (len(data).to_bytes() if len(data) < 127 else bytes(encode_integer(len(data), 7))) + data


def _check_status(stream: Stream) -> None:
    code = _CODES.get(stream.headers.get("grpc-status", ""))
    details = unquote(stream.headers.get("grpc-message", ""))
    if code is None:
        raise NoStatus(stream.headers.get(":status", "")[:3])
    if code is StatusCode.UNAVAILABLE and stream.connection.is_leaving:
        raise TransportError("it is shutting down")
    if code is not StatusCode.OK:
        raise RpcFailed(code, details)
