"""Learning how many requests a worker runs at once, from its load reports or else from how long requests take.

Too low a value wastes the engine, so it takes clear evidence to set one, and a loss of throughput raises it.
"""

import math
from dataclasses import dataclass

from corral.domain.engine_reports import RankLoad

#: To find out whether there is more room, one window in `_PROBE_EVERY` may send this many times the capacity.
_PROBE_FACTOR, _PROBE_EVERY = 1.25, 4
_MIN_WINDOW = 16
# Requests count as queued in the engine once it serves them for less than this share of their time there.
_QUEUED_SHARE, _MIN_QUEUED_SECS = 0.55, 0.1
# Timing can overstate the capacity by far, so it starts lower and climbs until the throughput is back.
_FIRST_GUESS, _LOST_THROUGHPUT, _GAINED_THROUGHPUT, _GAINS_TO_RAISE = 0.6, 0.85, 1.12, 3
_STEADY_REPORTS, _FULL_KV_USAGE = 3, 0.9
_REPORT_TRUSTED_SECS = 30
_FORGET_SECS, _IN_TURN_SECS = 600, 300
_MIN_PATIENCE_SECS = 5


@dataclass(slots=True)
class _Window:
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


class LearnedCapacity:
    """It counts one router's requests only. Times are on the monotonic clock."""

    def __init__(self) -> None:
        self.value: int | None = None
        self._ended = self._peak_overlap = self._windows_until_probe = 0
        #: The latest requests, and those from before there was a limit, which show what the engine can do.
        self._window, self._unlimited = _Window(), _Window()
        #: The wait with nothing else in flight, by whether the request streams: for its first token, or for each token.
        self._base_secs: dict[bool, float] = {}
        self._is_queueing = self._has_lost = False
        #: The throughput at the value, and how many probes in a row have beaten it.
        self._at_limit, self._gains = 0.0, 0
        self._usual_secs = self._full_at = self._moved_at = 0.0
        self._reported_at = -math.inf
        #: While requests wait in the engine: how many run, in how many reports in a row, and `_ended` at the first.
        self._steady = (0, 0, 0)
        #: Until when it is taken to compute prompts one after another, and the fewest that ran while others waited.
        self.prefills_in_turn_until, self._fewest_running = 0.0, math.inf

    @property
    def limit(self) -> int | None:
        return math.ceil(self.value * _PROBE_FACTOR) if self.value and not self._windows_until_probe else self.value

    def record_output(self, overlap: int) -> None:
        """At a request's first output. `overlap` counts it and the older requests that have not ended.

        Engines start requests in order, so all of those run at once.
        """
        self._peak_overlap = max(self._peak_overlap, overlap)
        self._raise_to(overlap)

    def record_end(self, in_flight: int, wait_secs: float, total_secs: float, tokens: int | None, now: float) -> None:
        """`in_flight` is from when it was sent, itself included. `tokens` is None for a stream."""
        streams, units = tokens is None, tokens or 1
        base = self._base_secs.setdefault(streams, wait_secs / units)
        # Under a limit it stays as it is, so that throughputs can be compared.
        if in_flight == 1 and self.value is None:
            base = self._base_secs[streams] = (base + wait_secs / units) / 2
        self._ended, self._moved_at = self._ended + 1, now
        is_from_before = self.value and in_flight > math.ceil(self.value * _PROBE_FACTOR)
        window = self._unlimited if is_from_before else self._window
        window.add(in_flight, total_secs, total_secs - wait_secs + base * units, now)
        if self._window.requests >= max(_MIN_WINDOW, 2 * (self.value or 0)):
            self._window, self._usual_secs = _Window(), window.total_secs / window.requests
            self._windows_until_probe = (self._windows_until_probe - 1) % _PROBE_EVERY
            if now - self._reported_at > _REPORT_TRUSTED_SECS:
                self._judge(window, now)
            self._peak_overlap = 0

    def take_report(self, loads: list[RankLoad], in_flight: int, now: float) -> None:
        running, waiting = sum(one.num_running_reqs for one in loads), sum(one.num_waiting_reqs for one in loads)
        if not running or in_flight > 1.5 * (running + waiting) + 2:
            return  # it has a queue that it does not report
        self._reported_at, self._unlimited = now, _Window()
        own = max(round(running * min(in_flight / (running + waiting), 1)), 1)
        self._raise_to(own)
        # It had room for more, so what waited then was waiting for its prompt to be computed.
        if running > self._fewest_running * 1.05 and not self.value:
            self.prefills_in_turn_until, self._fewest_running = now + _IN_TURN_SECS, math.inf
        self._fewest_running = min(self._fewest_running, running if waiting else math.inf)
        before, reports, ended = self._steady
        is_steady = waiting and abs(running - before) <= before // 20
        self._steady = (before, reports + 1, ended) if is_steady else (running if waiting else 0, 1, self._ended)
        # Requests also wait while prompts are computed. But then the number that run changes as they come and go.
        has_slots = is_steady and reports >= _STEADY_REPORTS and self._ended - ended >= max(own, 4)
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
        if now - self._moved_at > max(_MIN_PATIENCE_SECS, 10 * self._usual_secs):
            self.value, self._moved_at, self._usual_secs = 2 * self.value, now, 0.0

    def _judge(self, window: _Window, now: float) -> None:
        in_flight, throughput = window.in_flight / window.requests, window.throughput
        is_limited = self.value is not None and in_flight >= 0.9 * self.value
        if self.value is None:
            was_queueing = self._is_queueing
            self._is_queueing = window.shows_queueing(now) and self._peak_overlap < 0.5 * in_flight
            # The first window of a burst understates the throughput, since its requests were sent as it built up.
            if was_queueing and self._is_queueing:
                self._set(max(round(_FIRST_GUESS * throughput), self._peak_overlap, 1), now)
                self._unlimited, self._is_queueing = window, False
        elif is_limited and (best := self._unlimited.throughput) and throughput:
            had_lost, self._has_lost = self._has_lost, throughput < _LOST_THROUGHPUT * best
            # One window alone is believed only if the loss is large.
            if self._has_lost and (had_lost or throughput < _LOST_THROUGHPUT**2 * best):
                self._raise_to(round(in_flight * min(best / throughput, 2)))
                self._has_lost = False
            elif in_flight <= 1.05 * self.value:
                self._at_limit = throughput
            else:
                self._judge_probe(window)

    def _judge_probe(self, window: _Window) -> None:
        """The engine may have gained room. An overlap that stops just at the value shows that it has not."""
        assert self.value
        has_gained = window.throughput > _GAINED_THROUGHPUT * self._at_limit > 0 and self._peak_overlap < self.value
        self._gains = self._gains + 1 if has_gained else 0
        if self._gains >= _GAINS_TO_RAISE:
            self._raise_to(round(window.in_flight / window.requests))
            self._at_limit, self._gains = window.throughput, 0

    def _set(self, value: int, now: float) -> None:
        self._windows_until_probe = self._windows_until_probe if self.value else 0
        self.value, self._full_at, self._moved_at = value, now, now

    def _raise_to(self, count: int) -> None:
        if self.value and count > self.value:
            self.value, self._windows_until_probe = count, 0


def _is_full(load: RankLoad) -> bool:
    return 0 < load.max_running_requests <= load.num_running_reqs or load.token_usage >= _FULL_KV_USAGE
