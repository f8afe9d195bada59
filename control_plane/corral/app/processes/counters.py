"""Numbers in memory that a server's processes share. Each writes only its own row."""

import fcntl
import mmap
import time
from collections.abc import Iterator
from enum import IntEnum

_NUMBER_BYTES = 8
_LOCK_POLL_SECS = 0.0001
#: A process that has missed its heartbeats for the second time is not waited for.
HEARTBEAT_SECS, _FROZEN_SECS = 0.5, 3.0


class Column(IntEnum):
    IS_SERVING = 0
    #: Of its snapshot.
    REVISION = 1
    OPEN_CONNECTIONS = 2
    ACCEPTED_AT = 3
    #: The first of three each, for `SharedSlots`.
    REQUEST_SLOTS = 4
    IMAGE_SLOTS = 7
    HEARTBEAT_AT = 10


_COLUMNS = 11


def size_for(processes: int) -> int:
    return processes * _COLUMNS * _NUMBER_BYTES


class Counters:
    def __init__(self, descriptor: int, processes: int) -> None:
        self.descriptor, self.processes = descriptor, processes
        self._numbers = memoryview(mmap.mmap(descriptor, size_for(processes))).cast("d")

    def get(self, row: int, column: int) -> float:
        return self._numbers[row * _COLUMNS + column]

    def set(self, row: int, column: int, value: float) -> None:
        self._numbers[row * _COLUMNS + column] = value

    def column(self, column: int) -> list[float]:
        return list(self._numbers[column::_COLUMNS])

    def is_frozen(self, row: int) -> bool:
        return time.monotonic() - self.get(row, Column.HEARTBEAT_AT) > _FROZEN_SECS

    def others_serving(self, row: int) -> Iterator[int]:
        serving = (other for other, is_serving in enumerate(self.column(Column.IS_SERVING)) if is_serving)
        return (other for other in serving if other != row and not self.is_frozen(other))

    def lock(self) -> None:
        """The kernel releases it however a process ends. One that froze while it held it is not waited for."""
        while True:
            try:
                fcntl.lockf(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except (BlockingIOError, PermissionError):
                if any(at and self.is_frozen(row) for row, at in enumerate(self.column(Column.HEARTBEAT_AT))):
                    return
                time.sleep(_LOCK_POLL_SECS)

    def unlock(self) -> None:
        fcntl.lockf(self.descriptor, fcntl.LOCK_UN)

    def clear(self, row: int) -> None:
        for column in range(_COLUMNS):
            self.set(row, column, 0)


class SharedSlots:
    """One of the router's limits, for all the processes together. Between them, a slot goes by class and arrival."""

    poll_secs: float | None = 0.005

    def __init__(self, counters: Counters, row: int, first: Column, limit: int) -> None:
        self._counters, self._row, self._limit = counters, row, limit
        #: The slots that a process holds, all that it has taken, and the order of its next request or 0.
        self._held, self._taken, self._next = first, first + 1, first + 2

    @property
    def taken_by_others(self) -> int:
        return int(sum(self._counters.column(self._taken)) - self._counters.get(self._row, self._taken))

    def take(self, order: float) -> bool:
        counters, row = self._counters, self._row
        counters.lock()
        try:
            earlier = (index for index, other in enumerate(counters.column(self._next)) if 0 < other < order)
            ahead = sum(index != row and not counters.is_frozen(index) for index in earlier)
            if sum(counters.column(self._held)) + ahead >= self._limit:
                return False
            for column in (self._held, self._taken):
                counters.set(row, column, counters.get(row, column) + 1)
            return True
        finally:
            counters.unlock()

    def give_back(self) -> None:
        self._counters.set(self._row, self._held, self._counters.get(self._row, self._held) - 1)

    def announce(self, order: float | None) -> None:
        self._counters.set(self._row, self._next, order or 0)
