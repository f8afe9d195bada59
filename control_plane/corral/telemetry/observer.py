"""Accounting for a request that has ended, as counts, a log line and a span."""

import logging
from collections.abc import Mapping
from time import monotonic
from typing import TYPE_CHECKING

from corral.telemetry.context import RequestContext, log
from corral.telemetry.request_log import RequestLog
from corral.telemetry.requests import RequestCounts
from corral_common.logs import fields

if TYPE_CHECKING:
    from corral.telemetry.traces import Tracer

# As nginx has it.
_CLIENT_LEFT = 499


class Observer:
    """`route` is one of a fixed few, and never a client's own path."""

    def __init__(self, counts: RequestCounts, records: RequestLog, tracer: "Tracer | None") -> None:
        self._counts = counts
        self._records = records
        self._tracer = tracer

    def begin(self, context: RequestContext, route: str, headers: Mapping[str, str]) -> None:
        if self._tracer:
            context.span = self._tracer.begin_request(route, context.id, headers)

    def end(self, context: RequestContext, route: str) -> None:
        if not (context.is_complete or context.error):
            context.status = _CLIENT_LEFT
        secs, counts = monotonic() - context.started_at, context.counts or self._counts.unrouted
        counts.requests[route, context.status] += 1
        if context.error:
            counts.errors[context.error] += 1
        counts.request_duration.observe(secs)
        counts.prompt_tokens += context.prompt_tokens
        counts.cached_tokens += context.cached_tokens
        counts.output_tokens += context.output_tokens
        if context.queue_secs:
            counts.queue_waits[context.caller.priority].observe(context.queue_secs)
        self._records.consider(context, route, secs)
        if context.span:
            context.span.end(_span_attributes(context), has_failed=context.status >= 500)
        if log.isEnabledFor(logging.INFO):
            _log(context, route, secs)


def _span_attributes(context: RequestContext) -> dict[str, str | float | None]:
    return {
        "http.response.status_code": context.status,
        "gen_ai.request.model": context.counts.model if context.counts else None,
        "gen_ai.usage.input_tokens": context.prompt_tokens,
        "gen_ai.usage.output_tokens": context.output_tokens,
        "corral.cached_tokens": context.cached_tokens,
        "corral.first_token_secs": context.first_token_secs,
        "error.type": context.error,
    }


def _log(context: RequestContext, route: str, secs: float) -> None:
    said = fields(
        request_id=context.id,
        trace_id=context.span and context.span.trace_id,
        caller=context.caller.name,
        route=route,
        model=context.counts and context.counts.model,
        status=context.status,
        error=context.error,
        duration_ms=round(secs * 1000, 1),
        queue_ms=round(context.queue_secs * 1000, 1),
        first_token_ms=context.first_token_secs and round(context.first_token_secs * 1000, 1),
        prompt_tokens=context.prompt_tokens,
        cached_tokens=context.cached_tokens,
        output_tokens=context.output_tokens,
        tries=context.tries,
        workers=[worker.spec.url for worker in context.workers],
    )
    log.info("request", extra=said)
