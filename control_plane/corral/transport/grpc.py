"""gRPC calls on our own HTTP/2 client. grpcio costs more for each message, and hides the state of its connections."""

import asyncio
import struct
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from contextlib import closing, suppress
from functools import cached_property, partial
from urllib.parse import unquote

from grpc import StatusCode
from hpack.hpack import encode_integer

from corral.domain.address import Address
from corral.domain.engine_errors import BadResponse, EngineError, NotDelivered, TransportError
from corral.domain.workers import Endpoint
from corral.transport import liveness
from corral.transport.http2 import Connection, Stream, Unprocessed
from corral.transport.sockets import CONNECT_TIMEOUT_SECS, connect
from corral.transport.tls import SILENT_REFUSAL_HINT, SYSTEM_TLS, ClientTls, late_refusal

#: A byte that says whether it is compressed, and four for its length.
_PREFIX = struct.Struct(">BI")
_PREFIX_BYTES = _PREFIX.size
_NEVER_INDEXED = b"\x10"
_CODES = {str(code.value[0]): code for code in StatusCode}


class RpcFailed(Exception):
    def __init__(self, code: StatusCode, details: str, trailers: Mapping[str, str] | None = None) -> None:
        self.code = code
        self.details = details
        self.trailers = trailers or {}


class NoStatus(TransportError):
    """A response without a gRPC status, such as a proxy's own."""

    def __init__(self, http_status: str) -> None:
        super().__init__(f"it gave no gRPC status, and the HTTP status {http_status!r}")
        self.http_status = http_status


class Channel:
    """The connections to one server. One that has calls and is silent for `check_secs` is pinged.

    `verify` runs on each new connection before any other call. If it raises, so do the calls that wait.
    """

    def __init__(
        self,
        address: Address,
        check_secs: float | None = None,
        verify: Callable[[Connection], Awaitable[None]] | None = None,
        tls: ClientTls = SYSTEM_TLS,
    ) -> None:
        self._address = address
        self._tls = tls
        self._verify = verify
        self._unverified: Connection | None = None
        self._check_secs = check_secs or liveness.CHECK_SECS
        self._watches: dict[Connection, asyncio.Task[None]] = {}
        self._connecting: asyncio.Task[EngineError | None] | None = None

    async def connection(self) -> Connection:
        """One with room for a stream."""
        while not (
            connection := next((one for one in self._watches if one.has_room and one is not self._unverified), None)
        ):
            if self._connecting is None or self._connecting.done():
                self._connecting = asyncio.create_task(self._add_connection())
            if failure := await asyncio.shield(self._connecting):
                raise failure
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

    async def _add_connection(self) -> EngineError | None:
        try:
            connection = self._unverified = await self._connect()
        except TransportError as error:
            return NotDelivered(error.message)
        watch = self._watches[connection] = asyncio.create_task(self._watch(connection))
        watch.add_done_callback(lambda _: self._watches.pop(connection))
        try:
            if self._verify:
                await self._verify(connection)
        except EngineError as error:
            connection.close()
            return error
        self._unverified = None
        return None

    async def _connect(self) -> Connection:
        connection = await connect(Connection, self._address, self._tls)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(CONNECT_TIMEOUT_SECS):
                    await connection.greeted.wait()
            if self._address.scheme == "grpcs" and connection.is_closed and not connection.reads:
                message = f"it closed the connection after the TLS handshake; {SILENT_REFUSAL_HINT}"
                raise late_refusal(connection.lost_by) or TransportError(message)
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
        self._limit = limit
        self._endpoint = endpoint
        self._path = path
        self._channel = channel or Channel(endpoint.address)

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

    def call(
        self, request: bytes, metadata: Mapping[str, str] | None = None, connection: Connection | None = None
    ) -> "Call":
        """On any of the channel's connections, unless one is given."""
        if len(request) > self._limit:
            raise RpcFailed(
                StatusCode.RESOURCE_EXHAUSTED, f"Message larger than max ({len(request)} vs. {self._limit})"
            )
        head = self._head + _header_block(metadata) if metadata else self._head
        return Call(partial(self._begin, head, connection), self._limit, b"\0" + len(request).to_bytes(4) + request)

    async def _begin(self, head: bytes, connection: Connection | None, body: bytes) -> Stream:
        if connection and connection.is_leaving:
            raise NotDelivered("it is closing the connection")
        stream = (connection or await self._channel.connection()).open_stream()
        try:
            await stream.send(head, body)
        except BaseException:
            stream.close()
            raise
        return stream

    async def close(self) -> None:
        await self._channel.close()


class Call:
    def __init__(self, send: Callable[[bytes], Awaitable[Stream]], limit: int, body: bytes) -> None:
        self._send = send
        self._limit = limit
        #: Kept until the server has shown that it has it, and no longer, since images make it large.
        self._body: bytes | None = body
        self._stream: Stream | None = None
        self._partial = bytearray()
        self._responses: deque[bytes] = deque()

    async def read(self) -> bytes | None:
        """The next response, or None after the last."""
        return self._responses.popleft() if await self.feed(lambda responses: False) else None

    async def feed(self, consume: Callable[[deque[bytes]], bool]) -> bool:
        """Hands over the responses as they come. `consume` removes those that it takes, and says if it wants more.

        Returns True once it does not, and False after the last response.
        """
        stream, responses = self._stream or await self._begin(), self._responses

        def hand_over() -> bool:
            while responses or self._split(stream):
                if not consume(responses):
                    return False
                if not (self._partial or stream.unread):
                    break
            return True

        while hand_over():
            if stream.has_ended:
                _check_status(stream)
                return False
            if isinstance(stream.failure, Unprocessed) and self._body:
                stream = await self._begin()
                self._body = None
            elif stream.failure:
                raise stream.failure
            elif await stream.waiter.wait(hand_over):
                break
        return True

    def close(self) -> None:
        """Cancels it, unless it has ended."""
        stream, self._stream = self._stream, None
        if stream:
            stream.close()

    def _split(self, stream: Stream) -> bool:
        """Cuts what has come into responses, and returns whether there are any."""
        buffer, responses = self._partial, self._responses
        if stream.unread:
            self._body, data = None, stream.take()
            # Most reads bring one whole response, which needs no buffer.
            size = len(data) - _PREFIX_BYTES
            if not buffer and 0 <= size <= self._limit and _PREFIX.unpack_from(data) == (0, size):
                responses.append(data[_PREFIX_BYTES:])
                return True
            buffer += data
        while len(buffer) >= _PREFIX_BYTES:
            is_compressed, size = _PREFIX.unpack_from(buffer)
            if (is_bad := is_compressed or size > self._limit) and not responses:
                raise BadResponse("It sent a message that is compressed, or larger than --grpc-max-message-mb")
            if is_bad or len(buffer) < (end := _PREFIX_BYTES + size):
                break
            responses.append(bytes(buffer[_PREFIX_BYTES:end]))
            del buffer[:end]
        return bool(responses)

    async def _begin(self) -> Stream:
        assert self._body
        self.close()
        self._stream = await self._send(self._body)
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
        raise RpcFailed(code, details, stream.headers)
