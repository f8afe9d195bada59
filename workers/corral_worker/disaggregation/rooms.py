"""A sender's rooms and their state changes. No I/O."""

import asyncio
import json
from collections.abc import Sequence
from typing import NamedTuple

from cachetools import TTLCache

from corral_worker.disaggregation.base import Payload, TransferError, TransferSettings

# Ended rooms are remembered, so that a side that arrives late gets the error at once.
ENDED_ROOM_SECS = 120.0
MAX_ENDED_ROOMS = 65_536


class _EndedRoom(NamedTuple):
    opened: bool
    error: str | None
    failed_peers: Sequence[str]


class Room:
    """Created by whichever side arrives first. It ends when it is delivered, fails or expires."""

    def __init__(self, number: int, table: "RoomTable") -> None:
        self.number = number
        self.opened = False
        self.claimed = False
        self.header_json = ""
        self.buffers: list[memoryview] = []
        self.error: str | None = None
        self.failed_peers: Sequence[str] = ()
        self.ready = asyncio.Event()  # filled or ended
        self.ended = asyncio.Event()
        self._table = table
        self._timer: asyncio.TimerHandle | None = None

    def fill(self, payload: Payload) -> None:
        """Does nothing if the room has ended."""
        if self.ended.is_set():
            return
        if self.ready.is_set():
            raise TransferError(f"room {self.number} is filled already")
        self.header_json = json.dumps(dict(payload.header))
        self.buffers = [buffer.cast("B") if buffer.nbytes else memoryview(b"") for buffer in payload.buffers]
        self.ready.set()
        if not self.claimed:
            self.start_timeout("nobody claimed it")

    async def delivered(self) -> None:
        """Return once the receiver has the payload, or raise `TransferError`. Cancelling it leaves the room open."""
        await self.ended.wait()
        if self.error is not None:
            raise TransferError(f"room {self.number} was not delivered: {self.error}")

    def end(self, error: str | None, failed_peers: Sequence[str] = ()) -> None:
        """None means delivered. The receiver is sent both arguments. Does nothing if the room has ended."""
        if self.ended.is_set():
            return
        self.error, self.failed_peers = error, failed_peers
        self.buffers = []
        self.cancel_timeout()
        self.ready.set()
        self.ended.set()
        self._table.record_end(self)

    def start_timeout(self, reason: str) -> None:
        secs = self._table.settings.timeout_secs
        self._timer = asyncio.get_running_loop().call_later(secs, self.end, f"{reason} within {secs:g} s")

    def cancel_timeout(self) -> None:
        if self._timer:
            self._timer.cancel()


class RoomTable:
    def __init__(self, settings: TransferSettings) -> None:
        self.settings = settings
        self._open: dict[int, Room] = {}
        self._claimed_early: dict[int, Room] = {}
        self._ended: TTLCache[int, _EndedRoom] = TTLCache(MAX_ENDED_ROOMS, ENDED_ROOM_SECS)

    def __len__(self) -> int:
        """The rooms that are open, filled or not."""
        return len(self._open)

    @property
    def bytes_held(self) -> int:
        return sum(len(buffer) for room in self._open.values() for buffer in room.buffers)

    def open(self, number: int) -> Room:
        """The sender's side. An open room never expires before it is filled. It has ended if its receiver has left."""
        ended = self._ended.get(number)
        if number in self._open or (ended and ended.opened):
            raise TransferError(f"room {number} was opened already")
        room = self._claimed_early.pop(number, None) or Room(number, self)
        room.opened = True
        room.cancel_timeout()
        self._open[number] = room
        if ended:
            room.end(ended.error)
        return room

    def claim(self, number: int) -> Room:
        """The receiver's side."""
        if ended := self._ended.get(number):
            raise TransferError(
                ended.error if ended.error is not None else "it was claimed already", ended.failed_peers
            )
        room = self.find(number)
        if room is None:
            if len(self._claimed_early) >= self.settings.max_early_claims:
                raise TransferError(f"{len(self._claimed_early)} claims are waiting already for rooms to open")
            room = self._claimed_early[number] = Room(number, self)
            room.start_timeout("it was not opened")
        elif room.claimed:
            raise TransferError("it was claimed already")
        else:
            room.cancel_timeout()
        room.claimed = True
        return room

    def find(self, number: int) -> Room | None:
        return self._open.get(number) or self._claimed_early.get(number)

    def end_all(self, error: str) -> None:
        for room in [*self._open.values(), *self._claimed_early.values()]:
            room.end(error)

    def record_end(self, room: Room) -> None:
        self._open.pop(room.number, None)
        self._claimed_early.pop(room.number, None)
        self._ended[room.number] = _EndedRoom(room.opened, room.error, room.failed_peers)
