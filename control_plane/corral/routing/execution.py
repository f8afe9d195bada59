"""Running one request: plan, call, release, and fail over while the answer can still be right."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from corral.domain.errors import NotFound, Unavailable
from corral.engines.base import EngineError, ModelGone, TransportError, Unsupported
from corral.routing.leg import Leg
from corral.routing.plan import Plan
from corral.routing.poison import PoisonRequest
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
        except (EngineError, PoisonRequest) as error:
            if error.status < 500 and error.status not in (408, 429):
                request.faults.clear()  # a worker has found fault with the request
            raise
        finally:
            # A request that fails everywhere is at fault itself. One worker's failure has only that worker to blame.
            if len({target for target, _ in request.faults}) == 1:
                request.blame_workers()
            # No other pair has worked, so nothing speaks for these sources.
            for source, failure in {source: failure for source, _, failure in request.failed_transfers}.items():
                source.record_failure(failure)

    async def _try_in_turn(self, request: RouteRequest, call: Call, can_go_on: Callable[[], bool]) -> None:
        deadline = asyncio.get_running_loop().time() + self.timeout_secs
        request.retries_left = self._retries.max_retries
        self._budget.note_request()
        failure: EngineError | None = None
        pauses = 0
        while True:
            self.router.poison.refuse_if_blocked(request)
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
                if not isinstance(error, TransportError | ModelGone) and error.code != "worker_drained":
                    route = self.router.routes.get(self.router.resolve(request.model))
                    if not (route and route.can_move(request)):
                        raise
                    if not self._budget.spend():
                        request.faults.clear()  # with no second opinion, a flood of bad requests would open circuits
                        raise
                    await asyncio.sleep(self._retries.backoff_secs(pauses))
                    pauses += 1
                request.retries_left -= 1
            except (NotFound, Unavailable):
                # A doubted worker that proves to be down adds nothing to "no worker is ready".
                was_down = any(target.worker.health_error for target in request.failed[-1:])
                if failure is None or (isinstance(failure, TransportError) and was_down):
                    raise
                raise failure from None

    async def _attempt(self, request: RouteRequest, call: Call, deadline: float) -> None:
        scope, route = asyncio.timeout_at(deadline), self.router.find_route(request)
        plan = Plan(route, route.choose_lane(request), request, scope)
        request.trail.note_try()
        began_at = time.monotonic()
        try:
            try:
                async with scope:
                    try:
                        # Asking first shows whether a suspect's next worker was dead before the request came.
                        for leg in plan.legs:
                            if request.is_suspect or leg.target.may_have_changed:
                                await self._require_model(plan, leg)
                        await call(plan)
                    except EngineError as error:
                        # A 404 may be about the route or about the model. Asking also has the worker refreshed.
                        if error.status == 404 or (isinstance(error, ModelGone) and plan.failed_leg.sent):
                            await self._require_model(plan, plan.failed_leg)
                        raise
            except Exception as error:
                if plan.cut_by or isinstance(error, TimeoutError):
                    raise plan.cut_by or self._timeout() from None
                raise
        except Unsupported as error:
            request.unable.append(plan.answering.target.kind)
            request.trail.note_failed_try(plan.answering.target.worker, error)
            raise
        except EngineError as error:
            failed = plan.note_failure(error)
            # Only a transport failure is told in our own words.
            reason = error.message if isinstance(error, TransportError) else None
            request.trail.note_failed_try(failed.worker, error, reason)
            if victims := plan.possible_victims(error):
                plan.release()
                await self.router.poison.record_failure(request, victims, began_at, was_refused=error.status == 503)
            raise
        else:
            plan.note_success()
            self.router.poison.record_success(request)
        finally:
            plan.release()

    async def _require_model(self, plan: Plan, leg: Leg) -> None:
        with plan.blaming(leg):
            await self.router.inspector.require_model(leg)

    def _timeout(self) -> EngineError:
        message = f"The request did not finish within {self.timeout_secs:g} s"
        return EngineError(message, status=504, code="request_timeout")
