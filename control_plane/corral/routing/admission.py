"""A limit on how many requests run at once, with a bounded queue before it."""

import asyncio
from dataclasses import dataclass

from corral.domain.errors import CorralError


class Overloaded(CorralError):
    status = 429
    code = "overloaded"


@dataclass(frozen=True)
class QueueSettings:
    size: int
    timeout_secs: float


class Admission:
    def __init__(self, limit: int, queue: QueueSettings, what: str) -> None:
        self._slots = asyncio.Semaphore(limit)
        self._queue = queue
        self._busy = f"The router is at its limit of {limit} {what} at once"
        self._waiting = 0

    @property
    def waiting(self) -> int:
        return self._waiting

    async def enter(self) -> None:
        """First come, first served."""
        if self._slots.locked() and self._waiting >= self._queue.size:
            raise Overloaded(f"{self._busy}, and {self._waiting} more are waiting")
        self._waiting += 1
        try:
            async with asyncio.timeout(self._queue.timeout_secs):
                await self._slots.acquire()
        except TimeoutError:
            raise Overloaded(f"{self._busy}, and this one waited for {self._queue.timeout_secs:g} s") from None
        finally:
            self._waiting -= 1

    def leave(self) -> None:
        self._slots.release()
