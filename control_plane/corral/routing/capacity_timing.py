"""Estimating a worker's capacity from how long its requests take, for an engine that reports no load."""

import math
from dataclasses import dataclass

#: To find out whether there is more room, some windows may send this many times the capacity.
PROBE_FACTOR = 1.25

_MIN_WINDOW = 16
# Requests count as queued in the engine once it serves them for less than this share of their time there.
_QUEUED_SHARE, _MIN_QUEUED_SECS = 0.55, 0.1
# Timing can overstate the capacity by far, so it starts lower and climbs until the throughput is back.
_FIRST_GUESS, _LOST_THROUGHPUT, _GAINED_THROUGHPUT, _GAINS_TO_RAISE = 0.6, 0.85, 1.12, 3


@dataclass(slots=True)
class Window:
    """Requests that have ended. A request's service time is what it would have taken with no queue."""

    began_at: float = 0.0
    requests: int = 0
    in_flight: int = 0
    total_secs: float = 0.0
    service_secs: float = 0.0
    #: Each request's service time, times the requests in flight when it was sent.
    weighted_secs: float = 0.0

    @property
    def throughput(self) -> float:
        """In seconds of service for each second, by Little's law. So it is about the number that run at once."""
        return self.weighted_secs / (self.total_secs or math.inf)

    def add(self, in_flight: int, total_secs: float, service_secs: float, now: float) -> None:
        self.began_at = self.began_at or now
        self.requests += 1
        self.in_flight += in_flight
        self.total_secs += total_secs
        self.service_secs += service_secs
        self.weighted_secs += in_flight * service_secs

    def shows_queueing(self, now: float) -> bool:
        """After a pause of the engine many slow requests end together, and that says nothing of its capacity."""
        is_slow = self.service_secs < _QUEUED_SHARE * self.total_secs
        is_gradual = (now - self.began_at) * self.throughput > 0.4 * self.service_secs
        queued_secs = (self.total_secs - self.service_secs) / self.requests
        return is_slow and is_gradual and queued_secs > _MIN_QUEUED_SECS and self.throughput > 0.25


class TimingEstimator:
    """`capacity` is always the value that holds now, or None."""

    def __init__(self) -> None:
        #: The most requests that were seen to run at once in this window.
        self.peak_overlap = 0
        #: The latest requests, and those from before there was a limit, which show what the engine can do.
        self._window, self._unlimited = Window(), Window()
        #: The wait with nothing else in flight, by whether the request streams: for its first token, or for each token.
        self._base_secs: dict[bool, float] = {}
        self._is_queueing = self._has_lost = False
        #: The throughput at the capacity, and how many probes in a row have beaten it.
        self._at_limit, self._gains = 0.0, 0

    def record_end(
        self, capacity: int | None, in_flight: int, wait_secs: float, total_secs: float, tokens: int | None, now: float
    ) -> Window | None:
        """Returns the window that this request completes."""
        streams, units = tokens is None, tokens or 1
        base = self._base_secs.setdefault(streams, wait_secs / units)
        # Under a limit it stays as it is, so that throughputs can be compared.
        if in_flight == 1 and capacity is None:
            base = self._base_secs[streams] = (base + wait_secs / units) / 2
        is_from_before = capacity and in_flight > math.ceil(capacity * PROBE_FACTOR)
        window = self._unlimited if is_from_before else self._window
        window.add(in_flight, total_secs, total_secs - wait_secs + base * units, now)
        if self._window.requests < max(_MIN_WINDOW, 2 * (capacity or 0)):
            return None
        self._window = Window()
        return window

    def forget_throughput(self) -> None:
        self._unlimited = Window()

    def first_guess(self, window: Window, now: float) -> int | None:
        was_queueing = self._is_queueing
        self._is_queueing = window.shows_queueing(now) and self.peak_overlap < 0.5 * window.in_flight / window.requests
        # The first window of a burst understates the throughput, since its requests were sent as it built up.
        if not (was_queueing and self._is_queueing):
            return None
        self._unlimited, self._is_queueing = window, False
        return max(round(_FIRST_GUESS * window.throughput), self.peak_overlap, 1)

    def at_least(self, capacity: int, window: Window) -> int:
        """What the window shows that the engine can run, or 0."""
        in_flight, throughput, best = window.in_flight / window.requests, window.throughput, self._unlimited.throughput
        if in_flight < 0.9 * capacity or not (best and throughput):
            return 0
        had_lost, self._has_lost = self._has_lost, throughput < _LOST_THROUGHPUT * best
        # One window alone is believed only if the loss is large.
        if self._has_lost and (had_lost or throughput < _LOST_THROUGHPUT**2 * best):
            self._has_lost = False
            return round(in_flight * min(best / throughput, 2))
        if in_flight <= 1.05 * capacity:
            self._at_limit = throughput
            return 0
        # It was a probe. An overlap that stops just at the capacity shows that the engine has gained no room.
        has_gained = throughput > _GAINED_THROUGHPUT * self._at_limit > 0 and self.peak_overlap < capacity
        self._gains = self._gains + 1 if has_gained else 0
        if self._gains < _GAINS_TO_RAISE:
            return 0
        self._at_limit, self._gains = throughput, 0
        return round(in_flight)
