"""A circuit breaker for one worker."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from corral.domain.workers import Circuit


@dataclass(frozen=True)
class BreakerSettings:
    failure_threshold: int
    success_threshold: int
    open_secs: float
    enabled: bool = True


class Breaker:
    """Opens after consecutive faults. After a pause it is half open: successes close it, a fault opens it."""

    def __init__(self, settings: BreakerSettings, clock: Callable[[], float] = time.monotonic) -> None:
        self._settings = settings
        self._clock = clock
        self._failures = 0
        self._successes = 0
        self._opened_at: float | None = None
        #: The fault that opened it.
        self.cause: str | None = None

    @property
    def state(self) -> Circuit:
        if self._opened_at is None:
            return "closed"
        return "open" if self._clock() - self._opened_at < self._settings.open_secs else "half_open"

    def record_success(self) -> None:
        self._failures = 0
        if self.state == "half_open":
            self._successes += 1
            if self._successes >= self._settings.success_threshold:
                self._opened_at = self.cause = None

    def record_fault(self, cause: str) -> None:
        self._failures += 1
        state = self.state
        tripped = state == "half_open" or (state == "closed" and self._failures >= self._settings.failure_threshold)
        if tripped and self._settings.enabled:
            self._opened_at, self._successes, self.cause = self._clock(), 0, cause
