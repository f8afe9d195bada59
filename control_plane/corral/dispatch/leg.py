"""One worker's part of a request: its reservation, its client and its span."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from corral.dispatch.clients import EngineClients
from corral.domain.checks import CHECK_HEADER
from corral.engines.inference import EngineRequest, Events, PixelForm, TensorTransport
from corral.routing.reservation import Reservation
from corral.telemetry.context import ID_HEADER, RequestContext
from corral_common.shm import shm_namespace_id

if TYPE_CHECKING:
    from corral.telemetry.traces import LegSpan

#: Values of `waiting_since`. `StallWatch` turns JUST_NOW into a time, which spares each token a read of the clock.
NOT_WAITING, JUST_NOW = math.inf, 0.0
#: A worker that sends nothing for this long, while a request waits, is checked.
STALL_SECS = 10.0


class Leg:
    def __init__(self, reservation: Reservation, clients: EngineClients, context: RequestContext) -> None:
        self.reservation = reservation
        self.target, self.model, self.rank = reservation.target, reservation.model, reservation.rank.index
        self.engine = clients.acquire(self.target)
        self.is_sent = self.has_succeeded = False
        #: Since when the router has waited for more output.
        self.waiting_since = NOT_WAITING
        self._clients = clients
        self._context = context
        self._span: LegSpan | None = None

    @property
    def metadata(self) -> dict[str, str]:
        """The request's id and trace context, as headers or gRPC metadata, once the leg is marked as sent."""
        if self._context.check:
            return {ID_HEADER: self._context.id, CHECK_HEADER: self._context.check}
        return {ID_HEADER: self._context.id, **self._span.headers} if self._span else {ID_HEADER: self._context.id}

    def generate(self, request: EngineRequest, *, sends_pixels: bool = True) -> Events:
        if request.images or self.rank is not None:
            pixels = self.pixel_form(request.tensor_transport) if sends_pixels else None
            request = replace(request, rank=self.rank, pixels=pixels)
        return self.engine.generate(request, self.metadata)

    def pixel_form(self, transport: TensorTransport) -> PixelForm:
        assert self.target.worker.facts
        intake = self.target.worker.facts.pixels
        if not intake.can_share or transport == "inline":
            return PixelForm(intake.dtype, shared=False)
        # `shm` forces shared memory only where the worker reports no namespace.
        is_shared = intake.shm_namespace == shm_namespace_id() if intake.shm_namespace else transport == "shm"
        return PixelForm(intake.dtype, is_shared)

    def mark_sent(self) -> None:
        if not self.is_sent:
            self.is_sent, self._span = True, self._context.begin_leg(self.target.worker)
        self.target.requests_total += 1

    def mark_succeeded(self) -> None:
        if self.is_sent and not self.has_succeeded:
            self.has_succeeded = True
            self.target.record_success()

    def finish(self) -> None:
        """For a leg whose part is over before the request is."""
        self.reservation.mark_answered()
        self.mark_succeeded()
        self.release()

    def release(self) -> None:
        if not self.reservation.is_released:
            self.reservation.release()
            self._clients.release(self.engine)
            if self._span:
                self._span.end("succeeded" if self.has_succeeded else "cancelled")
