"""One call, as its handler sees it."""

import asyncio
import struct
from typing import NoReturn, Protocol

from google.protobuf.message import Message
from grpc import StatusCode
from h2.connection import H2Connection
from h2.stream import H2Stream

from corral_worker.rpc.messages import ENCODINGS, PREFIX, Headers, Status

_RESPONSE_HEADERS = (
    (":status", "200"),
    ("content-type", "application/grpc"),
    ("grpc-accept-encoding", ",".join(ENCODINGS)),
)
# A frame's length (3 bytes) with the type DATA (0), no flags, and the stream.
_DATA_HEADER = struct.Struct(">IxI")


class Http2(Protocol):
    """What a call needs of its connection."""

    h2: H2Connection
    #: Whether the socket takes no more for now.
    is_paused: bool

    def write(self, frames: bytes = b"") -> None:
        """Send these, or else what h2 has queued, with all else from this turn of the event loop."""


class Call:
    """If the client cancels it or disconnects, the handler's task is cancelled."""

    def __init__(self, connection: Http2, stream_id: int, metadata: dict[str, str]) -> None:
        self.metadata = metadata
        self.stream_id = stream_id
        #: Whether the client is behind. More may be sent, but it waits in memory.
        self.is_blocked = False
        self.is_closed = False
        self._connection = connection
        self._stream: H2Stream | None = None  # once the response's headers are sent
        self._unsent = bytearray()
        self._unblocked = asyncio.Event()

    def send(self, message: Message) -> None:
        if self.is_closed:
            return
        if self._stream is None:
            self._stream = self._connection.h2.streams[self.stream_id]
            self._connection.h2.send_headers(self.stream_id, _RESPONSE_HEADERS)
            self._connection.write()
        data = message.SerializeToString()
        data = PREFIX.pack(0, len(data)) + data
        if self.is_blocked or not self._send_frame(data):
            self._unsent += data
            self.is_blocked = True
            self.resume()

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
        h2 = self._connection.h2
        while self._unsent:
            size = min(h2.local_flow_control_window(self.stream_id), h2.max_outbound_frame_size)
            if size <= 0 or not self._send_frame(bytes(self._unsent[:size])):
                return
            del self._unsent[:size]
        self.is_blocked = False
        self._unblocked.set()

    def finish(self, status: Status) -> None:
        """Messages that still wait are dropped."""
        if not self.is_closed:
            self.is_closed = True
            headers = status.trailers if self._stream else [*_RESPONSE_HEADERS, *status.trailers]
            self._connection.h2.send_headers(self.stream_id, headers, end_stream=True)
            self._connection.write()

    def _send_frame(self, data: bytes) -> bool:
        """False if the client has no room for it. h2's own `send_data` would be a third of a token's cost."""
        connection, stream, size = self._connection, self._stream, len(data)
        h2 = connection.h2
        assert stream
        if size > stream.outbound_flow_control_window or size > h2.outbound_flow_control_window:
            return False
        if size > h2.max_outbound_frame_size or connection.is_paused:
            return False
        stream.outbound_flow_control_window -= size
        h2.outbound_flow_control_window -= size
        connection.write(_DATA_HEADER.pack(size << 8, self.stream_id) + data)
        return True
