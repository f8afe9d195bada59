"""Prometheus metrics. This is imported only with --metrics-port."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from wsgiref.simple_server import WSGIRequestHandler

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.metrics import disable_created_metrics
from prometheus_client.registry import Collector

from corral_common.buckets import LONG_BOUNDS, SHORT_BOUNDS
from corral_protos.worker_admin_pb2 import Record
from corral_worker.errors import StartupError
from corral_worker.server.health import Health
from corral_worker.server.worker import Worker
from corral_worker.settings import Settings

log = logging.getLogger(__name__)

_PREFIX = "corral_worker_"
#: The fields of a call's record that are added up.
_TOTALS = {
    "prompt_tokens": "Tokens in prompts.",
    "cached_tokens": "Prompt tokens found in the prefix cache. A decode worker repeats its prefill worker's figure.",
    "computed_prompt_tokens": "Prompt tokens run through the model.",
    "images_encoded": "Images run through the vision tower.",
    "embedding_cache_hits": "Images whose embedding was cached.",
    "bytes_sent": "Embeddings and KV that other workers took.",
    "bytes_received": "Embeddings and KV taken from other workers.",
}


class CallMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, help: str, *labels: str) -> Counter:
            return Counter(_PREFIX + name, help, labels, registry=registry)

        def seconds(name: str, help: str, bounds: tuple[float, ...]) -> Histogram:
            return Histogram(f"{_PREFIX}{name}_seconds", help, buckets=bounds, registry=registry)

        self.output_tokens = counter("output_tokens", "Tokens generated.")
        self.time_to_first_token = seconds("time_to_first_token", "From a call's arrival.", LONG_BOUNDS)
        self.token_gap = seconds("token_gap", "Between the tokens of one choice.", SHORT_BOUNDS)
        self._duration = seconds("request_duration", "From a call's arrival to its end.", LONG_BOUNDS)
        self._requests = counter("requests", "Generate and Encode calls that have ended.", "outcome")
        self._totals = {name: counter(name, help) for name, help in _TOTALS.items()}

    def note_call(self, record: Record, secs: float) -> None:
        self._requests.labels(record.outcome).inc()
        self._duration.observe(secs)
        for name, total in self._totals.items():
            total.inc(getattr(record, name))


class _State(Collector):
    def __init__(self, settings: Settings, health: Health, worker: Callable[[], Worker | None]) -> None:
        self._settings = settings
        self._health = health
        self._worker = worker
        self._loop = asyncio.get_running_loop()

    def collect(self) -> Iterable[Metric]:
        """Called on the HTTP server's thread, and the worker may be read only on the event loop."""

        async def read() -> list[Metric]:
            return list(self._gauges())

        return asyncio.run_coroutine_threadsafe(read(), self._loop).result()

    def _gauges(self) -> Iterator[Metric]:
        serving = GaugeMetricFamily(f"{_PREFIX}serving", "1 while it takes requests.", labels=("model", "role"))
        serving.add_metric((self._settings.served_model_name, self._settings.role), self._health.serving)
        yield serving
        if (worker := self._worker()) is None:
            return
        load, held = worker.load(), worker.holdings()
        for name, help, value in (
            ("running_requests", "Requests in the batch.", load.running),
            ("waiting_requests", "Requests that are accepted and not running.", load.waiting),
            ("kv_used_tokens", "Room in the KV cache that requests hold.", load.used_tokens),
            ("kv_capacity_tokens", "The KV cache's size.", worker.model.cache_tokens),
            ("rooms", "Hand-offs that wait for another worker.", held.rooms),
            ("buffered_bytes", "Pixels, embeddings and KV in main memory, outside the caches.", held.buffered_bytes),
        ):
            yield GaugeMetricFamily(_PREFIX + name, help, value)


class _Handler(WSGIRequestHandler):
    """Each connection has a thread, which a silent client must not keep."""

    timeout = 10

    def handle(self) -> None:
        with suppress(OSError):
            super().handle()

    def log_message(self, format: str, *args: object) -> None:
        pass


def serve_metrics(settings: Settings, port: int, health: Health, worker: Callable[[], Worker | None]) -> CallMetrics:
    """Serves on a thread until the process ends."""
    disable_created_metrics()  # type: ignore[no-untyped-call]
    registry, host = CollectorRegistry(), settings.host.strip("[]")
    ProcessCollector(registry=registry)
    registry.register(_State(settings, health, worker))
    calls, url_host = CallMetrics(registry), f"[{host}]" if ":" in host else host
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise StartupError(f"cannot listen on {url_host}:{port} for --metrics-port: {error.strerror}") from error
    server.RequestHandlerClass = _Handler
    log.info("metrics are at http://%s:%d/metrics", url_host, server.server_port)
    return calls
