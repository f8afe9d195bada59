"""Telling from real traffic that a worker differs from its peers. That only calls for a check, and blames nobody."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from corral.domain.workers import Suspicion

_WINDOW_RESPONSES = 20
_MIN_INCIDENTS = 3
_SHARE_RATIO, _MIN_EXTRA_EMPTY = 3, 0.5
_SLOW_RATIO, _MIN_SLOW_SECS = 5, 1.0
_RUNAWAY_RATIO, _MIN_RUNAWAY_TOKENS = 4, 64


@dataclass(slots=True)
class Window:
    """A worker's latest requests. Times and lengths are summed as logarithms, so that no one request decides."""

    responses: int = 0
    faults: int = 0
    log_waits: float = 0.0
    #: The responses whose length is known, and those of them that had one token at most.
    sized: int = 0
    empty: int = 0
    log_tokens: float = 0.0

    @property
    def is_full(self) -> bool:
        return self.responses >= _WINDOW_RESPONSES or self.faults >= _MIN_INCIDENTS or self.empty >= _MIN_INCIDENTS

    def record_wait(self, secs: float) -> None:
        self.responses += 1
        self.log_waits += math.log(secs + 0.001)

    def record_length(self, tokens: int) -> None:
        self.sized += 1
        self.empty += tokens <= 1
        self.log_tokens += math.log(tokens + 1)


def compare(own: Window, of_peers: Sequence[Window]) -> Suspicion | None:
    peers = Window(*(sum(getattr(window, name) for window in of_peers) for name in Window.__slots__))
    if own.faults >= _MIN_INCIDENTS and _fault_share(own) > min(_SHARE_RATIO * _fault_share(peers), 0.5):
        return "errors"
    if (
        peers.sized
        and own.empty >= _MIN_INCIDENTS
        and own.empty / own.sized > peers.empty / peers.sized + _MIN_EXTRA_EMPTY
    ):
        return "empty"
    if own.responses < _WINDOW_RESPONSES:
        return None
    if _typical(own.log_tokens, own.sized) > max(
        _RUNAWAY_RATIO * _typical(peers.log_tokens, peers.sized, math.inf), _MIN_RUNAWAY_TOKENS
    ):
        return "runaway"
    usual_wait = _typical(peers.log_waits, peers.responses, math.inf)
    return "slow" if _typical(own.log_waits, own.responses) > max(_SLOW_RATIO * usual_wait, _MIN_SLOW_SECS) else None


def _fault_share(window: Window) -> float:
    return window.faults / max(window.faults + window.responses, 1)


def _typical(log_sum: float, count: int, unknown: float = 0) -> float:
    """The geometric mean."""
    return math.exp(log_sum / count) if count else unknown
