"""What clients and engines saw, and the verdict on it. Nothing here comes from Corral's own counts."""

import math
import time
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field

_NOTICE_SECS = 1
# A router may be stopped for 12 s, and a dark connection takes about 5 s to find.
_SLOWEST_SECS = 40


@dataclass(eq=False)
class Arrival:
    """One request at one engine."""

    request_id: str
    engine: object
    at: float = field(default_factory=time.monotonic)
    #: When the engine was about to send its last word, or found that the router had left.
    ended_at: float = math.inf

    def end(self):
        self.ended_at = min(self.ended_at, time.monotonic())


@dataclass
class Sent:
    """One request, as its client saw it."""

    id: str
    router: object
    model: str
    #: An HTTP worker's stream, which no other worker can go on with.
    cannot_move: bool
    started_at: float = field(default_factory=time.monotonic)
    ended_at: float = math.inf
    failure: str | None = None
    #: Whether the response had begun.
    had_begun: bool = False


@dataclass
class Period:
    engine: object
    start: float = field(default_factory=time.monotonic)
    end: float = math.inf


class Ledger:
    def __init__(self):
        self.sent, self.wrong_model = [], []
        #: By router, when it was killed.
        self.killed_routers = {}
        #: By request id, in order.
        self.arrivals = defaultdict(list)
        #: While each engine was dying, while its connections were going dark, and while it was said to be safe to stop.
        self.deaths, self.darkenings, self.safe_to_stop = [], [], []

    def arrive(self, request_id, engine):
        self.arrivals[request_id].append(arrival := Arrival(request_id, engine))
        return arrival

    @contextmanager
    def during(self, periods, engine):
        periods.append(period := Period(engine))
        yield
        period.end = time.monotonic()

    def verdict(self):
        """Counts, and the violations."""
        counts, violations = Counter(requests=len(self.sent)), [f"{one} got another model" for one in self.wrong_model]
        for request in self.sent:
            if request.ended_at - request.started_at > _SLOWEST_SECS:
                violations.append(f"{request} took too long, after {self.arrivals[request.id]}")
            elif request.failure is None:
                counts["requests saved by a retry"] += len(self.arrivals[request.id]) > 1
            elif excuse := self._excuse(request):
                counts[f"requests lost {excuse}"] += 1
            else:
                violations.append(f"{request} was lost, after {self.arrivals[request.id]}")
        answered = {request.id for request in self.sent if request.failure is None}
        for request_id, arrivals in self.arrivals.items():
            for arrival in arrivals:
                # An engine may go on with a request that the router has moved, or whose client has gone.
                end = arrival.ended_at if request_id in answered and arrival is arrivals[-1] else arrival.at
                if any(p.engine is arrival.engine and arrival.at < p.end and p.start < end for p in self.safe_to_stop):
                    violations.append(f"{arrival} was on a drained worker")
        return counts, violations

    def _excuse(self, request):
        if (
            self.killed_routers.get(request.router, math.inf) < request.ended_at
            and request.failure == "connection lost"
        ):
            return "with their router"
        deaths, darkenings = self._met(request, self.deaths), self._met(request, self.darkenings)
        if request.cannot_move and request.had_begun and deaths + darkenings:
            return "in the middle of an HTTP worker's stream"
        # To the router, a worker that died just before the request came is like one that died of it. So is one that
        # died with the request in its socket, where no arrival is recorded. One death must come after the request.
        nearby = [
            one.end
            for one in self.deaths
            if one.engine.model == request.model
            and request.started_at - _NOTICE_SECS < one.end
            and one.start < request.ended_at
        ]
        if request.failure == "poison_request" and len(nearby) >= 2 and max(nearby) > request.started_at:
            return "beside a poison request, at two deaths"
        return None

    def _met(self, request, periods):
        """How many of the faults struck an engine that the request had reached and not yet left."""
        arrivals = self.arrivals[request.id]
        left_at = [*(arrival.at for arrival in arrivals[1:]), request.ended_at]
        return sum(
            any(
                one.engine is period.engine and one.at < period.end and period.start < left
                for one, left in zip(arrivals, left_at, strict=False)
            )
            for period in periods
        )
