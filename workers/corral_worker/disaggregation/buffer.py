"""Limits the host memory that a decode worker uses for KV that is not in its cache yet."""

import asyncio
import contextlib
from collections.abc import Iterator


class TransferBuffer:
    """Reservations are granted in order of arrival. One that is larger than the buffer is granted when it is empty."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.used = 0
        self._granted: dict[asyncio.Future[None], int] = {}
        self._waiting: dict[asyncio.Future[None], int] = {}

    @contextlib.contextmanager
    def reserve(self, nbytes: int) -> Iterator[asyncio.Future[None]]:
        """The future is done once the reservation is granted. It lasts until `release`, or the end of the block."""
        reservation: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting[reservation] = nbytes
        self._grant()
        try:
            yield reservation
        finally:
            self.release(reservation)

    def release(self, reservation: asyncio.Future[None]) -> None:
        self._waiting.pop(reservation, None)
        self.used -= self._granted.pop(reservation, 0)
        self._grant()

    def _grant(self) -> None:
        while self._waiting:
            reservation, nbytes = next(iter(self._waiting.items()))
            if self.used and self.used + nbytes > self.size:
                return
            del self._waiting[reservation]
            if not reservation.cancelled():
                self._granted[reservation] = nbytes
                self.used += nbytes
                reservation.set_result(None)
