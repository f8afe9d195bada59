"""One call, as its handler sees it."""

import asyncio
from typing import NoReturn, Protocol

from google.protobuf.message import Message
from grpc import StatusCode
from h2.connection import H2Connection

from corral_worker.rpc.messages import ENCODINGS, PREFIX, Headers, Status

_RESPONSE_HEADERS = (
    (":status", "200"),
    ("content-type", "application/grpc"),
    ("grpc-accept-encoding", ",".join(ENCODINGS)),
)


class Http2(Protocol):
    """What a call needs of its connection."""

    h2: H2Connection
    #: Whether the socket takes no more for now.
    is_paused: bool

    def flush_soon(self) -> None: ...


class Call:
    """If the client cancels it or disconnects, the handler's task is cancelled."""

    def __init__(self, connection: Http2, stream_id: int, metadata: dict[str, str]) -> None:
        self.metadata = metadata
        self.stream_id = stream_id
        #: Whether the client is behind. More may be sent, but it waits in memory.
        self.is_blocked = False
        self.is_closed = False
        self._connection = connection
        self._has_headers = False
        self._unsent = bytearray()
        self._unblocked = asyncio.Event()

    def send(self, message: Message) -> None:
        if self.is_closed:
            return
        connection, data = self._connection, message.SerializeToString()
        h2, data = connection.h2, PREFIX.pack(0, len(data)) + data
        if not self._has_headers:
            self._has_headers = True
            h2.send_headers(self.stream_id, _RESPONSE_HEADERS)
        if self.is_blocked or connection.is_paused or len(data) > self._room():
            self._unsent += data
            self.is_blocked = True
            self.resume()
        else:
            h2.send_data(self.stream_id, data)
        connection.flush_soon()

    async def drain(self) -> None:
        """Wait until all that was sent is on its way."""
        while self.is_blocked:
            self._unblocked.clear()
            await self._unblocked.wait()

    async def write(self, message: Message) -> None:
        self.send(message)
        await self.drain()

    async def abort(self, code: StatusCode, details: str = "", metadata: Headers = ()) -> NoReturn:
        raise Status(code, details, metadata)

    def resume(self) -> None:
        """Send what waits, as far as the client has room."""
        while self._unsent and not self._connection.is_paused and (size := self._room()) > 0:
            self._connection.h2.send_data(self.stream_id, bytes(self._unsent[:size]))
            del self._unsent[:size]
        if not self._unsent:
            self.is_blocked = False
            self._unblocked.set()

    def finish(self, status: Status) -> None:
        """Messages that still wait are dropped."""
        if not self.is_closed:
            self.is_closed = True
            headers = status.trailers if self._has_headers else [*_RESPONSE_HEADERS, *status.trailers]
            self._connection.h2.send_headers(self.stream_id, headers, end_stream=True)
            self._connection.flush_soon()

    def _room(self) -> int:
        h2 = self._connection.h2
        return min(h2.local_flow_control_window(self.stream_id), h2.max_outbound_frame_size)
