"""Turning a request's trail into counts, a log line and a span."""

import logging
from collections.abc import Mapping
from time import monotonic
from typing import TYPE_CHECKING

from corral.telemetry.requests import RequestCounts
from corral.telemetry.trail import Trail, log
from corral_common.logs import fields

if TYPE_CHECKING:
    from corral.telemetry.traces import Tracer

# As nginx has it.
_CLIENT_LEFT = 499


class Observer:
    """`route` is one of a fixed few, and never a client's own path."""

    def __init__(self, counts: RequestCounts, tracer: "Tracer | None") -> None:
        self._counts = counts
        self._tracer = tracer

    def begin(self, trail: Trail, route: str, headers: Mapping[str, str]) -> None:
        if self._tracer:
            trail.span = self._tracer.begin_request(route, trail.id, headers)

    def end(self, trail: Trail, route: str) -> None:
        if not (trail.is_whole or trail.error):
            trail.status = _CLIENT_LEFT
        secs, counts = monotonic() - trail.started_at, trail.counts or self._counts.unrouted
        counts.requests[route, trail.status] += 1
        if trail.error:
            counts.errors[trail.error] += 1
        counts.request_duration.observe(secs)
        counts.prompt_tokens += trail.prompt_tokens
        counts.cached_tokens += trail.cached_tokens
        counts.output_tokens += trail.output_tokens
        if trail.span:
            trail.span.end(trail)
        if log.isEnabledFor(logging.INFO):
            _log(trail, route, secs)


def _log(trail: Trail, route: str, secs: float) -> None:
    said = fields(
        request_id=trail.id,
        trace_id=trail.span and trail.span.trace_id,
        route=route,
        model=trail.counts and trail.counts.model,
        status=trail.status,
        error=trail.error,
        duration_ms=round(secs * 1000, 1),
        first_token_ms=trail.first_token_secs and round(trail.first_token_secs * 1000, 1),
        prompt_tokens=trail.prompt_tokens,
        cached_tokens=trail.cached_tokens,
        output_tokens=trail.output_tokens,
        tries=trail.tries,
        workers=[worker.spec.url for worker in trail.workers],
    )
    log.info("request", extra=said)
