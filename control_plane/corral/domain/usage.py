"""What routers served, counted in slots of time that can be added up over routers."""

import bisect
import time
from collections import defaultdict
from typing import Self

from msgspec import Struct, field

from corral.domain.errors import ClientLeft, CorralError

SLOT_SECS = 5
KEPT_SECS = 3600

# Each is a quarter above the last: from 1 ms to about 20 minutes. Stored slots refer to them by index.
_WAIT_BOUNDS = [0.001 * 1.25**index for index in range(64)]


class Usage(Struct, omit_defaults=True):
    requests: int = 0
    #: Requests that the fleet failed, and those that it refused as the client's mistake.
    failed: int = 0
    refused: int = 0
    tokens: int = 0
    #: How many first tokens came within each of the bounds.
    waits: dict[int, int] = field(default_factory=dict)

    def add(self, other: "Usage") -> None:
        self.requests += other.requests
        self.failed += other.failed
        self.refused += other.refused
        self.tokens += other.tokens
        for index, count in other.waits.items():
            self.waits[index] = self.waits.get(index, 0) + count

    def wait_secs(self, quantile: float) -> float | None:
        """The time to first token, to within an eighth."""
        left = quantile * sum(self.waits.values())
        for index in sorted(self.waits):
            left -= self.waits[index]
            if left <= 0:
                return _WAIT_BOUNDS[index] * 0.9
        return None


class Meter:
    """One router's usage that is yet to be reported."""

    def __init__(self) -> None:
        self._slots: dict[int, Usage] = defaultdict(Usage)
        #: Their tokens are added up once in a while, and not one by one.
        self.open: set[Tally] = set()

    @property
    def now(self) -> Usage:
        return self._slots[int(time.time() // SLOT_SECS)]

    def take(self) -> dict[int, Usage]:
        for tally in self.open:
            tally.count()
        taken, self._slots = self._slots, defaultdict(Usage)
        return taken


class Tally:
    """One request, as a context manager, and its tokens."""

    __slots__ = ("_counted", "_meter", "_started", "tokens")

    def __init__(self, meter: Meter) -> None:
        #: In the answer so far.
        self.tokens = 0
        self._counted = 0
        self._meter = meter
        self._started: float | None = time.monotonic()

    def __enter__(self) -> Self:
        self._meter.now.requests += 1
        self._meter.open.add(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._meter.open.remove(self)
        self.count()
        if isinstance(error, CorralError) and error.status < 500 and error.status != 429:
            self._meter.now.refused += 1
        elif isinstance(error, Exception) and not isinstance(error, ClientLeft):
            self._meter.now.failed += 1

    def note_first_token(self) -> None:
        """Not for an answer that comes in one piece, whose first token is not seen."""
        if self._started is not None:
            index = bisect.bisect_left(_WAIT_BOUNDS, time.monotonic() - self._started, hi=len(_WAIT_BOUNDS) - 1)
            waits, self._started = self._meter.now.waits, None
            waits[index] = waits.get(index, 0) + 1

    def count(self) -> None:
        if self.tokens > self._counted:
            self._meter.now.tokens += self.tokens - self._counted
            self._counted = self.tokens
