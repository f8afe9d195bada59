"""A source's rooms, and the rules for their lives. No I/O."""

import asyncio
import json
import time
from collections import OrderedDict
from dataclasses import dataclass

from corral_worker.transfer.base import Limits, Parcel, TransferError

# How long, and for how many rooms, it is known how they ended.
REMEMBER_SECS = 120.0
MAX_ENDINGS = 65_536


@dataclass
class Ending:
    at: float
    opened: bool
    error: str | None


class Room:
    """Made by whichever side arrives first."""

    def __init__(self, number: int, table: "RoomTable") -> None:
        self.number = number
        self.opened = False
        self.claimed = False
        self.header_json = ""
        self.buffers: list[memoryview] = []
        self.error: str | None = None
        self.ready = asyncio.Event()  # filled or ended
        self.ended = asyncio.Event()
        self._table = table
        self._timer: asyncio.TimerHandle | None = None

    def fill(self, parcel: Parcel) -> None:
        if self.ended.is_set():
            return
        if self.ready.is_set():
            raise TransferError(f"room {self.number} is filled already")
        self.header_json = json.dumps(dict(parcel.header))
        self.buffers = [buffer.cast("B") if buffer.nbytes else memoryview(b"") for buffer in parcel.buffers]
        self.ready.set()
        if not self.claimed:
            self.expire("nobody claimed it")

    def fail(self, reason: str) -> None:
        self.end(reason)

    async def delivered(self) -> None:
        await self.ended.wait()
        if self.error is not None:
            raise TransferError(f"room {self.number} was not delivered: {self.error}")

    def end(self, error: str | None) -> None:
        if self.ended.is_set():
            return
        self.error = error
        self.buffers = []
        self.keep()
        self.ready.set()
        self.ended.set()
        self._table.remove(self)

    def expire(self, reason: str) -> None:
        """Fail after the timeout, unless `keep` is called first."""
        secs = self._table.limits.timeout_secs
        self._timer = asyncio.get_running_loop().call_later(secs, self.fail, f"{reason} within {secs:g} s")

    def keep(self) -> None:
        if self._timer:
            self._timer.cancel()


class RoomTable:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._open: dict[int, Room] = {}
        self._claimed_early: dict[int, Room] = {}
        # For the side that comes late. Oldest first.
        self._endings: OrderedDict[int, Ending] = OrderedDict()

    def __len__(self) -> int:
        return len(self._open)

    @property
    def bytes_held(self) -> int:
        return sum(len(buffer) for room in self._open.values() for buffer in room.buffers)

    def open(self, number: int) -> Room:
        ending = self._ending(number)
        if number in self._open or (ending and ending.opened):
            raise TransferError(f"room {number} was opened already")
        room = self._claimed_early.pop(number, None) or Room(number, self)
        room.opened = True
        room.keep()
        self._open[number] = room
        if ending:
            room.end(ending.error)
        return room

    def claim(self, number: int) -> Room:
        if ending := self._ending(number):
            raise TransferError(ending.error if ending.error is not None else "it was claimed already")
        room = self._find(number)
        if room is None:
            if len(self._claimed_early) >= self.limits.max_early_claims:
                raise TransferError(f"{len(self._claimed_early)} claims are waiting already for rooms to open")
            room = self._claimed_early[number] = Room(number, self)
            room.expire("it was not opened")
        elif room.claimed:
            raise TransferError("it was claimed already")
        else:
            room.keep()
        room.claimed = True
        return room

    def fail_all(self, reason: str) -> None:
        for room in [*self._open.values(), *self._claimed_early.values()]:
            room.fail(reason)

    def remove(self, room: Room) -> None:
        """Only for a room that has just ended."""
        self._open.pop(room.number, None)
        self._claimed_early.pop(room.number, None)
        self._endings[room.number] = Ending(time.monotonic(), room.opened, room.error)
        self._endings.move_to_end(room.number)
        if len(self._endings) > MAX_ENDINGS:
            self._endings.popitem(last=False)

    def _find(self, number: int) -> Room | None:
        return self._open.get(number) or self._claimed_early.get(number)

    def _ending(self, number: int) -> Ending | None:
        ending = self._endings.get(number)
        return ending if ending and time.monotonic() - ending.at < REMEMBER_SECS else None
