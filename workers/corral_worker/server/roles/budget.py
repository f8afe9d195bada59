"""A bound on memory that requests wait for in turn."""

import asyncio
import contextlib
from collections.abc import Iterator


class Budget:
    """A share larger than the whole is granted when no other is out."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._granted: dict[asyncio.Future[None], int] = {}
        self._waiting: dict[asyncio.Future[None], int] = {}
        self.used = 0

    @contextlib.contextmanager
    def share(self, amount: int) -> Iterator[asyncio.Future[None]]:
        """The future is done once it is granted. It is given back with `release`, or when the block ends."""
        share: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting[share] = amount
        self._grant()
        try:
            yield share
        finally:
            self.release(share)

    def release(self, share: asyncio.Future[None]) -> None:
        self._waiting.pop(share, None)
        self.used -= self._granted.pop(share, 0)
        self._grant()

    def _grant(self) -> None:
        while self._waiting:
            share, amount = next(iter(self._waiting.items()))
            if self.used and self.used + amount > self._size:
                return
            del self._waiting[share]
            if not share.cancelled():
                self._granted[share] = amount
                self.used += amount
                share.set_result(None)
