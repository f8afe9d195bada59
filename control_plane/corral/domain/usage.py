"""What routers served, counted in slots of time that can be added up over routers."""

import bisect

from msgspec import Struct, field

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

    def note_wait(self, secs: float) -> None:
        index = bisect.bisect_left(_WAIT_BOUNDS, secs, hi=len(_WAIT_BOUNDS) - 1)
        self.waits[index] = self.waits.get(index, 0) + 1

    def wait_secs(self, quantile: float) -> float | None:
        """The time to first token, to within an eighth."""
        left = quantile * sum(self.waits.values())
        for index in sorted(self.waits):
            left -= self.waits[index]
            if left <= 0:
                return _WAIT_BOUNDS[index] * 0.9
        return None
