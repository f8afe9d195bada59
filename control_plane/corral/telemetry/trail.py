"""What one request leaves behind. It holds nothing of the prompt, the answer or a key."""

import logging
import re
from random import getrandbits
from time import monotonic
from typing import TYPE_CHECKING

from corral.domain.errors import CorralError
from corral.domain.workers import Worker
from corral.telemetry.requests import ModelCounts
from corral_common.logs import fields

if TYPE_CHECKING:
    from corral.telemetry.traces import LegSpan, RequestSpan

log = logging.getLogger("corral.requests")

ID_HEADER = "x-request-id"
# It goes into headers, gRPC metadata and log lines as it is.
_SANE_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)


class Trail:
    def __init__(self, given_id: str | None = None) -> None:
        self.id = given_id if given_id and _SANE_ID.fullmatch(given_id) else getrandbits(128).to_bytes(16).hex()
        self.started_at = monotonic()
        #: Those of its model, once that is known to be served.
        self.counts: ModelCounts | None = None
        self.span: RequestSpan | None = None
        #: The status that the client got, or that of the error which cut its stream.
        self.status = 0
        self.error: str | None = None
        #: Whether the client was sent the answer's end.
        self.is_whole = False
        self.tries = 0
        #: Those that the last try was sent to.
        self.workers: list[Worker] = []
        self.prompt_tokens = self.cached_tokens = self.output_tokens = 0
        self.first_token_secs: float | None = None
        #: The tokens of several choices come mixed, so their gaps say nothing.
        self.has_one_choice = True
        self._token_at = 0.0

    def note_try(self) -> None:
        if self.tries:
            self.workers = []
            if self.counts:
                self.counts.failovers += 1
        self.tries += 1

    def begin_leg(self, worker: Worker) -> "LegSpan | None":
        self.workers.append(worker)
        return self.span.begin_leg(worker, self.tries) if self.span else None

    def context(self, leg: "LegSpan | None") -> dict[str, str]:
        """What an engine is told with a leg, as headers or metadata."""
        return {ID_HEADER: self.id, **leg.context} if leg else {ID_HEADER: self.id}

    def note_tokens(self) -> None:
        """For each read from an engine that brings tokens, so it must stay this cheap."""
        now = monotonic()
        if not self._token_at:
            self.first_token_secs = now - self.started_at
            if self.counts:
                self.counts.time_to_first_token.observe(self.first_token_secs)
        elif self.counts and self.has_one_choice:
            self.counts.token_gap.observe(now - self._token_at)
        self._token_at = now

    def note_failed_try(self, worker: Worker, error: CorralError, reason: str | None = None) -> None:
        """The error's message is left out, since an engine's words may quote the prompt. `reason` must not."""
        if self.span:
            self.span.fail_legs(worker, error.code)
        said = fields(
            request_id=self.id,
            trace_id=self.span and self.span.trace_id,
            model=self.counts and self.counts.model,
            attempt=self.tries,
            worker=worker.spec.url,
            role=worker.spec.worker_type,
            status=error.status,
            error=error.code,
            reason=reason,
        )
        log.info("try failed", extra=said)

    def note_error(self, error: CorralError) -> None:
        self.status, self.error = error.status, error.code
