"""How many replicas one role needs, from the work that arrives. It has no clock, so a simulation can drive it."""

import math
from collections import deque
from dataclasses import dataclass

from corral.domain.deployment_specs import Autoscaling

_SMOOTHING_SECS = 90.0
# A replica takes minutes to get back, so a short lull must not stop it.
_SCALE_DOWN_SECS = 180.0
_OVERLOAD_SECS = 15.0
#: The requests that a replica is taken to run at once, until its capacity is declared or learned.
ASSUMED_CAPACITY = 32


@dataclass(frozen=True, slots=True)
class Load:
    """One role's load over the `secs` that ended at `at`."""

    at: float
    secs: float
    #: The requests that were sent to its replicas, and the time that their prompts or images take one replica.
    requests: int = 0
    work_secs: float = 0.0
    #: The time that requests spent behind other requests, at the replicas.
    queued_secs: float = 0.0
    #: At the end: the requests at its replicas, and those that wait for them in routers.
    running: int = 0
    waiting: int = 0
    ready: int = 0
    #: Of each replica. None if no number limits them.
    capacity: float | None = ASSUMED_CAPACITY


@dataclass(frozen=True)
class Decision:
    replicas: int
    #: With its figures.
    reason: str


class Scaler:
    """The square-root staffing rule: u replicas' worth of work gets u + √u, for a target wait of 2 s."""

    def __init__(self) -> None:
        self._loads: deque[Load] = deque()
        #: The numbers that were lately needed, each with its time.
        self._needs: deque[tuple[float, int]] = deque()
        self._began_at: float | None = None

    def observe(self, load: Load) -> None:
        self._loads.append(load)
        self._began_at = load.at - load.secs if self._began_at is None else self._began_at
        while self._loads[0].at <= load.at - _SMOOTHING_SECS:
            self._loads.popleft()

    @property
    def work(self) -> float:
        """In replicas that are fully used."""
        capacity = self._loads[-1].capacity
        return max(self._compute, self._concurrency / capacity if capacity else 0)

    def decide(self, limits: Autoscaling, current: int, idle_secs: float) -> Decision | None:
        """None to keep the current number. `idle_secs` is the time since the deployment last had a request."""
        assert self._began_at is not None
        now = self._loads[-1].at
        if idle_secs >= limits.idle_secs:
            self._loads, self._needs = deque([self._loads[-1]]), deque()
            idle = Decision(limits.min, f"it has had no request for {limits.idle_secs:g} s")
            return idle if current != limits.min else None
        needed, delay_secs = self._needed(limits, current), min(_SCALE_DOWN_SECS, limits.idle_secs)
        self._needs.append((now, needed.replicas))
        while self._needs[0][0] < now - delay_secs:
            self._needs.popleft()
        if needed.replicas > current:
            return needed
        recent_need = max(count for _, count in self._needs)
        if recent_need < current and now - self._began_at >= delay_secs:
            return Decision(recent_need, f"{needed.reason}, and no more were needed for {delay_secs:g} s")
        return None

    def _needed(self, limits: Autoscaling, current: int) -> Decision:
        latest, margin = self._loads[-1], math.sqrt(2 / limits.target_wait_secs)
        compute, concurrency = self._compute, self._concurrency
        count = compute + margin * math.sqrt(compute)
        reason = f"the arriving work would keep {compute:.2f} replica(s) busy"
        if latest.capacity and (by_slots := (concurrency + margin * math.sqrt(concurrency)) / latest.capacity) > count:
            count = by_slots
            reason = f"{concurrency:.1f} requests are open on average, and a replica runs {latest.capacity:.3g} at once"
        if (wait_secs := self._wait_secs(current)) > limits.target_wait_secs and count <= current:
            count = current + 1
            reason = f"requests wait {wait_secs:.1f} s on average, against a target of {limits.target_wait_secs:g} s"
        if not current and count <= 1:
            reason = "a request has come"
        return Decision(limits.clamp(max(math.ceil(count), 1)), f"{reason}; {latest.waiting} wait in routers")

    @property
    def _secs(self) -> float:
        """No less than a few seconds, or the first request after a start would pass for a steady stream."""
        return max(sum(load.secs for load in self._loads), _OVERLOAD_SECS)

    @property
    def _compute(self) -> float:
        return sum(load.work_secs for load in self._loads) / self._secs

    @property
    def _concurrency(self) -> float:
        return sum((load.running + load.waiting) * load.secs for load in self._loads) / self._secs

    def _wait_secs(self, current: int) -> float:
        """The recent mean, by Little's law. It is 0 while replicas are starting, since those will shorten it."""
        recent = [load for load in self._loads if load.at > self._loads[-1].at - _OVERLOAD_SECS]
        if len(recent) == len(self._loads) or any(load.ready < max(current, 1) for load in recent):
            return 0.0
        waited = sum(load.queued_secs + load.waiting * load.secs for load in recent)
        return waited / max(sum(load.requests for load in recent), 1)
