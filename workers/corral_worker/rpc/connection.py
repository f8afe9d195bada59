"""One client's HTTP/2 connection: turns its streams into calls."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Container
from contextlib import suppress
from typing import cast

from grpc import StatusCode
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import ProtocolError, StreamClosedError
from h2.settings import SettingCodes, Settings

from corral_worker.rpc.call import Call
from corral_worker.rpc.messages import Status, check_size

log = logging.getLogger(__name__)

# Large, so that pixels arrive at the network's speed.
_WINDOW_BYTES, _FRAME_BYTES = 16 << 20, 1 << 20
_MAX_HEADER_BYTES = 1 << 20
# A header that h2 found fault with, such as one that ends in a space, would end every call on the connection.
_CONFIGURATION = H2Configuration(client_side=False, header_encoding="latin-1", validate_inbound_headers=False)
HANDSHAKE_SECS = 120.0

#: Runs a call with its request's bytes, and finishes it.
Handle = Callable[[Call, bytearray], Awaitable[None]]


class Connection(asyncio.Protocol):
    def __init__(self, handle: Handle, paths: Container[str], max_message_bytes: int) -> None:
        self.h2 = H2Connection(_CONFIGURATION)
        self.is_paused = False
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self.tasks: dict[int, asyncio.Task[None]] = {}
        self._handle, self._paths, self._max_message_bytes = handle, paths, max_message_bytes
        self._calls: dict[int, Call] = {}
        self._bodies: dict[int, bytearray] = {}  # of the requests that are still arriving
        self._unwritten: list[bytes] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._handshake_timer = self._loop.call_later(HANDSHAKE_SECS, transport.close)
        sizes = {SettingCodes.INITIAL_WINDOW_SIZE: _WINDOW_BYTES, SettingCodes.MAX_FRAME_SIZE: _FRAME_BYTES}
        self.h2.local_settings = Settings(client=False, initial_values=sizes)
        self.h2.max_inbound_frame_size = _FRAME_BYTES
        self.h2.decoder.max_header_list_size = _MAX_HEADER_BYTES
        self.h2.initiate_connection()
        self.h2.increment_flow_control_window(_WINDOW_BYTES)
        self._flush()

    def data_received(self, data: bytes) -> None:
        try:
            received = self.h2.receive_data(data)
        except ProtocolError as error:
            log.debug("closing a connection that does not speak HTTP/2 rightly: %r", error)
            self._disconnect()
            return
        # h2 has applied all of the events already, so nothing may be sent on a stream that a later one ends.
        if any(isinstance(event, events.ConnectionTerminated) for event in received):
            self._disconnect()
            return
        self.write()  # its acknowledgements go before any data that new settings allow
        reset = {event.stream_id for event in received if isinstance(event, events.StreamReset)}
        for stream_id in reset & self._calls.keys():
            self._calls[stream_id].is_closed = True
        for event in received:
            if isinstance(event, events.RequestReceived):
                self._on_request(event, is_reset=event.stream_id in reset)
            else:
                self._on_event(event)
        self.write()

    def connection_lost(self, error: Exception | None) -> None:
        self._handshake_timer.cancel()
        self._drop_all()
        self.closed.set_result(None)

    def pause_writing(self) -> None:
        self.is_paused = True

    def resume_writing(self) -> None:
        self.is_paused = False
        self._resume(*self._calls.values())

    def write(self, frames: bytes = b"") -> None:
        if not self._unwritten:
            self._loop.call_soon(self._flush)
        self._unwritten.append(frames or self.h2.data_to_send())

    def close(self) -> None:
        """Cancels the calls that are left."""
        self.h2.close_connection()
        self._disconnect()

    def _on_request(self, event: events.RequestReceived, *, is_reset: bool) -> None:
        metadata = {str(name): str(value) for name, value in event.headers if str(value).isprintable()}
        call = self._calls[event.stream_id] = Call(self, event.stream_id, metadata)
        call.is_closed, self._bodies[event.stream_id] = is_reset, bytearray()
        if metadata.get(":path", "") not in self._paths:  # now, since a streaming client would not end its request
            self._refuse(event.stream_id, Status(StatusCode.UNIMPLEMENTED, "Method not found!"))

    def _on_event(self, event: events.Event) -> None:
        match event:
            case events.DataReceived():
                self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
                self._on_data(event.stream_id, event.data)
            case events.StreamEnded() if event.stream_id in self._bodies:
                call, body = self._calls[event.stream_id], self._bodies.pop(event.stream_id)
                task = self.tasks[event.stream_id] = asyncio.ensure_future(self._handle(call, body))
                task.add_done_callback(lambda _: self._forget(call.stream_id))
            case events.StreamReset():
                self._drop(event.stream_id)
            case events.WindowUpdated() if event.stream_id in self._calls:
                self._resume(self._calls[event.stream_id])
            case events.WindowUpdated(stream_id=0) | events.RemoteSettingsChanged():
                self._handshake_timer.cancel()
                self._resume(*self._calls.values())

    def _on_data(self, stream_id: int, data: bytes) -> None:
        if (body := self._bodies.get(stream_id)) is None:
            return
        body += data
        try:
            check_size(body, self._max_message_bytes)
        except Status as status:
            self._refuse(stream_id, status)

    def _refuse(self, stream_id: int, status: Status) -> None:
        self._calls[stream_id].finish(status)
        self._drop(stream_id)
        with suppress(StreamClosedError):  # it had sent all
            self.h2.reset_stream(stream_id)

    def _resume(self, *calls: Call) -> None:
        for call in calls:
            if call.is_blocked and not call.is_closed:
                call.resume()

    def _drop(self, stream_id: int) -> None:
        self._bodies.pop(stream_id, None)
        if call := self._calls.pop(stream_id, None):
            call.is_closed = True
        if task := self.tasks.get(stream_id):
            # After its first step, so that a handler always gets to clean up what its request names.
            self._loop.call_soon(task.cancel)

    def _drop_all(self) -> None:
        for stream_id in list(self._calls):
            self._drop(stream_id)

    def _forget(self, stream_id: int) -> None:
        del self.tasks[stream_id]
        self._calls.pop(stream_id, None)

    def _disconnect(self) -> None:
        self._drop_all()
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        data, self._unwritten = b"".join([*self._unwritten, self.h2.data_to_send()]), []
        if data and not self._transport.is_closing():
            self._transport.write(data)
