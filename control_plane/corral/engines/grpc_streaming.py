"""The one gRPC call that tokens come by. grpcio costs more for each message than all else that the router does."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from urllib.parse import unquote

import hpack
from grpc import StatusCode
from hpack.hpack import encode_integer

from corral.domain.workers import Endpoint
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


class StreamingMethod:
    """One method of one server, with one request and a stream of responses."""

    def __init__(self, endpoint: Endpoint, path: str, limit: int) -> None:
        self.limit = limit
        self._endpoint = endpoint
        self._path = path
        self._connections: list[Connection] = []
        self._connecting: asyncio.Task[TransportError | None] | None = None

    @property
    def is_connected(self) -> bool:
        return any(not connection.is_leaving for connection in self._connections)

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
        return hpack.Encoder().encode([hpack.NeverIndexedHeaderTuple(*pair) for pair in headers.items()])

    def call(self, request: bytes, metadata: Mapping[str, str] | None = None) -> "Call":
        if len(request) > self.limit:
            raise RpcFailed(StatusCode.RESOURCE_EXHAUSTED, f"Message larger than max ({len(request)} vs. {self.limit})")
        head = self._head
        for name, value in metadata.items() if metadata else ():
            head += _NEVER_INDEXED + _literal(name) + _literal(value)
        return Call(self, head, b"\0" + len(request).to_bytes(4) + request)

    async def begin(self, head: bytes, body: bytes) -> Stream:
        while not (connection := next((one for one in self._connections if one.has_room), None)):
            if self._connecting is None or self._connecting.done():
                self._connecting = asyncio.create_task(self._connect())
            if failure := await asyncio.shield(self._connecting):
                raise NotDelivered(failure.message)
        stream = connection.open_stream()
        try:
            await stream.send(head, body)
        except BaseException:
            stream.close()
            raise
        return stream

    async def close(self) -> None:
        if self._connecting:
            self._connecting.cancel()
            await asyncio.gather(self._connecting, return_exceptions=True)
        for connection in self._connections:
            connection.close()

    async def _connect(self) -> TransportError | None:
        try:
            connection = await connect(Connection, self._endpoint.address)
        except TransportError as error:
            return error
        self._connections = [*(one for one in self._connections if not one.is_leaving), connection]
        with suppress(TimeoutError):
            await asyncio.wait_for(connection.greeted.wait(), CONNECT_TIMEOUT_SECS)
        if connection.greeted.is_set() and connection.has_room:
            return None
        connection.close()
        return TransportError("it accepts connections, but no gRPC calls")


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


def _literal(text: str) -> bytes:
    """An HPACK string. For each call, hpack's own encoder is too slow."""
    data = text.encode()
    return (len(data).to_bytes() if len(data) < 127 else bytes(encode_integer(len(data), 7))) + data


def _check_status(stream: Stream) -> None:
    code = _CODES.get(stream.headers.get("grpc-status", ""))
    details = unquote(stream.headers.get("grpc-message", ""))
    if code is None:
        raise TransportError(f"it gave no gRPC status, and the HTTP status {stream.headers.get(':status', '')[:3]!r}")
    if code is StatusCode.UNAVAILABLE and stream.connection.is_leaving:
        raise TransportError("it is shutting down")
    if code is not StatusCode.OK:
        raise RpcFailed(code, details)
