"""Running one request: plan, call, release, and fail over while the client has seen nothing."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from corral.domain.errors import NotFound, Unavailable
from corral.engines.base import EngineError, TransportError, Unsupported
from corral.routing.plan import Plan
from corral.routing.request import RouteRequest
from corral.routing.router import Router

Call = Callable[[Plan], Awaitable[None]]


@dataclass(frozen=True)
class Executor:
    router: Router
    max_retries: int
    timeout_secs: float

    async def execute(self, request: RouteRequest, call: Call, has_begun: Callable[[], bool]) -> None:
        """A worker that fails is not tried again. When none is left, the last one's error is raised."""
        deadline = asyncio.get_running_loop().time() + self.timeout_secs
        request.retries_left = self.max_retries
        failure: EngineError | None = None
        while True:
            try:
                await self._attempt(request, call, deadline)
                return
            except Unsupported as error:
                if has_begun():
                    raise
                failure = failure or error
            except EngineError as error:
                failure = error
                out_of_budget = not request.retries_left or error.code == "request_timeout"
                if has_begun() or out_of_budget or not error.is_retryable:
                    raise
                request.retries_left -= 1
            except (NotFound, Unavailable):
                # A doubted worker that proves to be down adds nothing to "no worker is ready".
                if failure is None or (isinstance(failure, TransportError) and request.failed[-1].worker.health_error):
                    raise
                raise failure from None

    async def _attempt(self, request: RouteRequest, call: Call, deadline: float) -> None:
        scope, route = asyncio.timeout_at(deadline), self.router.find_route(request)
        plan = Plan(route, route.choose_lane(request), request, scope)
        try:
            try:
                async with scope:
                    await call(plan)
            except Exception as error:
                if plan.cut_by or isinstance(error, TimeoutError):
                    raise plan.cut_by or self._timeout() from None
                raise
        except Unsupported:
            request.unable.append(plan.answering.target.kind)
            raise
        except EngineError as error:
            if culprit := plan.find_culprit(error):
                request.failed.append(culprit)
                # Once the answer has begun, the slow one may be the client.
                if not (error.code == "request_timeout" and plan.answering.answered):
                    culprit.record_failure(error)
            raise
        else:
            plan.answering.mark_succeeded()
        finally:
            plan.release()

    def _timeout(self) -> EngineError:
        message = f"The request did not finish within {self.timeout_secs:g} s"
        return EngineError(message, status=504, code="request_timeout")
