"""Learning how many requests a worker runs at once, from its load reports or else from how long requests take.

Too low a value wastes the engine, so it takes clear evidence to set one, and a loss of throughput raises it.
"""

import math
import time

from corral.domain.engine_reports import RankLoad
from corral.routing.capacity_reports import SerialPrefillDetector, SlotDetector, is_full
from corral.routing.capacity_timing import PROBE_FACTOR, TimingEstimator

# One window of requests in this many is a probe.
_PROBE_EVERY = 4
_REPORT_TRUSTED_SECS = 30
_FORGET_SECS, _IN_TURN_SECS = 600, 300
_MIN_PATIENCE_SECS = 5


class LearnedCapacity:
    """It counts the requests of one router, and of those that it hears. Times are on the monotonic clock."""

    def __init__(self) -> None:
        self.value: int | None = None
        #: Until when it is taken to compute prompts one after another.
        self.prefills_in_turn_until = 0.0
        self._timing, self._slots, self._serial_prefill = TimingEstimator(), SlotDetector(), SerialPrefillDetector()
        self._ended = self._windows_until_probe = 0
        self._usual_secs = self._full_at = self._moved_at = 0.0
        self._reported_at = -math.inf
        #: The last value that any router has learned, with the time of that since the epoch.
        self._latest: tuple[int | None, float] = None, 0.0

    @property
    def limit(self) -> int | None:
        return math.ceil(self.value * PROBE_FACTOR) if self.value and not self._windows_until_probe else self.value

    @property
    def news(self) -> tuple[int, float] | None:
        if self.value != self._latest[0]:
            self._latest = self.value, time.time()
        return (self.value, self._latest[1]) if self.value else None

    def take_hint(self, news: tuple[int, float] | None, ended: int, now: float) -> None:
        """From another router, of whose requests there `ended` have ended since its last."""
        if ended:
            self._ended, self._moved_at = self._ended + ended, now
        if news and news[1] > (self.news or self._latest)[1]:
            self._set(news[0], now)
            self._latest = news

    def record_output(self, overlap: int) -> None:
        """At a request's first output. `overlap` counts it and the older requests that have not ended.

        Engines start requests in order, so all of those run at once.
        """
        self._timing.peak_overlap = max(self._timing.peak_overlap, overlap)
        self._raise_to(overlap)

    def record_end(self, in_flight: int, wait_secs: float, total_secs: float, tokens: int | None, now: float) -> None:
        """`in_flight` is from when it was sent, itself included. `tokens` is None for a stream."""
        self._ended, self._moved_at = self._ended + 1, now
        if not (window := self._timing.record_end(self.value, in_flight, wait_secs, total_secs, tokens, now)):
            return
        self._usual_secs = window.total_secs / window.requests
        self._windows_until_probe = (self._windows_until_probe - 1) % _PROBE_EVERY
        if now - self._reported_at > _REPORT_TRUSTED_SECS:
            if self.value:
                self._raise_to(self._timing.at_least(self.value, window))
            elif guess := self._timing.first_guess(window, now):
                self._set(guess, now)
        self._timing.peak_overlap = 0

    def take_report(self, loads: list[RankLoad], in_flight: int, now: float) -> None:
        running, waiting = sum(one.num_running_reqs for one in loads), sum(one.num_waiting_reqs for one in loads)
        if not running or in_flight > 1.5 * (running + waiting) + 2:
            return  # it has a queue that it does not report
        self._reported_at = now
        self._timing.forget_throughput()
        own = max(round(running * min(in_flight / (running + waiting), 1)), 1)
        self._raise_to(own)
        if self._serial_prefill.observe(running, waiting) and not self.value:
            self.prefills_in_turn_until = now + _IN_TURN_SECS
        has_slots = self._slots.observe(running, waiting, self._ended, max(own, 4))
        if waiting and (has_slots or all(map(is_full, loads))) and own != self.value:
            self._set(own, now)

    def check(self, *, is_full: bool, now: float) -> None:
        """Called regularly while there is a value."""
        assert self.value
        if not is_full:
            self._moved_at = now
            self.value = self.value if now - self._full_at < _FORGET_SECS else None
            return
        self._full_at = now
        # These are not the requests that it was learned from.
        if now - self._moved_at > max(_MIN_PATIENCE_SECS, 10 * self._usual_secs):
            self.value, self._moved_at, self._usual_secs = 2 * self.value, now, 0.0

    def _set(self, value: int, now: float) -> None:
        self._windows_until_probe = self._windows_until_probe if self.value else 0
        self.value, self._full_at, self._moved_at = value, now, now

    def _raise_to(self, count: int) -> None:
        if self.value and count > self.value:
            self.value, self._windows_until_probe = count, 0
