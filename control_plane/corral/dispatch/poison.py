"""Requests that crash the engines that they reach. Retrying one would take down worker after worker."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import combinations

from blake3 import blake3

from corral.dispatch.inspection import Inspector
from corral.domain.errors import CorralError
from corral.domain.workers import Worker
from corral.routing.target import Target

#: How long a death counts against a body, and how long the body is then refused.
BLOCK_SECS = 300.0
_MAX_SUSPECTS, _MAX_FAILURES = 10_000, 16
# A 503 is nearly always back-pressure, whose retries must not wait long.
_WAIT_SECS, _REFUSAL_WAIT_SECS = 2.0, 0.5


class PoisonRequest(CorralError):
    # Clients and load balancers would retry a 5xx.
    status = 422
    code = "poison_request"

    def __init__(self) -> None:
        super().__init__(
            "This request was in flight at two workers that died, and may have crashed them. It is not "
            f"retried, and the same body is refused for {BLOCK_SECS / 60:g} minutes"
        )


@dataclass
class WatchedRequest:
    id: str
    body: bytes
    has_waited_for_deaths: bool = False

    @cached_property
    def fingerprint(self) -> str:
        return blake3(self.body).hexdigest()


@dataclass(frozen=True)
class _Failure:
    """Of one try at one worker."""

    target: Target
    incarnation: int
    began_at: float
    failed_at: float
    has_died: asyncio.Future[bool]

    @property
    def may_be_death(self) -> bool:
        return not self.has_died.done() or self.has_died.result()

    def follows(self, earlier: "_Failure") -> bool:
        """False for equal requests that ran side by side, each of which has met only one death."""
        is_another_worker = (self.target, self.incarnation) != (earlier.target, earlier.incarnation)
        return is_another_worker and (self.began_at == earlier.began_at or self.began_at >= earlier.failed_at)


class PoisonGuard:
    """Counts deaths by the request's body, so that a client's own retries count with the router's."""

    def __init__(self, inspector: Inspector, on_blocked: Callable[[str, float, str, Sequence[Worker]], None]) -> None:
        self._inspector = inspector
        self._on_blocked = on_blocked
        #: By fingerprint, oldest first. While both are empty, no body is hashed.
        self._suspects: dict[str, list[_Failure]] = {}
        self._blocked_until: dict[str, float] = {}

    def refuse_if_blocked(self, request: WatchedRequest) -> None:
        if self._blocked_until and self._blocked_until.get(request.fingerprint, 0) > time.monotonic():
            raise PoisonRequest

    def record_success(self, request: WatchedRequest) -> None:
        if self._suspects:
            self._suspects.pop(request.fingerprint, None)

    async def record_failure(
        self, request: WatchedRequest, held_by: Sequence[Target], began_at: float, *, was_refused: bool
    ) -> None:
        """Raises if two of the workers that had the request have died."""
        fingerprint, now = request.fingerprint, time.monotonic()
        failures = self._suspects.setdefault(fingerprint, [])
        if len(self._suspects) > _MAX_SUSPECTS:
            del self._suspects[next(iter(self._suspects))]
        new = [_Failure(one, one.incarnation, began_at, now, self._inspector.dies_soon(one)) for one in held_by]
        failures[:] = [*(failure for failure in failures if failure.may_be_death), *new][-_MAX_FAILURES:]
        judge = partial(self._judge, fingerprint, request.id)
        for failure in new:
            failure.has_died.add_done_callback(judge)
        # Before a third worker is risked, the first two get time to die. A request waits for that only once.
        if not request.has_waited_for_deaths and any(failure.failed_at <= began_at for failure in failures):
            request.has_waited_for_deaths, secs = True, _REFUSAL_WAIT_SECS if was_refused else _WAIT_SECS
            await asyncio.wait([failure.has_died for failure in failures], timeout=secs)
            judge(None)
        self.refuse_if_blocked(request)

    def sync(self, blocked: Mapping[str, float]) -> None:
        """Take in what all routers have blocked, with the seconds left, and forget what has expired."""
        now = time.monotonic()
        known = {fingerprint: now + secs for fingerprint, secs in blocked.items()} | self._blocked_until
        self._blocked_until = {fingerprint: until for fingerprint, until in known.items() if until > now}
        self._suspects = {
            fingerprint: failures
            for fingerprint, failures in self._suspects.items()
            if any(one.may_be_death and now - one.failed_at < BLOCK_SECS for one in failures)
        }

    def _judge(self, fingerprint: str, request_id: str, _news: object) -> None:
        deaths = [one for one in self._suspects.get(fingerprint, ()) if one.has_died.done() and one.may_be_death]
        if pair := _find_pair(deaths):
            del self._suspects[fingerprint]
            self._blocked_until[fingerprint] = time.monotonic() + BLOCK_SECS
            self._on_blocked(fingerprint, BLOCK_SECS, request_id, [one.target.worker for one in pair])


def _find_pair(failures: Sequence[_Failure]) -> tuple[_Failure, _Failure] | None:
    return next(((first, second) for first, second in combinations(failures, 2) if second.follows(first)), None)
