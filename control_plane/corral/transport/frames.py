"""Whole messages over a stream socket, between Corral's own processes."""

import asyncio
from collections.abc import Callable
from typing import cast

_HEAD_BYTES = 4
_MAX_MESSAGE_BYTES = 256 << 20


class Frames(asyncio.Protocol):
    def __init__(self, on_message: Callable[[bytes], None], on_close: Callable[[], None]) -> None:
        self._on_message, self._on_close = on_message, on_close
        self._transport: asyncio.Transport | None = None
        self._buffer = bytearray()

    @property
    def unsent_bytes(self) -> int:
        return self._transport.get_write_buffer_size() if self._transport else 0

    def send(self, message: bytes) -> None:
        """It is dropped if the connection has closed."""
        if self._transport and not self._transport.is_closing():
            self._transport.write(len(message).to_bytes(_HEAD_BYTES) + message)

    def close(self) -> None:
        if self._transport:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        self._on_close()

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _HEAD_BYTES:
            if (end := _HEAD_BYTES + int.from_bytes(buffer[:_HEAD_BYTES])) > _MAX_MESSAGE_BYTES:
                self.close()
            if len(buffer) < end:
                return
            message = bytes(buffer[_HEAD_BYTES:end])
            del buffer[:end]
            self._on_message(message)
