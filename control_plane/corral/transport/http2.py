"""As much of an HTTP/2 client as one request and its streamed response need."""

import asyncio
import struct
from collections.abc import Callable
from functools import partial
from typing import cast

import hpack

from corral.domain.engine_errors import NotDelivered, TransportError
from corral.transport.waiter import Waiter

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_DATA, _HEADERS, _RST_STREAM, _SETTINGS, _PING, _GOAWAY, _WINDOW_UPDATE, _CONTINUATION = 0, 1, 3, 4, 6, 7, 8, 9
_END_STREAM = _ACK = 0x1
_END_HEADERS, _PADDED, _PRIORITY = 0x4, 0x8, 0x20
_ENABLE_PUSH, _MAX_CONCURRENT_STREAMS, _INITIAL_WINDOW_SIZE = 2, 3, 4
_REFUSED_STREAM, _CANCEL = 7, 8
#: Length and type in one word, then flags and the stream's id.
_FRAME_HEAD = struct.Struct(">IBI")
_HEAD_BYTES = _FRAME_HEAD.size
_WORD = struct.Struct(">I")
_SETTING = struct.Struct(">HI")
_LARGEST = (1 << 31) - 1
# The protocol's defaults. The window is all that a stream whose client has stalled can make the router hold.
_FRAME_BYTES, _WINDOW = 16_384, 65_535
_MAX_HEADER_BYTES = 64 << 10
# On a slow link, a ping waits behind all that was sent before it. Those within a large body are answered meanwhile.
_PING_EVERY_BYTES = 128 << 10


class Unprocessed(NotDelivered):
    """The server did not start on the request, so it can be sent again."""


class Stream:
    def __init__(self, connection: "Connection", number: int, window: int) -> None:
        self.number = number
        #: Of the response, and of its trailers.
        self.headers: dict[str, str] = {}
        self.send_window = window
        self.unread = b""
        self.has_ended = False
        self.failure: TransportError | None = None
        self.connection = connection
        self.waiter = Waiter(connection.loop)
        self._owed = 0

    async def send(self, head: bytes, body: bytes) -> None:
        """The whole request. It stops early if the server has answered or failed."""
        connection, rest = self.connection, memoryview(body)
        for start in range(0, len(head), _FRAME_BYTES):
            flags = _END_HEADERS if start + _FRAME_BYTES >= len(head) else 0
            connection.write(_CONTINUATION if start else _HEADERS, flags, self.number, head[start:][:_FRAME_BYTES])
        while rest and not (self.has_ended or self.failure):
            size = min(len(rest), _FRAME_BYTES, self.send_window, connection.send_window)
            if size <= 0 or connection.is_paused:
                connection.blocked.add(self)
                await self.waiter.wait()
                continue
            self.send_window -= size
            connection.send_window -= size
            connection.write(_DATA, _END_STREAM if size == len(rest) else 0, self.number, rest[:size])
            rest = rest[size:]
            if rest:
                connection.record_sent(size)
        if rest:
            connection.write(_RST_STREAM, 0, self.number, _WORD.pack(_CANCEL))

    def take(self) -> bytes:
        """What has come. The server may send as much again."""
        data, self.unread = self.unread, b""
        self._owed += len(data)
        if self._owed > _WINDOW // 2 and not self.has_ended:
            self.connection.write(_WINDOW_UPDATE, 0, self.number, _WORD.pack(self._owed))
            self._owed = 0
        return data

    def fail(self, failure: TransportError) -> None:
        if not (self.has_ended or self.failure):
            self.failure = failure
            self.waiter.wake()

    def close(self) -> None:
        if not self.has_ended:
            self.connection.write(_RST_STREAM, 0, self.number, _WORD.pack(_CANCEL))
        self.connection.forget(self)


