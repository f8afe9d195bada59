"""One request's caller, timings and counts. It holds nothing of the prompt, the response or a key."""

import logging
import re
from random import getrandbits
from time import monotonic
from typing import TYPE_CHECKING

from corral.domain.access import NOBODY, Caller
from corral.domain.engine_errors import TransportError
from corral.domain.errors import CorralError
from corral.domain.request_records import TryRecord
from corral.domain.workers import Worker
from corral.telemetry.requests import ModelCounts
from corral_common.logs import fields

if TYPE_CHECKING:
    from corral.telemetry.traces import LegSpan, RequestSpan

log = logging.getLogger("corral.requests")

ID_HEADER = "x-request-id"
# It goes into headers, gRPC metadata and log lines as it is.
_SANE_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)


class RequestContext:
    def __init__(self, given_id: str | None = None) -> None:
        self.id = given_id if given_id and _SANE_ID.fullmatch(given_id) else getrandbits(128).to_bytes(16).hex()
        self.caller: Caller = NOBODY
        #: The name of the check that it is for, if Corral itself sent it.
        self.check: str | None = None
        self.started_at = monotonic()
        #: Those of its model, once that is known to be served.
        self.counts: ModelCounts | None = None
        self.span: RequestSpan | None = None
        #: The status that the client got, or that of the error which cut its stream.
        self.status = 0
        self.error: str | None = None
        #: Whether the client was sent the end of the response.
        self.is_complete = False
        self.tries = 0
        #: Those that the last try was sent to.
        self.workers: list[Worker] = []
        self.prompt_tokens = self.cached_tokens = self.output_tokens = 0
        #: The prompt's size by its bytes, for when no engine reports it. None if the request uses no model.
        self.estimated_prompt_tokens: int | None = None
        #: Whether the engine has reported the tokens of the whole request, or Corral has counted them itself.
        self.has_usage = False
        #: The route that the client named.
        self.route: str | None = None
        self.queue_secs = 0.0
        self.failed_tries: list[TryRecord] = []
        self.try_started_at = self.started_at
        self.first_token_secs: float | None = None
        #: The tokens of several choices come mixed, so their gaps say nothing.
        self.has_one_choice = True
        self._token_at = 0.0

    @property
    def used_prompt_tokens(self) -> int:
        return self.prompt_tokens or self.estimated_prompt_tokens or 0

    @property
    def has_used_model(self) -> bool:
        """A request that failed before any output has used nothing. One whose client left has."""
        has_run = self.output_tokens or self.prompt_tokens or not self.error
        return bool(has_run and self.workers and self.estimated_prompt_tokens is not None)

    @property
    def used_tokens(self) -> int:
        return self.used_prompt_tokens + self.output_tokens if self.has_used_model else 0

    def describe_try(self, worker: Worker | None, status: int, error: str | None, reason: str | None) -> TryRecord:
        """The one that is ending now."""
        started, secs = self.try_started_at - self.started_at, monotonic() - self.try_started_at
        urls, model = [one.spec.url for one in self.workers], self.counts.model if self.counts else None
        url = worker.spec.url if worker else None
        return TryRecord(url, urls, model, round(started, 4), round(secs, 4), status, error, reason)

    def forget_output(self) -> None:
        """For a fresh start at another model. The client has had none of it."""
        self.prompt_tokens = self.cached_tokens = self.output_tokens = 0
        self.has_usage = False

    def begin_try(self) -> None:
        self.try_started_at = monotonic()
        if self.tries:
            self.workers = []
            if self.counts:
                self.counts.failovers += 1
        self.tries += 1

    def begin_leg(self, worker: Worker) -> "LegSpan | None":
        self.workers.append(worker)
        return self.span.begin_leg(worker, self.tries) if self.span else None

    def record_output(self, total_tokens: int, *, is_timed: bool) -> None:
        """For each read from an engine, so it must stay this cheap. `is_timed` says that the read brought tokens."""
        self.output_tokens = total_tokens
        if not is_timed:
            return
        now = monotonic()
        if not self._token_at:
            self.first_token_secs = now - self.started_at
            if self.counts:
                self.counts.time_to_first_token.observe(self.first_token_secs)
        elif self.counts and self.has_one_choice:
            self.counts.token_gap.observe(now - self._token_at)
        self._token_at = now

    def record_failed_try(self, worker: Worker, error: CorralError) -> None:
        if self.check:
            return
        # Any other message comes from the engine, and may quote the prompt.
        reason = error.message if isinstance(error, TransportError) else None
        self.failed_tries.append(self.describe_try(worker, error.status, error.code, reason))
        if self.span:
            self.span.fail_legs(worker, error.code)
        said = fields(
            request_id=self.id,
            trace_id=self.span and self.span.trace_id,
            caller=self.caller.name,
            model=self.counts and self.counts.model,
            attempt=self.tries,
            worker=worker.spec.url,
            role=worker.spec.worker_type,
            status=error.status,
            error=error.code,
            reason=reason,
        )
        log.info("try failed", extra=said)

    def record_error(self, error: CorralError) -> None:
        self.status, self.error = error.status, error.code
