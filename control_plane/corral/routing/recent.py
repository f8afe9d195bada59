"""How a worker's latest requests ended."""

import time
from collections import deque

from corral.domain.workers import RecentFailures

_KEPT = 50
_MIN_FAILURES = 3
_FORGET_SECS = 120


class RecentOutcomes:
    """Finds the worker that fails often, but not enough times in a row to open its circuit."""

    __slots__ = ("_cause", "_failed_at", "_has_failed", "succeeded_at")

    def __init__(self) -> None:
        self._has_failed: deque[bool] = deque(maxlen=_KEPT)
        self._cause = ""
        #: In seconds since the epoch, since they are compared between routers.
        self._failed_at = self.succeeded_at = 0.0

    @property
    def failures(self) -> RecentFailures | None:
        if self._are_old or (count := sum(self._has_failed)) < _MIN_FAILURES:
            return None
        return RecentFailures(count, len(self._has_failed), self._failed_at, self._cause)

    def record_success(self) -> None:
        self._has_failed.append(False)
        self.succeeded_at = time.time()

    def record_failure(self, cause: str) -> None:
        if self._are_old and any(self._has_failed):
            self._has_failed.clear()
        self._has_failed.append(True)
        self._failed_at, self._cause = time.time(), cause

    @property
    def _are_old(self) -> bool:
        return time.time() - self._failed_at > _FORGET_SECS
