"""What one Generate or Encode call leaves behind. It holds nothing of the prompt or the answer."""

import logging
import re
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from corral_common.logs import fields
from corral_protos.worker_admin_pb2 import Record

if TYPE_CHECKING:
    from corral_worker.server.metrics import CallMetrics

log = logging.getLogger("corral_worker.requests")

_LONGEST_ID = 128
_TRACE_ID = re.compile(r"[\da-f]{2}-([\da-f]{32})-")


class Trail:
    def __init__(self, metadata: Iterable[tuple[str, str | bytes]], metrics: "CallMetrics | None") -> None:
        given = {name: value for name, value in metadata if isinstance(value, str)}
        #: The router's id for the client's request, which all its legs share.
        self.request_id = given.get("x-request-id", "")[:_LONGEST_ID] or None
        parent = _TRACE_ID.match(given.get("traceparent", ""))
        self._trace_id = parent[1] if parent else None
        self._metrics = metrics
        self._started_at = time.monotonic()
        self._first_token_secs: float | None = None
        self._tokens = 0
        #: By choice.
        self._token_at: dict[int, float] = {}

    def note_token(self, choice: int) -> None:
        now, last = time.monotonic(), self._token_at.get(choice)
        self._token_at[choice] = now
        self._tokens += 1
        if self._tokens == 1:
            self._first_token_secs = now - self._started_at
            if self._metrics:
                self._metrics.time_to_first_token.observe(self._first_token_secs)
        if self._metrics:
            self._metrics.output_tokens.inc()
            if last is not None:
                self._metrics.token_gap.observe(now - last)

    def end(self, record: Record) -> None:
        secs = time.monotonic() - self._started_at
        if self._metrics:
            self._metrics.note_call(record, secs)
        said = fields(
            request_id=self.request_id,
            trace_id=self._trace_id,
            call_id=record.request_id,
            role=record.role,
            outcome=record.outcome,
            duration_ms=round(secs * 1000, 1),
            first_token_ms=self._first_token_secs and round(self._first_token_secs * 1000, 1),
            prompt_tokens=record.prompt_tokens,
            cached_tokens=record.cached_tokens,
            output_tokens=self._tokens,
        )
        log.info("request", extra=said)
