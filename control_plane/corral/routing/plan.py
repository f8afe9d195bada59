"""One try at a request: the workers that are reserved for its legs, and which of them is to blame if it fails."""

import asyncio
import re
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeVar

from corral.engines.base import EngineError, PeerFailed, TransportError
from corral.engines.grpc import GrpcEngine
from corral.engines.handoff import bootstrap_address
from corral.routing.request import RouteRequest
from corral.routing.route import Lane, Reading, Route
from corral.routing.target import Rank, Reservation, Target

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
        self._legs: list[Reservation] = []
        self._culprit: Reservation | None = None
        answering, prefill = lane.choose(request)
        #: On a regular worker, or on decode.
        self.answering = self._reserve(answering)
        self.prefill = self._reserve(prefill) if prefill else None
        reader = self.prefill or self.answering
        match = lane.reading.policy.commit(reader.rank, request)
        is_visible = request.streams or isinstance(reader.engine, GrpcEngine)
        reader.queue_prompt(request.prompt.tokens, match, is_visible=is_visible)

    @property
    def reading(self) -> Reading:
        return self.route.reading_of(self.answering.target, (self.prefill or self.answering).target)

    def reserve_encoders(self, content_hashes: list[bytes]) -> list[Reservation]:
        """One for each image, or none if the prefill worker is to take the pixels."""
        assert self.prefill
        ranks = (self._lane.choose_encoder(self.request, one, self.prefill.target) for one in content_hashes)
        return [self._reserve(rank) for rank in ranks if rank]

    def cut(self, leg: Reservation | None, cause: Exception) -> None:
        if self.cut_by is None and not self._scope.expired():
            self.cut_by, self._culprit = cause, self._culprit or leg
            self._scope.reschedule(0)

    @contextmanager
    def blaming(self, leg: Reservation) -> Iterator[None]:
        """An engine's error outside any such block is the answering worker's."""
        try:
            yield
        except EngineError as error:
            if not isinstance(error, PeerFailed):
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

    def find_culprit(self, error: EngineError) -> Target | None:
        """None if a transfer failed and nobody says whose fault it was."""
        if isinstance(error, PeerFailed):
            # The earliest leg, since those after it repeat its failure.
            named = (leg.target for leg in reversed(self._legs[1:]) if _names(error.message, leg.target))
            return next(named, None)
        leg = self._culprit or self.answering
        if error.code == "request_timeout" and self.prefill and not self.prefill.answered:
            leg = self.prefill
        if isinstance(error, TransportError) and self.prefill:
            error.who = f"{leg.target.worker.spec.worker_type} worker"
        return leg.target

    def release(self) -> None:
        for leg in self._legs:
            leg.release()

    def _reserve(self, rank: Rank) -> Reservation:
        self._legs.append(rank.target.reserve(rank, self.route.model.id, self))
        return self._legs[-1]


def _names(message: str, source: Target) -> bool:
    return re.search(rf"{re.escape(bootstrap_address(source.worker).authority)}\b", message) is not None
