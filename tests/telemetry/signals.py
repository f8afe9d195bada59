"""Reading what a process gives: its metrics, its log and its spans."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc
import requests
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from tests.support.waiting import wait_for

JSON_LOG = ("--log-format", "json", "--log-level", "debug")
TRACE_ID, PARENT_ID = "ab" * 16, "cd" * 8
TRACED = {"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-01", "tracestate": "vendor=state"}


class Scrape:
    def __init__(self, response):
        assert response.status_code == 200, response.text
        self.text = response.text
        self.families = list(text_string_to_metric_families(response.text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def by(self, label, name, **labels):
        """The samples with these labels, added up by another."""
        sums = {}
        for sample in self.samples:
            if sample.name == name and labels.items() <= sample.labels.items():
                sums[sample.labels.get(label)] = sums.get(sample.labels.get(label), 0) + sample.value
        return sums

    def __call__(self, name, **labels):
        """None if there is no such series."""
        return self.by(None, name, **labels).get(None)


def scrape(corral):
    return Scrape(corral.request("GET", "/metrics"))


def scrape_worker(worker):
    return Scrape(requests.get(worker.expect(r"metrics are at (\S+/metrics)")[1], timeout=60))


def records(process, **fields):
    """Every line that is whole must be JSON, but for the announcement of where it listens."""
    lines = [line for line in process.output.split("\n")[:-1] if not line.startswith(("Corral is", "listening on"))]
    return [record for record in map(json.loads, lines) if fields.items() <= record.items()]


def ended(process, request_id):
    """The request's record. It is written after the answer, once all is counted."""
    return wait_for(lambda: records(process, message="request", request_id=request_id), lambda: process.output)[0]


@dataclass
class Span:
    name: str
    trace_id: str
    id: str
    parent_id: str
    attributes: dict
    is_error: bool

    @property
    def traceparent(self):
        return f"00-{self.trace_id}-{self.id}-01"


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    """An OTLP receiver."""

    def __init__(self):
        self.spans, self.raw = [], b""
        self._server = grpc.server(ThreadPoolExecutor(1), options=[("grpc.so_reuseport", 0)])
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, self._server)
        port = self._server.add_insecure_port("127.0.0.1:0")
        self.flags = ("--enable-trace", "--otlp-traces-endpoint", f"127.0.0.1:{port}")
        self._server.start()

    def Export(self, request, context):
        self.raw += request.SerializeToString()
        for resource in request.resource_spans:
            for span in (span for scope in resource.scope_spans for span in scope.spans):
                ids = (span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex())
                attributes = {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in span.attributes}
                self.spans.append(Span(span.name, *ids, attributes, span.status.code == span.status.STATUS_CODE_ERROR))
        return trace_service_pb2.ExportTraceServiceResponse()

    def trace(self, request_id):
        """The request's span, and those of its legs by worker."""
        [request] = [span for span in self.spans if span.attributes.get("corral.request_id") == request_id]
        legs = [span for span in self.spans if (span.trace_id, span.parent_id) == (request.trace_id, request.id)]
        return request, {leg.attributes["corral.worker"]: leg for leg in legs}

    def close(self):
        self._server.stop(None).wait()
