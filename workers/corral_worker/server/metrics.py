"""Prometheus metrics, served on --metrics-port."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from wsgiref.simple_server import WSGIRequestHandler

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.metrics import disable_created_metrics
from prometheus_client.registry import Collector

from corral_common.buckets import LONG_BOUNDS, SHORT_BOUNDS
from corral_protos.worker_admin_pb2 import Record
from corral_worker.errors import StartupError
from corral_worker.settings import Settings
from corral_worker.sockets import join_host_port

log = logging.getLogger(__name__)

PREFIX = "corral_worker_"
#: Counters that sum the field of the same name over all calls' records.
TOTALS = {
    "prompt_tokens": "Tokens in prompts.",
    "cached_tokens": "Prompt tokens found in the prefix cache. A decode worker repeats its prefill worker's figure.",
    "computed_prompt_tokens": "Prompt tokens run through the model.",
    "images_encoded": "Images run through the vision tower.",
    "embedding_cache_hits": "Images whose embedding was cached.",
    "bytes_sent": "Embeddings and KV sent to other workers.",
    "bytes_received": "Embeddings and KV received from other workers.",
}
#: Reported once the model has loaded.
GAUGES = {
    "running_requests": "Requests in the batch.",
    "waiting_requests": "Requests that are accepted and not running.",
    "kv_used_tokens": "KV cache tokens that requests hold.",
    "kv_capacity_tokens": "The KV cache's size.",
    "rooms": "Transfers that wait for another worker.",
    "buffered_bytes": "Pixels, embeddings and KV in host memory, outside the caches.",
}


class Metrics(Collector):
    def __init__(self, settings: Settings, read_gauges: Callable[[], dict[str, float]]) -> None:
        """`read_gauges` is called on the event loop. It gives `serving`, and any of `GAUGES`."""
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._settings = settings
        self._read_gauges = read_gauges
        self._loop = asyncio.get_running_loop()
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._registry.register(self)

        def counter(name: str, help: str, *labels: str) -> Counter:
            return Counter(PREFIX + name, help, labels, registry=self._registry)

        def seconds(name: str, help: str, bounds: tuple[float, ...]) -> Histogram:
            return Histogram(f"{PREFIX}{name}_seconds", help, buckets=bounds, registry=self._registry)

        self.output_tokens = counter("output_tokens", "Tokens generated.")
        self.time_to_first_token = seconds("time_to_first_token", "From a call's arrival.", LONG_BOUNDS)
        self.token_gap = seconds("token_gap", "Between the tokens of one choice.", SHORT_BOUNDS)
        self._duration = seconds("request_duration", "From a call's arrival to its end.", LONG_BOUNDS)
        self._requests = counter("requests", "Generate and Encode calls that have ended.", "outcome")
        self._totals = {name: counter(name, help) for name, help in TOTALS.items()}

    def serve(self, host: str, port: int) -> None:
        """Serves on a thread until the process ends."""
        try:
            server, _ = start_http_server(port, host.strip("[]"), self._registry)
        except OSError as error:
            address = join_host_port(host, port)
            raise StartupError(f"cannot listen on {address} for --metrics-port: {error.strerror}") from error
        server.RequestHandlerClass = _Handler
        log.info("metrics are at http://%s/metrics", join_host_port(host, server.server_port))

    def record_request(self, record: Record, secs: float) -> None:
        self._requests.labels(record.outcome).inc()
        self._duration.observe(secs)
        for name, total in self._totals.items():
            total.inc(getattr(record, name))

    def collect(self) -> Iterator[Metric]:
        """Runs on the HTTP server's thread."""

        async def read() -> dict[str, float]:
            return self._read_gauges()

        values = asyncio.run_coroutine_threadsafe(read(), self._loop).result()
        serving = GaugeMetricFamily(f"{PREFIX}serving", "1 while it takes requests.", labels=("model", "role"))
        serving.add_metric((self._settings.served_model_name, self._settings.role), values.pop("serving"))
        yield serving
        for name, value in values.items():
            yield GaugeMetricFamily(PREFIX + name, GAUGES[name], value)


class _Handler(WSGIRequestHandler):
    timeout = 10  # each connection has a thread, which an idle client must not hold forever

    def handle(self) -> None:
        with suppress(OSError):
            super().handle()

    def log_message(self, format: str, *args: object) -> None:
        pass