class Connection(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        #: Done when the server has sent its settings, or the connection has failed.
        self.greeted = asyncio.Event()
        #: It takes no more streams.
        self.is_leaving = False
        self.is_closed = self.is_paused = False
        #: What ended it, if that was an error of the socket or of TLS.
        self.lost_by: Exception | None = None
        #: Set by each new stream, and at the end.
        self.used = asyncio.Event()
        #: Counts the times that something came.
        self.reads = 0
        self.send_window = _WINDOW
        #: Streams that wait for room to send.
        self.blocked: set[Stream] = set()
        self._streams: dict[int, Stream] = {}
        self._with_news: dict[Stream, None] = {}
        self._next_number = 1
        self._max_streams = _LARGEST
        self._stream_window = _WINDOW
        self._owed = self._sent_since_ping = 0
        self._answer: asyncio.Future[None] | None = None
        self._partial = self._header_block = b""
        self._headers_end_stream = False
        self._decoder = hpack.Decoder(_MAX_HEADER_BYTES)

    @property
    def has_room(self) -> bool:
        return not self.is_leaving and len(self._streams) < self._max_streams

    @property
    def has_streams(self) -> bool:
        return bool(self._streams)

    def open_stream(self) -> Stream:
        """Its `send` must follow with no await between, since streams must begin in order."""
        stream = self._streams[self._next_number] = Stream(self, self._next_number, self._stream_window)
        self._next_number += 2
        self.is_leaving |= self._next_number > _LARGEST
        self.used.set()
        return stream

    def forget(self, stream: Stream) -> None:
        del self._streams[stream.number]
        stream.waiter.wake()  # its handler refers back to it
        self.blocked.discard(stream)
        if self.is_leaving and not self._streams:
            self.close()

    def write(self, kind: int, flags: int, number: int, payload: bytes | memoryview) -> None:
        if not self._transport.is_closing():
            self._transport.write(_FRAME_HEAD.pack(len(payload) << 8 | kind, flags, number) + payload)

    def ping(self) -> "asyncio.Future[None]":
        """Done when anything comes, or the connection closes.

        It sends empty SETTINGS, which a server must acknowledge. gRPC servers hang up on a client that sends PING more
        often than they allow, by default once in 5 minutes.
        """
        answer = self._answer = self.loop.create_future()
        self.write(_SETTINGS, 0, 0, b"")
        if self.is_closed:
            self._end_ping()
        return answer

    def record_sent(self, size: int) -> None:
        self._sent_since_ping += size
        if self._sent_since_ping >= _PING_EVERY_BYTES:
            self._sent_since_ping = 0
            self.write(_SETTINGS, 0, 0, b"")

    def retire(self) -> None:
        """Its streams may finish, and it takes no more."""
        self.is_leaving = True
        if not self._streams:
            self.close()

    def fail(self, make_failure: Callable[[], TransportError]) -> None:
        for stream in self._streams.values():
            stream.fail(make_failure())
        self.close()

    def close(self) -> None:
        self.is_leaving = self.is_closed = True
        self._transport.abort()
        self.greeted.set()
        self.used.set()
        self._end_ping()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.write(_PREFACE)
        self.write(_SETTINGS, 0, 0, _SETTING.pack(_ENABLE_PUSH, 0))
        # Only the streams' own windows hold the server back, so that one stalled client stalls no other.
        self.write(_WINDOW_UPDATE, 0, 0, _WORD.pack(_LARGEST - _WINDOW))

    def connection_lost(self, exc: Exception | None) -> None:
        self.lost_by = exc
        self.fail(partial(TransportError, "the gRPC connection broke"))

    def pause_writing(self) -> None:
        self.is_paused = True

    def resume_writing(self) -> None:
        self.is_paused = False
        self._unblock()

    def data_received(self, data: bytes) -> None:
        self.reads += 1
        if self._answer:
            self._end_ping()
        data, at = self._partial + data, 0
        size = len(data)
        try:
            while (start := at + _HEAD_BYTES) <= size:
                word, flags, number = _FRAME_HEAD.unpack_from(data, at)
                if word >> 8 > _FRAME_BYTES:
                    raise ValueError("a frame is too long")
                if (end := start + (word >> 8)) > size:
                    break
                if word & 0xFF == _DATA:
                    self._read_data(flags, number & _LARGEST, data[start:end])
                else:
                    self._read_other(word & 0xFF, flags, number & _LARGEST, data[start:end])
                at = end
        except (ValueError, IndexError, struct.error, hpack.HPACKError) as error:
            self.fail(partial(TransportError, f"it does not speak HTTP/2 properly: {error}"))
        self._partial = data[at:]
        # Only now, so that a stream handles all its frames at once.
        streams, self._with_news = self._with_news, {}
        for stream in streams:
            if stream.has_ended:
                stream.waiter.wake()
            else:
                stream.waiter.offer()

    def _read_data(self, flags: int, number: int, payload: bytes) -> None:
        self._owed += len(payload)
        if self._owed > _LARGEST // 2:
            self.write(_WINDOW_UPDATE, 0, 0, _WORD.pack(self._owed))
            self._owed = 0
        if stream := self._streams.get(number):
            if flags & _PADDED:
                self.write(_WINDOW_UPDATE, 0, number, _WORD.pack(payload[0] + 1))
                payload = _unpadded(payload)
            stream.unread += payload
            if len(stream.unread) > _WINDOW:
                raise ValueError("it sent more than its window")
            if flags & _END_STREAM:
                stream.has_ended = True
            self._with_news[stream] = None

    def _read_other(self, kind: int, flags: int, number: int, payload: bytes) -> None:
        stream = self._streams.get(number)
        if kind in (_HEADERS, _CONTINUATION):
            self._read_headers(kind, flags, stream, payload)
        elif kind == _WINDOW_UPDATE:
            if owner := stream if number else self:
                owner.send_window += _WORD.unpack(payload)[0] & _LARGEST
                self._unblock()
        elif kind == _PING and not flags & _ACK:
            self.write(_PING, _ACK, 0, payload)
        elif kind == _SETTINGS and not flags & _ACK:
            self._read_settings(payload)
        elif kind == _RST_STREAM and stream:
            (code,) = _WORD.unpack(payload)
            stream.fail((Unprocessed if code == _REFUSED_STREAM else TransportError)(f"it reset the stream ({code})"))
        elif kind == _GOAWAY:
            last = _WORD.unpack_from(payload)[0] & _LARGEST
            for late in [stream for stream in self._streams.values() if stream.number > last]:
                late.fail(Unprocessed("it is closing the connection"))
            self.retire()

    def _read_headers(self, kind: int, flags: int, stream: Stream | None, payload: bytes) -> None:
        if kind == _HEADERS:
            self._headers_end_stream = bool(flags & _END_STREAM)
            payload = (_unpadded(payload) if flags & _PADDED else payload)[5 if flags & _PRIORITY else 0 :]
        self._header_block += payload
        if len(self._header_block) > _MAX_HEADER_BYTES:
            raise ValueError("its headers are too long")
        if flags & _END_HEADERS:
            # Those of a closed stream too, since they change the decoder's table.
            headers, self._header_block = self._decoder.decode(self._header_block, raw=True), b""
            if stream:
                stream.headers |= {
                    bytes(name).decode("latin-1"): bytes(value).decode("latin-1") for name, value in headers
                }
                if self._headers_end_stream:
                    stream.has_ended = True
                    stream.waiter.wake()

    def _read_settings(self, payload: bytes) -> None:
        for name, value in _SETTING.iter_unpack(payload):
            if name == _MAX_CONCURRENT_STREAMS:
                self._max_streams = value
            elif name == _INITIAL_WINDOW_SIZE:
                for stream in self._streams.values():
                    stream.send_window += value - self._stream_window
                self._stream_window = value
        self.write(_SETTINGS, _ACK, 0, b"")
        self.greeted.set()
        self._unblock()

    def _unblock(self) -> None:
        while self.blocked:
            self.blocked.pop().waiter.wake()

    def _end_ping(self) -> None:
        answer, self._answer = self._answer, None
        if answer and not answer.done():
            answer.set_result(None)


def _unpadded(payload: bytes) -> bytes:
    return payload[1 : len(payload) - payload[0]]
