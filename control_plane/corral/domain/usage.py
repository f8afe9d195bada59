"""What routers served, counted in slots of time that can be added up over routers."""

import bisect
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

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

    @property
    def now(self) -> Usage:
        return self._slots[int(time.time() // SLOT_SECS)]

    def take(self) -> dict[int, Usage]:
        taken, self._slots = self._slots, defaultdict(Usage)
        return taken

    @contextmanager
    def request(self) -> Iterator["Tally"]:
        self.now.requests += 1
        try:
            yield Tally(self)
        except ClientLeft:
            raise
        except Exception as error:
            if isinstance(error, CorralError) and error.status < 500 and error.status != 429:
                self.now.refused += 1
            else:
                self.now.failed += 1
            raise


class Tally:
    """One request's tokens."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._started = time.monotonic()
        self._tokens = 0

    def reach(self, tokens: int) -> None:
        """The answer has this many tokens so far."""
        if tokens <= self._tokens:
            return
        usage = self._meter.now
        if not self._tokens:
            index = bisect.bisect_left(_WAIT_BOUNDS, time.monotonic() - self._started, hi=len(_WAIT_BOUNDS) - 1)
            usage.waits[index] = usage.waits.get(index, 0) + 1
        usage.tokens += tokens - self._tokens
        self._tokens = tokens

    def add_whole(self, tokens: int) -> None:
        """The answer came in one piece, so its first token was not seen."""
        self._meter.now.tokens += tokens
