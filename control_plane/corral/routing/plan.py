"""One try at a request: the workers that are reserved for its legs, and which of them is to blame if it fails."""

import asyncio
import re
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

from corral.engines.base import DeadConnection, EngineError, KeyRefused, NotDelivered, PeerFailed, TransportError
from corral.engines.grpc import GrpcEngine
from corral.engines.handoff import bootstrap_address
from corral.routing.candidates import Candidates
from corral.routing.leg import Leg
from corral.routing.request import RouteRequest
from corral.routing.route import Lane, Reading, Route
from corral.routing.target import Rank, Target

T = TypeVar("T")

# How long a leg that lost its peer waits for that peer's own account, which is the better one.
_PEER_GRACE_SECS = 1.0


class Plan:
    def __init__(self, route: Route, lane: Lane, request: RouteRequest, scope: asyncio.Timeout) -> None:
        """Chooses and reserves in one step, so that a drain cannot slip in between."""
        self.route = route
        self.request = request
        #: Why it was ended from outside its own task.
        self.cut_by: Exception | None = None
        self._lane = lane
        self._scope = scope
        self.legs: list[Leg] = []
        self._culprit: Leg | None = None
        #: The earlier leg that has said that a transfer failed.
        self._reporter: Leg | None = None
        answering, prefill = lane.choose(request)
        #: On a regular worker, or on decode.
        self.answering = self._reserve(answering)
        self.prefill = self._reserve(prefill) if prefill else None
        reader = self.prefill or self.answering
        self._match = lane.reading.policy.commit(reader.rank, request)
        is_visible = request.streams or isinstance(reader.engine, GrpcEngine)
        reader.queue_prompt(request.prompt.tokens, self._match, is_visible=is_visible)

    @property
    def reading(self) -> Reading:
        return self.route.reading_of(self.answering.target, (self.prefill or self.answering).target)

    @property
    def failed_leg(self) -> Leg:
        return self._culprit or self.answering

    def possible_victims(self, error: EngineError) -> list[Target]:
        """The workers that had the request when this try failed, if the failure could be a crash."""
        # A proxy reports a crash as a 503, whose code tells it from Corral's own.
        may_be_crash = error.is_fault or (error.status == 503 and error.code == EngineError.code)
        if not may_be_crash or isinstance(error, KeyRefused | DeadConnection | NotDelivered):
            return []
        # A proxy, or what is left of a server, may go on answering for an engine that was dead before.
        return [leg.target for leg in self.legs if leg.sent and not (leg.succeeded or leg.target.was_found_dead)]

    def reserve_encoders(self, content_hashes: list[bytes]) -> list[Leg]:
        """One for each image, or none if the prefill worker is to take the pixels."""
        if not content_hashes or (candidates := self._encoders) is None:
            return []
        assert self._lane.encode
        place = self._lane.encode.policy.place
        return [self._reserve(place(candidates, replace(self.request, content_hash=one))) for one in content_hashes]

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
        """Runs earlier legs beside the block. Their failure ends the plan at once, and the block's end ends them."""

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

    def note_failure(self, error: EngineError) -> Target:
        """Count it against the worker that caused it, and keep the request's next try away from that worker."""
        if not (reader := self.prefill or self.answering).answered:
            self._lane.reading.policy.retract(reader.rank, self.request, self._match)
        if self.answering.answered:
            self.request.failed.clear()  # time has passed, and those workers may be back
            self.request.broke_off = True
        if isinstance(error, PeerFailed) and self.prefill:
            self._note_failed_transfer(self.prefill, error)
            return self.request.failed[-1]
        leg, is_timeout = self.failed_leg, error.code == "request_timeout"
        if is_timeout and self.prefill and not self.prefill.answered:
            leg = self.prefill
        if isinstance(error, TransportError) and self.prefill:
            error.who = f"{leg.target.worker.spec.worker_type} worker"
        if isinstance(error, DeadConnection):
            return leg.target  # which has just answered on a new connection
        self.request.failed.append(leg.target)
        if is_timeout and leg.answered:
            return leg.target  # the slow one may be the client
        if isinstance(error, TransportError):
            leg.target.record_disconnection()
        if error.is_fault and not isinstance(error, NotDelivered | KeyRefused):
            self.request.faults.append((leg.target, error))
        else:
            leg.target.record_failure(error)
        return leg.target

    def note_success(self) -> None:
        self.answering.mark_succeeded()
        if self.request.faults:
            self.request.blame_workers()
        for source, receiver, error in self.request.failed_transfers:
            for target in {source, receiver}.difference(leg.target for leg in self.legs):
                target.record_failure(error)
        self.request.failed_transfers.clear()

    def release(self) -> None:
        for leg in self.legs:
            leg.release()

    @cached_property
    def _encoders(self) -> Candidates | None:
        """Found once, since the first leg on an encoder whose circuit is half open would shut the others out."""
        assert self.prefill
        return self._lane.find_encoders(self.request, self.prefill.target)

    def _note_failed_transfer(self, prefill: Leg, error: EngineError) -> None:
        """Either side may be at fault, so each is replaced in turn, and judged by what works in the end."""
        # The earliest leg that is named, since those after it repeat its failure.
        source = next((leg for leg in reversed(self.legs[1:]) if _names(error.message, leg.target)), None)
        if source is None:
            self.request.failed.append((self._reporter or self.answering).target)
            return
        receiver = self.answering if source is prefill else prefill
        self.request.failed_transfers.append((source.target, receiver.target, error))
        self.request.failed.append(source.target)
        if not self._lane.can_read(self.request):
            self.request.failed[-1] = receiver.target

    def _reserve(self, rank: Rank) -> Leg:
        self.legs.append(rank.target.reserve(rank, self.route.model.id, self))
        return self.legs[-1]


def _names(message: str, source: Target) -> bool:
    return re.search(rf"{re.escape(bootstrap_address(source.worker).authority)}\b", message) is not None
