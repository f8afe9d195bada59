"""One try at a request: its legs, its progress, and the leg that is at fault if it fails."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeVar

from corral.dispatch.blame import Blame
from corral.dispatch.clients import EngineClients
from corral.dispatch.leg import JUST_NOW, NOT_WAITING, STALL_SECS, Leg
from corral.domain.engine_errors import (
    DeadConnection,
    EngineError,
    KeyRefused,
    NotDelivered,
    PeerFailed,
    TransportError,
    WorkerHung,
)
from corral.domain.groups import bootstrap_address
from corral.routing.request import RouteRequest
from corral.routing.selector import Selection
from corral.routing.target import Target
from corral.telemetry.context import RequestContext

T = TypeVar("T")

# How long a leg that lost its peer waits for that peer's own error, which says more.
_PEER_GRACE_SECS = 1.0


class Attempt:
    def __init__(
        self,
        route: RouteRequest,
        selection: Selection,
        context: RequestContext,
        clients: EngineClients,
        blame: Blame,
        scope: asyncio.Timeout,
    ) -> None:
        self.route, self.selection, self.context = route, selection, context
        #: The leg on the regular or decode worker, whose output goes to the client.
        self.answering = Leg(selection.answering, clients, context)
        self.prefill = Leg(selection.prefill, clients, context) if selection.prefill else None
        self.legs = [self.answering, self.prefill] if self.prefill else [self.answering]
        #: The error with which it was cancelled from outside its own task.
        self.cut_by: Exception | None = None
        self._clients, self._blame, self._scope = clients, blame, scope
        self._culprit: Leg | None = None
        #: The encode or prefill leg that reported a failed transfer.
        self._reporter: Leg | None = None

    @property
    def failed_leg(self) -> Leg:
        return self._culprit or self.answering

    @property
    def shows_tokens(self) -> bool:
        """Whether the router sees each token as it comes. An HTTP worker's whole answer comes at its end."""
        return self.route.streams or self.answering.target.is_grpc

    @property
    def routed_header(self) -> tuple[bytes, bytes]:
        return b"x-smg-routed-worker-id", self.answering.engine.endpoint.address.url.encode()

    def add_encoders(self, content_hashes: Sequence[bytes]) -> list[Leg]:
        reservations = self.selection.reserve_encoders(content_hashes) if content_hashes else []
        added = [Leg(reservation, self._clients, self.context) for reservation in reservations]
        self.legs += added
        return added

    def mark_answered(self) -> None:
        self.answering.reservation.mark_answered()
        # This worker has begun what others could not, and a stream's end may be minutes away.
        if self._blame.faults and not self._blame.failed_mid_stream:
            self._blame.confirm_faults()

    async def write(self, write: Callable[[bytes], Awaitable[None]], data: bytes) -> None:
        """Passes output on to the client. The stall timer stops meanwhile, since a slow client is no stalled worker."""
        if data:
            self.answering.waiting_since = NOT_WAITING
            await write(data)
        self.answering.waiting_since = JUST_NOW

    def record_progress(self) -> None:
        self.answering.waiting_since = JUST_NOW

    def end_output(self) -> None:
        self.answering.waiting_since = NOT_WAITING

    def cut(self, leg: Leg | None, cause: Exception) -> None:
        if self.cut_by is None and not self._scope.expired():
            self.cut_by, self._culprit = cause, self._culprit or leg
            self._scope.reschedule(0)

    @contextmanager
    def blaming(self, leg: Leg) -> Iterator[None]:
        """An engine's error outside any such block is the answering worker's."""
        try:
            yield
        except EngineError as error:
            if isinstance(error, PeerFailed):
                self._reporter = leg
            else:
                self._culprit = self._culprit or leg
            raise

    @asynccontextmanager
    async def alongside(self, work: Coroutine[Any, Any, T]) -> AsyncIterator[asyncio.Task[T]]:
        """Runs earlier legs beside the block. Their failure cuts the attempt at once, and the block's end ends them."""

        def check(task: asyncio.Task[T]) -> None:
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                self.cut(None, error)

        task = asyncio.create_task(work)
        task.add_done_callback(check)
        try:
            yield task
        except PeerFailed:
            await asyncio.wait([task], timeout=_PEER_GRACE_SECS)
            raise
        finally:
            task.remove_done_callback(check)
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    def record_success(self) -> None:
        self.answering.mark_succeeded()
        if self.shows_tokens or self.context.prompt_tokens:  # or the engine has not said how long its answer is
            self.answering.target.record_length(self.context.output_tokens)
        # The time of a disaggregated request is not one worker's.
        if self.route.runs_model and not self.prefill:
            self.answering.reservation.record_timing(None if self.shows_tokens else self.context.output_tokens)

    def record_failure(self, error: EngineError) -> Target:
        """Counts it against the worker that caused it, and keeps the next try away from that worker."""
        route, blame = self.route, self._blame
        self.selection.retract_prompt()
        if self.answering.reservation.is_answered:
            route.failed.clear()  # time has passed, and those workers may be back
            blame.failed_mid_stream = True
        if isinstance(error, PeerFailed) and self.prefill:
            self._record_failed_transfer(self.prefill, error)
            return route.failed[-1]
        leg, is_timeout = self.failed_leg, error.code == "request_timeout"
        if is_timeout and self.prefill and not self.prefill.reservation.is_answered:
            leg = self.prefill
        if isinstance(error, TransportError) and self.prefill:
            error.who = f"{leg.target.worker.spec.worker_type} worker"
        if isinstance(error, DeadConnection):
            return leg.target  # which has just answered on a new connection
        route.failed.append(leg.target)
        route.has_left_hung_worker |= isinstance(error, WorkerHung)
        if is_timeout and leg.reservation.is_answered:
            return leg.target  # the slow one may be the client
        if isinstance(error, TransportError):
            leg.target.record_disconnection()
        if error.is_fault and not isinstance(error, NotDelivered | KeyRefused):
            blame.faults.append((leg.target, error))
        else:
            leg.target.record_failure(error)
        return leg.target

    def possible_victims(self, error: EngineError) -> list[Target]:
        """The workers that had the request when this try failed, if the failure could be a crash."""
        if isinstance(error, WorkerHung):  # a request can hang an engine too, but not one that was already silent
            leg = self.failed_leg
            return [leg.target] if time.monotonic() - leg.reservation.reserved_at > STALL_SECS else []
        # A proxy reports a crash as a 503, whose code tells it from Corral's own.
        may_be_crash = error.is_fault or (error.status == 503 and error.code == EngineError.code)
        if not may_be_crash or isinstance(error, KeyRefused | DeadConnection | NotDelivered):
            return []
        # A proxy, or what is left of a server, may go on answering for an engine that was dead before.
        return [leg.target for leg in self.legs if leg.is_sent and not (leg.has_succeeded or leg.target.was_found_dead)]

    def release(self) -> None:
        for leg in self.legs:
            leg.release()

    def _record_failed_transfer(self, prefill: Leg, error: PeerFailed) -> None:
        """Either side may be at fault, so retries replace the sender first, and then the receiver."""
        # Encode before prefill, since a later leg repeats an earlier one's failure.
        senders = reversed(self.legs[1:])
        sender = next((leg for leg in senders if bootstrap_address(leg.target.worker).authority in error.peers), None)
        if sender is None:
            self.route.failed.append((self._reporter or self.answering).target)
            return
        receiver = self.answering if sender is prefill else prefill
        self._blame.failed_transfers.append((sender.target, receiver.target, error))
        self.route.failed.append(sender.target)
        if not self.selection.has_other_senders:
            self.route.failed[-1] = receiver.target
