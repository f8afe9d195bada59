"""OpenTelemetry spans. This is imported only with --enable-trace, and needs the `otel` extra."""

import logging
import os
from collections.abc import Mapping

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from corral.domain.workers import Worker

# Also the longest that a collector which is down can hold up an exit.
_EXPORT_TIMEOUT_SECS = 3
# What the W3C asks to be passed on. Much more would get a gRPC call refused.
_LONGEST_STATE = 512
_PROPAGATOR = TraceContextTextMapPropagator()


class Tracer:
    def __init__(self, endpoint: str) -> None:
        # It warns of each bad `tracestate` and quotes it, so any client could write to the log.
        logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)
        resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME") or "corral"})
        exporter = OTLPSpanExporter(
            endpoint, insecure=not endpoint.startswith("https://"), timeout=_EXPORT_TIMEOUT_SECS
        )
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("corral")

    def begin_request(self, route: str, request_id: str, headers: Mapping[str, str]) -> "RequestSpan":
        if len(headers.get("tracestate", "")) > _LONGEST_STATE:
            headers = {"traceparent": headers.get("traceparent", "")}
        attributes = {"http.route": route, "corral.request_id": request_id}
        span = self._tracer.start_span(route, _PROPAGATOR.extract(headers), trace.SpanKind.SERVER, attributes)
        return RequestSpan(self._tracer, span)

    def close(self) -> None:
        """Sends the spans that are left."""
        self._provider.shutdown()


class RequestSpan:
    def __init__(self, tracer: trace.Tracer, span: trace.Span) -> None:
        self.trace_id = trace.format_trace_id(span.get_span_context().trace_id)
        self._tracer = tracer
        self._span = span
        self._legs: list[tuple[Worker, LegSpan]] = []

    def begin_leg(self, worker: Worker, attempt: int) -> "LegSpan":
        role, parent = worker.spec.worker_type, trace.set_span_in_context(self._span)
        attributes: dict[str, str | int] = {"corral.worker": worker.spec.url, "corral.attempt": attempt}
        leg = LegSpan(self._tracer.start_span(f"{role} leg", parent, trace.SpanKind.CLIENT, attributes))
        self._legs.append((worker, leg))
        return leg

    def fail_legs(self, culprit: Worker, code: str) -> None:
        for worker, leg in self._legs:
            if worker.id == culprit.id:
                leg.end("failed", code)

    def end(self, attributes: Mapping[str, str | float | None], *, has_failed: bool) -> None:
        self._span.set_attributes({name: value for name, value in attributes.items() if value is not None})
        if has_failed:
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end()


class LegSpan:
    def __init__(self, span: trace.Span) -> None:
        self._span = span
        #: The headers that make an engine's spans its children.
        self.headers: dict[str, str] = {}
        _PROPAGATOR.inject(self.headers, trace.set_span_in_context(span))

    def end(self, outcome: str, error: str | None = None) -> None:
        """Only the first call counts."""
        if self._span.is_recording():
            self._span.set_attribute("corral.outcome", outcome)
            if error:
                self._span.set_attribute("error.type", error)
                self._span.set_status(trace.StatusCode.ERROR)
            self._span.end()
