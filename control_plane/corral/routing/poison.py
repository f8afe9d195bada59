"""Requests that crash the engines that they reach. Retrying one would take down worker after worker."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from blake3 import blake3

from corral.domain.errors import CorralError
from corral.routing.incidents import Incidents
from corral.routing.inspection import Inspector
from corral.routing.request import RouteRequest
from corral.routing.target import Target

MAX_DEATHS = 2
#: How long a death counts against a body, and how long the body is then refused.
BLOCK_SECS = 300.0
_MAX_SUSPECTS = 10_000


class PoisonRequest(CorralError):
    # Clients and load balancers would retry a 5xx.
    status = 422
    code = "poison_request"

    def __init__(self) -> None:
        super().__init__(
            f"This request was in flight at {MAX_DEATHS} workers that died, and may have crashed them. It is not "
            f"retried, and the same body is refused for {BLOCK_SECS / 60:g} minutes"
        )


@dataclass
class _Suspect:
    expires_at: float
    #: Whether each worker that failed it has died, by target and incarnation.
    checks: dict[tuple[Target, int], asyncio.Task[bool]] = field(default_factory=dict)


class PoisonGuard:
    """Counts deaths by the request's body, so that a client's own retries count with the router's."""

    def __init__(self, inspector: Inspector, incidents: Incidents | None) -> None:
        self._inspector = inspector
        self._incidents = incidents
        #: By fingerprint, oldest first. While both are empty, no body is hashed.
        self._suspects: dict[str, _Suspect] = {}
        self._blocked_until: dict[str, float] = {}

    def refuse_if_blocked(self, request: RouteRequest) -> None:
        if self._blocked_until and self._blocked_until.get(_fingerprint(request), 0) > time.monotonic():
            raise PoisonRequest

    def record_success(self, request: RouteRequest) -> None:
        if self._suspects:
            self._suspects.pop(_fingerprint(request), None)

    async def record_failure(self, request: RouteRequest, held_by: Sequence[Target]) -> None:
        """Raises once too many of the workers that had the request have died."""
        fingerprint, request.is_suspect = _fingerprint(request), True
        checks = self._suspects.setdefault(fingerprint, _Suspect(time.monotonic() + BLOCK_SECS)).checks
        if len(self._suspects) > _MAX_SUSPECTS:
            del self._suspects[next(iter(self._suspects))]
        for target in held_by:
            earlier = checks.get(key := (target, target.incarnation))
            if not (earlier and earlier.done() and earlier.result()):
                checks[key] = self._inspector.has_died(target)
        # A first failure's retry need not wait for the answer.
        if len(possible := {key: check for key, check in checks.items() if _may_be_dead(check)}) < MAX_DEATHS:
            return
        await asyncio.wait(possible.values())
        if len(dead := [target.worker for (target, _), check in possible.items() if check.result()]) < MAX_DEATHS:
            return
        if self._blocked_until.get(fingerprint, 0) < time.monotonic():
            self._blocked_until[fingerprint] = time.monotonic() + BLOCK_SECS
            if self._incidents:
                self._incidents.request_blocked(fingerprint, BLOCK_SECS, request.trail.id, dead)
        raise PoisonRequest

    def sync(self, blocked: Mapping[str, float]) -> None:
        """Take in what all routers have blocked, with the seconds left, and forget what has expired."""
        now = time.monotonic()
        known = {fingerprint: now + secs for fingerprint, secs in blocked.items()} | self._blocked_until
        self._blocked_until = {fingerprint: until for fingerprint, until in known.items() if until > now}
        self._suspects = {
            fingerprint: suspect
            for fingerprint, suspect in self._suspects.items()
            if suspect.expires_at > now and any(map(_may_be_dead, suspect.checks.values()))
        }


def _may_be_dead(check: asyncio.Task[bool]) -> bool:
    return not check.done() or check.result()


def _fingerprint(request: RouteRequest) -> str:
    request.fingerprint = request.fingerprint or blake3(request.body).hexdigest()
    return request.fingerprint
