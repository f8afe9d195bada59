"""How often, and how soon, a failed request is tried again."""

import random
import time
from dataclasses import dataclass

# Retries that are always allowed, so that a quiet router has some.
_FREE_PER_SEC = 10
_MAX_SAVED = 100


@dataclass(frozen=True)
class RetrySettings:
    max_retries: int
    initial_backoff_ms: float
    max_backoff_ms: float
    backoff_multiplier: float
    jitter_factor: float
    #: Retries for each request, on average.
    budget_ratio: float

    def backoff_secs(self, earlier_pauses: int) -> float:
        pause = min(self.initial_backoff_ms * self.backoff_multiplier ** min(earlier_pauses, 50), self.max_backoff_ms)
        return pause / 1000 * (1 + random.uniform(-self.jitter_factor, self.jitter_factor))


class RetryBudget:
    """Keeps retries from multiplying the load on a fleet that is already refusing work."""

    def __init__(self, ratio: float) -> None:
        self._ratio = ratio
        self._saved = float(_MAX_SAVED)
        self._counted_at = time.monotonic()

    def record_request(self) -> None:
        self._saved = min(self._saved + self._ratio, _MAX_SAVED)

    def spend(self) -> bool:
        now = time.monotonic()
        self._saved, self._counted_at = min(self._saved + (now - self._counted_at) * _FREE_PER_SEC, _MAX_SAVED), now
        if self._saved < 1:
            return False
        self._saved -= 1
        return True
