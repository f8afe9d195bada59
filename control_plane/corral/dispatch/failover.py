"""The tries of one request: each on newly selected workers, while a retry can still give the right response."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self

from corral.dispatch.attempt import Attempt
from corral.dispatch.blame import Blame
from corral.dispatch.leg import Leg
from corral.dispatch.poison import PoisonRequest, WatchedRequest
from corral.dispatch.router import Router
from corral.domain.engine_errors import (
    EngineError,
    FirstTokenTimeout,
    ModelGone,
    TransportError,
    Unsupported,
    WorkerHung,
)
from corral.domain.errors import CorralError
from corral.routing.request import RouteRequest
from corral.telemetry.context import RequestContext

_NOTICE_SECS, _NOTICE_POLL_SECS = 5.0, 0.05


class Failover:
    def __init__(self, router: Router, route: RouteRequest, context: RequestContext, body: bytes) -> None:
        self._router, self._route, self._context = router, route, context
        self._deadline = asyncio.get_running_loop().time() + router.timeout_secs
        self._blame = Blame()
        self._watched = WatchedRequest(context.id, body)
        self._last_failure: EngineError | None = None
        self._backoffs = 0
        self._was_canary = False
        route.retries_left = router.retries.max_retries
        router.retry_budget.record_request()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return
        if isinstance(error, EngineError | PoisonRequest) and error.status < 500 and error.status not in (408, 429):
            self._blame.faults.clear()  # a worker has found fault with the request
        self._blame.record_giving_up()

    @asynccontextmanager
    async def attempt(self) -> AsyncIterator[Attempt]:
        """Selects and reserves workers, runs the block under the request's deadline, and records how it went."""
        router, scope, began_at = self._router, asyncio.timeout_at(self._deadline), time.monotonic()
        router.poison.refuse_if_blocked(self._watched)
        selection = router.table.select(self._route)
        attempt = Attempt(self._route, selection, self._context, router.clients, self._blame, scope)
        router.attempts.add(attempt)
        self._context.begin_try()
        try:
            try:
                async with scope:
                    for leg in attempt.legs:
                        # For a suspect, this shows whether the worker was dead before the request came.
                        if self._route.is_suspect or leg.target.may_have_changed or leg.target.worker.health_error:
                            await self._require_model(attempt, leg)
                    try:
                        yield attempt
                    except EngineError as error:
                        # A 404 may be about the route or about the model. Asking also has the worker refreshed.
                        if error.status == 404 or isinstance(error, ModelGone):
                            await self._require_model(attempt, attempt.failed_leg)
                        raise
            except Exception as error:
                if attempt.cut_by or isinstance(error, TimeoutError):
                    raise attempt.cut_by or self._timeout() from None
                raise
        except EngineError as error:
            await self._record_failure(attempt, error, began_at)
            raise
        else:
            attempt.record_success()
            self._blame.record_success(leg.target for leg in attempt.legs)
            router.poison.record_success(self._watched)
        finally:
            router.attempts.remove(attempt)
            attempt.release()

    async def prepare_retry(self, error: CorralError, *, can_resume: bool) -> None:
        """Returns when it is time for the next try, or raises the error that the client should get."""
        route, router, earlier = self._route, self._router, self._last_failure
        if not isinstance(error, EngineError):  # no worker was left to select
            if can_resume and await self._can_wait_for_replica():
                return
            # A fail-open candidate that proves to be down adds nothing to "no worker is ready".
            was_down = any(target.worker.health_error for target in route.failed[-1:])
            raise error if earlier is None or (isinstance(earlier, TransportError) and was_down) else earlier
        if not can_resume:
            raise error
        if self._was_canary and self._leaves_canary(error):
            self._last_failure = error
            return
        if isinstance(error, Unsupported):  # another kind of worker may support it, and that is no retry
            self._last_failure = earlier or error
            return
        self._last_failure = error
        if not (route.retries_left and error.is_retryable) or error.code == "request_timeout":
            raise error
        # A worker that has gone says nothing of the others' load, and all its requests must move at once.
        has_gone = isinstance(error, TransportError | ModelGone | WorkerHung | FirstTokenTimeout)
        if not has_gone and error.code != "worker_drained":
            if not router.table.can_retry(route):
                raise error
            if not router.retry_budget.spend():
                self._blame.faults.clear()  # with no second try, a flood of bad requests would open circuits
                raise error
            await asyncio.sleep(router.retries.backoff_secs(self._backoffs))
            self._backoffs += 1
        route.retries_left -= 1

    def _leaves_canary(self, error: EngineError) -> bool:
        """No error of a canary reaches the client, if the old revision can be asked. That spends no retry."""
        route, table = self._route, self._router.table
        if error.code == "request_timeout" or not route.retries_left:
            return False
        if table.can_retry(route):
            return True
        if error.is_fault and table.awaits_replica(route):
            self._blame.confirm_faults()  # the old revision may start only once this one has been judged
            return True
        return False

    async def _can_wait_for_replica(self) -> bool:
        """A replica that has just died stays in the table until its controller has noticed."""
        route, table = self._route, self._router.table
        if not table.is_held(route):
            return False
        has_lost_worker = isinstance(self._last_failure, TransportError) and route.retries_left > 0
        deadline = time.monotonic() + (_NOTICE_SECS if has_lost_worker else 0)
        while time.monotonic() < deadline and not table.awaits_replica(route):
            await asyncio.sleep(_NOTICE_POLL_SECS)
            if table.can_retry(route):
                return True
        return table.awaits_replica(route)

    async def _require_model(self, attempt: Attempt, leg: Leg) -> None:
        with attempt.blaming(leg):
            await self._router.inspector.require_model(leg)

    async def _record_failure(self, attempt: Attempt, error: EngineError, began_at: float) -> None:
        self._was_canary = attempt.selection.is_canary
        if self._was_canary:
            self._route.has_left_canary = True
            if not error.is_fault and error.code != "worker_drained":
                self._blame.refusing_canaries.append(attempt.failed_leg.target)
        if isinstance(error, Unsupported):
            self._route.unsupported_by.append(attempt.answering.target.kind)
            self._context.record_failed_try(attempt.answering.target.worker, error)
            return
        self._context.record_failed_try(attempt.record_failure(error).worker, error)
        if victims := attempt.possible_victims(error):
            attempt.release()
            self._route.is_suspect = True
            await self._router.poison.record_failure(self._watched, victims, began_at, was_refused=error.status == 503)

    def _timeout(self) -> EngineError:
        message = f"The request did not finish within {self._router.timeout_secs:g} s"
        return EngineError(message, status=504, code="request_timeout")
