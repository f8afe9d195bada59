"""Traffic counts per time slot, which can be summed across routers."""

import bisect

from msgspec import Struct, field

SLOT_SECS = 5
KEPT_SECS = 3600

# Histogram bounds from 1 ms to about 20 minutes. Stored slots refer to them by index, so they must not change.
_TTFT_BOUNDS = [0.001 * 1.25**index for index in range(64)]


class Usage(Struct, omit_defaults=True):
    requests: int = 0
    #: Server errors, and client errors.
    failed: int = 0
    refused: int = 0
    tokens: int = 0
    #: A histogram of time to first token: counts by the index of their bound.
    waits: dict[int, int] = field(default_factory=dict)
    #: Requests by the route that they named, and by the model that they were sent to.
    routed: dict[str, dict[str, int]] = field(default_factory=dict)

    def record_routed(self, route: str, model: str, count: int = 1) -> None:
        counts = self.routed.setdefault(route, {})
        counts[model] = counts.get(model, 0) + count

    def add(self, other: "Usage") -> None:
        self.requests += other.requests
        self.failed += other.failed
        self.refused += other.refused
        self.tokens += other.tokens
        for route, counts in other.routed.items():
            for model, count in counts.items():
                self.record_routed(route, model, count)
        for index, count in other.waits.items():
            self.waits[index] = self.waits.get(index, 0) + count

    def record_ttft(self, secs: float) -> None:
        index = bisect.bisect_left(_TTFT_BOUNDS, secs, hi=len(_TTFT_BOUNDS) - 1)
        self.waits[index] = self.waits.get(index, 0) + 1

    def ttft_quantile(self, quantile: float) -> float | None:
        """A quantile of the time to first token, accurate to 12.5%."""
        left = quantile * sum(self.waits.values())
        for index in sorted(self.waits):
            left -= self.waits[index]
            if left <= 0:
                return _TTFT_BOUNDS[index] * 0.9
        return None
