"""Running one request: reserve, call, release, and fail over while the client has seen nothing."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from corral.domain.errors import NotFound, Unavailable
from corral.engines.base import EngineError, TransportError, Unsupported
from corral.routing.policies.base import RouteRequest
from corral.routing.router import Router
from corral.routing.target import Reservation, Target

Call = Callable[[Reservation], Awaitable[None]]


@dataclass(slots=True)
class _Tried:
    targets: list[Target] = field(default_factory=list)
    #: The kinds of worker that cannot do what the request asks.
    unable: tuple[object, ...] = ()

    def __contains__(self, target: object) -> bool:
        return target in self.targets or bool(self.unable and isinstance(target, Target) and target.kind in self.unable)


@dataclass(frozen=True)
class Executor:
    router: Router
    max_retries: int
    timeout_secs: float

    async def execute(self, request: RouteRequest, call: Call, has_begun: Callable[[], bool]) -> None:
        """Each worker is tried once at most. When none is left, the last one's error is raised."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self.timeout_secs
        tried = _Tried()
        failure: EngineError | None = None
        while True:
            try:
                await self._attempt(request, call, tried, deadline)
                return
            except Unsupported as error:
                if has_begun():
                    raise
                failure = failure or error
                tried.unable += (tried.targets.pop().kind,)
            except EngineError as error:
                failure = error
                out_of_budget = len(tried.targets) > self.max_retries or error.code == "request_timeout"
                if has_begun() or out_of_budget or not error.is_retryable:
                    raise
            except (NotFound, Unavailable):
                # A doubted worker that proves to be down adds nothing to "no worker is ready".
                if failure is None or (isinstance(failure, TransportError) and tried.targets[-1].worker.health_error):
                    raise
                raise failure from None

    async def _attempt(self, request: RouteRequest, call: Call, tried: _Tried, deadline: float) -> None:
        scope = asyncio.timeout_at(deadline)
        reservation = self.router.reserve(request, tried, scope)
        target = reservation.target
        tried.targets.append(target)
        reservation.movable_from = tried if len(tried.targets) <= self.max_retries else None
        try:
            async with scope:
                await call(reservation)
        except TimeoutError:
            if reservation.cut_by:
                raise reservation.cut_by from None
            message = f"The request did not finish within {self.timeout_secs:g} s"
            timeout = EngineError(message, status=504, code="request_timeout")
            # Once the answer has begun, the slow one may be the client.
            if not reservation.answered:
                target.record_failure(timeout)
            raise timeout from None
        except EngineError as error:
            target.record_failure(error)
            raise
        else:
            reservation.mark_succeeded()
        finally:
            target.release(reservation)
