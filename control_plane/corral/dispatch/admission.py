"""A router's limits on the requests that run at once."""

import asyncio
import time
from dataclasses import dataclass
from typing import Protocol

from corral.domain.access import Caller
from corral.domain.errors import Overloaded
from corral.domain.keys import PRIORITY_CLASSES
from corral.routing.fair_queue import Entry, FairQueue
from corral.telemetry.context import RequestContext

# Longer than any machine has been up.
_CLASS_SECS = 1e9


@dataclass(frozen=True)
class QueueSettings:
    size: int
    timeout_secs: float


_Place = Entry[asyncio.Future[bool]]


class Slots(Protocol):
    """A number of slots, which other processes may use too. An `order` says whose turn it is: the lowest's."""

    #: How often to look for a slot that another process has freed. None if there is no other.
    poll_secs: float | None

    @property
    def taken_by_others(self) -> int: ...

    def take(self, order: float) -> bool: ...

    def give_back(self) -> None: ...

    def announce(self, order: float | None) -> None:
        """That of this process's next request, if one waits."""


class _OwnSlots:
    poll_secs: float | None = None
    taken_by_others = 0

    def __init__(self, limit: int) -> None:
        self._free = limit

    def take(self, order: float) -> bool:
        is_free = self._free > 0
        self._free -= is_free
        return is_free

    def give_back(self) -> None:
        self._free += 1

    def announce(self, order: float | None) -> None:
        pass


class Admission:
    """A number of slots, with a bounded queue before them. It goes by class, and keys share by weight."""

    def __init__(self, limit: int, queue: QueueSettings, what: str, slots: Slots | None = None) -> None:
        self._slots, self._settings = slots or _OwnSlots(limit), queue
        self._timer: asyncio.TimerHandle | None = None
        self._taken_by_others = 0
        self._queue: FairQueue[asyncio.Future[bool]] = FairQueue()
        #: Those that have had a slot before. Another queue bounds them.
        self._returning: set[_Place] = set()
        self._busy = f"The router is at its limit of {limit} {what} at once"

    @property
    def waiting(self) -> int:
        return self._queue.count - len(self._returning)

    async def enter(self, caller: Caller, tokens: int, *, is_returning: bool = False) -> _Place | None:
        """Gives its place if it had to wait, which is to be settled with the tokens that it has really used."""
        if not self._queue.count and self._slots.take(_order(caller, time.monotonic())):
            return None
        admitted: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        place = self._queue.add(admitted, caller, tokens, time.monotonic(), goes_first=is_returning)
        if is_returning:
            self._returning.add(place)
        elif self.waiting > self._settings.size:
            self._refuse_one()
        self._admit_waiting()
        try:
            # Unlike a plain await, this never cancels the future, which may be about to bring a slot.
            await asyncio.wait([admitted], timeout=None if is_returning else self._settings.timeout_secs)
        except BaseException:
            if admitted.done() and admitted.result():
                self.leave()
            raise
        finally:
            self._returning.discard(place)
            if not admitted.done():
                self._queue.remove(place)
                self._admit_waiting()
        if not admitted.done():
            raise Overloaded(f"{self._busy}, and this one waited for {self._settings.timeout_secs:g} s")
        if not admitted.result():
            raise Overloaded(f"{self._busy}, and {self._settings.size} more are waiting")
        return place

    def leave(self) -> None:
        self._slots.give_back()
        if self._queue.count:
            self._admit_waiting()

    def _admit_waiting(self) -> None:
        taken, order = self._slots.taken_by_others, None
        if taken != self._taken_by_others:
            self._taken_by_others = taken
            self._queue.pass_over(PRIORITY_CLASSES[0])
        while self._queue.count:
            place, is_starving = self._queue.next(time.monotonic())
            order = place.arrived_at if is_starving else _order(place.caller, place.arrived_at)
            if not self._slots.take(order):
                break
            self._queue.start(place)
            self._returning.discard(place)
            place.item.set_result(True)
        self._slots.announce(order if self._queue.count else None)
        if self._timer:
            self._timer.cancel()
        if self._queue.count and self._slots.poll_secs:
            self._timer = asyncio.get_running_loop().call_later(self._slots.poll_secs, self._admit_waiting)

    def _refuse_one(self) -> None:
        """From the lowest class, and there from the key with most waiting."""
        place = max(
            (one for one in self._queue.newest_of_each_key() if one not in self._returning),
            key=lambda one: (
                PRIORITY_CLASSES.index(one.caller.priority),
                len(one.flow.waiting) / one.caller.weight,
                one.arrived_at,
            ),
        )
        self._queue.remove(place)
        place.item.set_result(False)


def _order(caller: Caller, arrived_at: float) -> float:
    return (PRIORITY_CLASSES.index(caller.priority) + 1) * _CLASS_SECS + arrived_at


class Slot:
    """One request's use of an `Admission`."""

    def __init__(self, admission: Admission, context: RequestContext) -> None:
        self._admission, self._context = admission, context
        self._is_held = False
        self._place: _Place | None = None

    async def take(self, prompt_tokens: int) -> None:
        if self._is_held:
            return
        began = time.monotonic()
        try:
            place = await self._admission.enter(self._context.caller, prompt_tokens)
        except BaseException:
            self._context.queue_secs += time.monotonic() - began
            raise
        self._is_held, self._place = True, place or self._place
        self._context.queue_secs += time.monotonic() - began if place else 0

    async def take_again(self) -> None:
        if not self._is_held:
            if place := await self._admission.enter(self._context.caller, 0, is_returning=True):
                place.settle(0)
            self._is_held = True

    def give_back(self) -> None:
        if self._is_held:
            self._is_held = False
            self._admission.leave()

    def end(self) -> None:
        if self._place:
            self._place.settle(self._context.used_tokens)
        self.give_back()
