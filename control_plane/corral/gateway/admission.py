"""A router's limits on the requests that run at once."""

import asyncio
import time
from dataclasses import dataclass

from corral.domain.access import Caller
from corral.domain.errors import Overloaded
from corral.domain.keys import PRIORITY_CLASSES
from corral.routing.fair_queue import FairQueue


@dataclass(frozen=True)
class QueueSettings:
    size: int
    timeout_secs: float


class Admission:
    """A number of slots, with a bounded queue before them. It goes by class, and keys take turns by weight."""

    def __init__(self, limit: int, queue: QueueSettings, what: str) -> None:
        self._free, self._settings = limit, queue
        self._queue: FairQueue[asyncio.Future[bool]] = FairQueue()
        self._busy = f"The router is at its limit of {limit} {what} at once"

    @property
    def waiting(self) -> int:
        return self._queue.count

    async def enter(self, caller: Caller) -> None:
        if self._free:
            self._free -= 1
            return
        admitted: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        place = self._queue.add(admitted, caller, 1, time.monotonic())
        if self.waiting > self._settings.size:
            self._refuse_one()
        try:
            # Unlike a plain await, this never cancels the future, which may be about to bring a slot.
            await asyncio.wait([admitted], timeout=self._settings.timeout_secs)
        except BaseException:
            if admitted.done() and admitted.result():
                self.leave()
            raise
        finally:
            if not admitted.done():
                self._queue.remove(place)
        if not admitted.done():
            raise Overloaded(f"{self._busy}, and this one waited for {self._settings.timeout_secs:g} s")
        if not admitted.result():
            raise Overloaded(f"{self._busy}, and {self._settings.size} more are waiting")

    def leave(self) -> None:
        if not self.waiting:
            self._free += 1
            return
        place, _ = self._queue.next(time.monotonic())
        self._queue.start(place)
        place.item.set_result(True)

    def _refuse_one(self) -> None:
        """From the lowest class, and there from the key with most waiting."""
        place = max(
            self._queue.newest_of_each_key(),
            key=lambda one: (
                PRIORITY_CLASSES.index(one.caller.priority),
                len(one.flow.waiting) / one.caller.weight,
                one.arrived_at,
            ),
        )
        self._queue.remove(place)
        place.item.set_result(False)
