"""Running one request: plan, call, release, and fail over while the answer can still be right."""

import asyncio
from collections.abc import Awaitable, Callable

from corral.domain.errors import NotFound, Unavailable
from corral.engines.base import EngineError, TransportError, Unsupported
from corral.routing.plan import Plan
from corral.routing.request import RouteRequest
from corral.routing.retries import RetryBudget, RetrySettings
from corral.routing.router import Router

Call = Callable[[Plan], Awaitable[None]]


class Executor:
    def __init__(self, router: Router, retries: RetrySettings, timeout_secs: float) -> None:
        self.router = router
        self.timeout_secs = timeout_secs
        self._retries = retries
        self._budget = RetryBudget(retries.budget_ratio)

    async def execute(self, request: RouteRequest, call: Call, can_go_on: Callable[[], bool]) -> None:
        """Tries workers in turn. When none is left, or no retry, the last one's error is raised."""
        try:
            await self._try_in_turn(request, call, can_go_on)
        finally:
            # No other pair has worked, so nothing speaks for these sources.
            for source, error in {source: error for source, _, error in request.failed_transfers}.items():
                source.record_failure(error)

    async def _try_in_turn(self, request: RouteRequest, call: Call, can_go_on: Callable[[], bool]) -> None:
        deadline = asyncio.get_running_loop().time() + self.timeout_secs
        request.retries_left = self._retries.max_retries
        self._budget.note_request()
        failure: EngineError | None = None
        pauses = 0
        while True:
            try:
                await self._attempt(request, call, deadline)
                return
            except Unsupported as error:
                if not can_go_on():
                    raise
                failure = failure or error
            except EngineError as error:
                failure = error
                if not (request.retries_left and error.is_retryable and can_go_on()) or error.code == "request_timeout":
                    raise
                # A worker that has gone says nothing of the others' load, and all its requests must move at once.
                if not isinstance(error, TransportError) and error.code != "worker_drained":
                    route = self.router.routes.get(self.router.resolve(request.model))
                    if not (route and route.can_move(request) and self._budget.spend()):
                        raise
                    await asyncio.sleep(self._retries.backoff_secs(pauses))
                    pauses += 1
                request.retries_left -= 1
            except (NotFound, Unavailable):
                # A doubted worker that proves to be down adds nothing to "no worker is ready".
                if failure is None or (isinstance(failure, TransportError) and request.failed[-1].worker.health_error):
                    raise
                raise failure from None

    async def _attempt(self, request: RouteRequest, call: Call, deadline: float) -> None:
        scope, route = asyncio.timeout_at(deadline), self.router.find_route(request)
        plan = Plan(route, route.choose_lane(request), request, scope)
        request.trail.note_try()
        try:
            try:
                async with scope:
                    await call(plan)
            except Exception as error:
                if plan.cut_by or isinstance(error, TimeoutError):
                    raise plan.cut_by or self._timeout() from None
                raise
        except Unsupported as error:
            request.unable.append(plan.answering.target.kind)
            request.trail.note_failed_try(plan.answering.target.worker, error)
            raise
        except EngineError as error:
            plan.note_failure(error)
            # Only a transport failure is told in our own words.
            reason = error.message if isinstance(error, TransportError) else None
            request.trail.note_failed_try(request.failed[-1].worker, error, reason)
            raise
        else:
            plan.note_success()
        finally:
            plan.release()

    def _timeout(self) -> EngineError:
        message = f"The request did not finish within {self.timeout_secs:g} s"
        return EngineError(message, status=504, code="request_timeout")
