"""Learning how many requests a worker runs at once, from its load reports or else from how long requests take.

Too low a value wastes the engine, so it takes clear evidence to set one, and any sign of more room raises it.
"""

import math
from dataclasses import dataclass

from corral.domain.engine_reports import RankLoad

#: To find out whether there is more room, one window in `_PROBE_EVERY` may send this many times the capacity.
_PROBE_FACTOR, _PROBE_EVERY = 1.25, 4
_MIN_WINDOW = 8
# Requests count as queued in the engine once it serves them for less than this share of their time there.
_QUEUED_SHARE, _MIN_QUEUED_SECS = 0.55, 0.1
_STEADY_REPORTS, _FULL_KV_USAGE = 3, 0.9
_REPORT_TRUSTED_SECS = 30
_FORGET_SECS = 600
_MIN_PATIENCE_SECS = 5


@dataclass(slots=True)
class _Window:
    """The latest requests that have ended. Their service time is what they would have taken with no queue."""

    began_at: float = 0.0
    requests: int = 0
    in_flight: int = 0
    total_secs: float = 0.0
    service_secs: float = 0.0
    #: Each request's service time, times the requests in flight when it was sent.
    weighted_secs: float = 0.0
    peak_streams: int = 0

    @property
    def parallelism(self) -> float:
        """By Little's law."""
        return self.weighted_secs / self.total_secs

    def shows_queueing(self, now: float) -> bool:
        """After a pause of the engine many slow requests end together, and that says nothing of its capacity."""
        is_slow = self.service_secs < _QUEUED_SHARE * self.total_secs
        is_gradual = (now - self.began_at) * self.parallelism > 0.4 * self.service_secs
        queued_secs = (self.total_secs - self.service_secs) / self.requests
        return is_slow and is_gradual and queued_secs > _MIN_QUEUED_SECS and self.parallelism > 0.7


class LearnedCapacity:
    """It counts one router's requests only. Times are on the monotonic clock."""

    def __init__(self) -> None:
        self.value: int | None = None
        self.ended = 0
        self._window = _Window()
        self._windows_until_probe = 0
        #: The wait with nothing else in flight, by whether the request streams: for its first token, or for each token.
        self._base_secs: dict[bool, float] = {}
        #: The throughput before it was limited, as a parallelism. 0 if reports set the limit.
        self._unlimited = 0.0
        self._usual_secs = self._full_at = self._moved_at = 0.0
        self._reported_at = -math.inf
        #: While requests wait in the engine: how many run, in how many reports in a row, and `ended` at the first.
        self._steady = (0, 0, 0)

    @property
    def limit(self) -> int | None:
        return math.ceil(self.value * _PROBE_FACTOR) if self.value and not self._windows_until_probe else self.value

    def record_streams(self, count: int) -> None:
        """So many have had output and have not ended, so the engine runs them all."""
        self._window.peak_streams = max(self._window.peak_streams, count)
        self._raise_to(count)

    def record_end(self, in_flight: int, wait_secs: float, total_secs: float, tokens: int | None, now: float) -> None:
        """`in_flight` is from when it was sent, itself included. `tokens` is None for a stream."""
        streams, units = tokens is None, tokens or 1
        each = wait_secs / units
        base = self._base_secs.get(streams, each)
        if in_flight == 1 or (streams and each < base):
            base = (base + each) / 2
        self._base_secs[streams] = base
        service_secs, window = total_secs - wait_secs + base * units, self._window
        window.began_at = window.began_at or now
        window.requests += 1
        window.in_flight += in_flight
        window.total_secs += total_secs
        window.service_secs += service_secs
        window.weighted_secs += in_flight * service_secs
        self.ended, self._moved_at = self.ended + 1, now
        if window.requests >= max(_MIN_WINDOW, self.value or 0):
            self._window, self._usual_secs = _Window(), window.total_secs / window.requests
            self._windows_until_probe = (self._windows_until_probe - 1) % _PROBE_EVERY
            if now - self._reported_at > _REPORT_TRUSTED_SECS and window.total_secs:
                self._judge(window, now)

    def take_report(self, loads: list[RankLoad], in_flight: int, now: float) -> None:
        running, waiting = sum(one.num_running_reqs for one in loads), sum(one.num_waiting_reqs for one in loads)
        if not running or in_flight > 1.5 * (running + waiting) + 2:
            return  # it has a queue that it does not report
        self._reported_at, self._unlimited = now, 0.0
        own = max(round(running * min(in_flight / (running + waiting), 1)), 1)
        self._raise_to(own)
        before, reports, ended = self._steady
        is_steady = waiting and abs(running - before) <= before // 20
        self._steady = (before, reports + 1, ended) if is_steady else (running if waiting else 0, 1, self.ended)
        # Requests also wait while prompts are computed. But then the number that run changes as they come and go.
        has_slots = is_steady and reports >= _STEADY_REPORTS and self.ended - ended >= max(own, 4)
        if waiting and (has_slots or all(map(_is_full, loads))) and own != self.value:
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
        if now - self._moved_at > max(_MIN_PATIENCE_SECS, 10 * self._usual_secs) and not self._window.peak_streams:
            self.value, self._moved_at, self._usual_secs = 2 * self.value, now, 0.0

    def _judge(self, window: _Window, now: float) -> None:
        found, in_flight = max(round(window.parallelism), window.peak_streams), window.in_flight / window.requests
        if self.value is None:
            if window.shows_queueing(now) and found < 0.7 * in_flight:
                self._set(found, now)
                self._unlimited = window.parallelism
        elif in_flight > self.value and window.parallelism > 1.1 * self.value:
            self._raise_to(min(found, math.ceil(in_flight)))
        elif in_flight >= 0.9 * self.value and window.parallelism < 0.8 * self._unlimited:
            # The limit has cost throughput, as with an engine that only gets slower with each further request.
            self._raise_to(math.ceil(1.5 * self.value))
            self._unlimited *= 0.9

    def _set(self, value: int, now: float) -> None:
        self._windows_until_probe = self._windows_until_probe if self.value else 0
        self.value, self._full_at, self._moved_at = value, now, now

    def _raise_to(self, count: int) -> None:
        if self.value and count > self.value:
            self.value, self._windows_until_probe = count, 0


def _is_full(load: RankLoad) -> bool:
    return 0 < load.max_running_requests <= load.num_running_reqs or load.token_usage >= _FULL_KV_USAGE
