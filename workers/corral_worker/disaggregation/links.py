"""A transfer's messages on a kept TCP connection. `grpc_links.py` has the same interface for older peers."""

import asyncio
import socket
from typing import Generic, Protocol, TypeVar

from google.protobuf.message import DecodeError, Message

#: What a kept connection starts with. It is as long as the other openings of the bootstrap port.
KEPT_OPENING = b"corral.transfer.v1 kept\n"
MAX_MESSAGE_BYTES = 1 << 20
_LENGTH_BYTES, _READ_BYTES, _WAKE_BYTES = 4, 4096, 1 << 18
# So that the bytes after a message stay aligned in the kernel's buffers. AMD's CPUs can else take four times as long.
_ALIGNMENT = 64

Incoming = TypeVar("Incoming", bound=Message, covariant=True)


class Link(Protocol[Incoming]):
    """Raises `ConnectionError` once the peer has left, and `TimeoutError` if it has been silent for too long."""

    async def read(self) -> Incoming: ...

    async def write(self, message: Message) -> None: ...


class KeptConnection(Generic[Incoming]):
    """A read may be cancelled without losing anything. After a cancelled write, the connection must be closed."""

    def __init__(self, connection: socket.socket, incoming: type[Incoming], timeout_secs: float) -> None:
        self.socket = connection
        self.timeout_secs = timeout_secs
        self._incoming = incoming
        self._loop = asyncio.get_running_loop()
        self._unread = bytearray()

    async def read(self) -> Incoming:
        while True:
            end = _LENGTH_BYTES + int.from_bytes(self._unread[:_LENGTH_BYTES])
            if len(self._unread) >= _padded(end):
                data = self._unread[_LENGTH_BYTES:end]
                del self._unread[: _padded(end)]
                try:
                    return self._incoming.FromString(bytes(data))
                except DecodeError:
                    raise ConnectionError("it sent what is not a message") from None
            if len(self._unread) >= _LENGTH_BYTES and end > MAX_MESSAGE_BYTES:
                raise ConnectionError("it sent what is not a message")
            space = memoryview(bytearray(_READ_BYTES))
            self._unread += space[: await self._receive(space)]

    async def read_into(self, rest: memoryview) -> None:
        count = min(len(self._unread), len(rest))
        rest[:count] = self._unread[:count]
        del self._unread[:count]
        if count == len(rest):
            return
        try:
            while rest := rest[count:]:
                # Otherwise each of the network's packets would wake the event loop.
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, min(len(rest), _WAKE_BYTES))
                count = await self._receive(rest)
        finally:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)

    async def write(self, *messages: Message, then: memoryview | bytes = b"") -> None:
        framed = b"".join(map(_frame, messages))
        parts = [memoryview(framed), memoryview(then)]
        while any(parts):
            try:
                sent = self.socket.sendmsg(parts)
            except BlockingIOError:
                await self._wait(for_writing=True)
            else:
                parts = [parts[0][sent:], parts[1][max(sent - len(parts[0]), 0) :]]

    async def _receive(self, space: memoryview) -> int:
        while True:
            try:
                count = self.socket.recv_into(space)
            except BlockingIOError:
                await self._wait(for_writing=False)
                continue
            if not count:
                raise ConnectionError("the connection closed")
            return count

    async def _wait(self, *, for_writing: bool) -> None:
        loop, descriptor = self._loop, self.socket.fileno()
        add, remove = (loop.add_writer, loop.remove_writer) if for_writing else (loop.add_reader, loop.remove_reader)
        is_ready: asyncio.Future[bool] = loop.create_future()

        def settle(value: bool) -> None:
            if not is_ready.done():
                is_ready.set_result(value)

        timer = loop.call_later(self.timeout_secs, settle, False)
        add(descriptor, settle, True)
        try:
            if not await is_ready:
                raise TimeoutError
        finally:
            timer.cancel()
            remove(descriptor)


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT


def _frame(message: Message) -> bytes:
    data = message.SerializeToString()
    return (len(data).to_bytes(_LENGTH_BYTES) + data).ljust(_padded(_LENGTH_BYTES + len(data)), b"\0")
