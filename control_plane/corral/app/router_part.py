"""Starting the part that serves inference."""

import socket
from functools import partial

from corral.app.process import RARELY_SECS, TICK_SECS, Process
from corral.app.settings import Settings
from corral.domain.address import Address
from corral.engines import catalog
from corral.engines.media import remove_orphans
from corral.fleet.incidents import IncidentWriter
from corral.fleet.reporter import Reporter
from corral.gateway.app import Gateway
from corral.gateway.generating.images import ImageLoader
from corral.gateway.image_desk import ImageDesk
from corral.jobs.periodic import repeat
from corral.routing.admission import Admission, QueueSettings
from corral.routing.breaker import BreakerSettings
from corral.routing.execution import Executor
from corral.routing.metrics import target_metrics
from corral.routing.monitor import Monitor
from corral.routing.retries import RetrySettings
from corral.routing.router import Router
from corral.store import poison_requests, tokenizers

_POISON_POLL_SECS = 0.5


async def start_router(process: Process, address: Address) -> Router:
    settings, database = process.settings, process.database
    connect = partial(catalog.connect, pool=process.http, message_mb=settings.grpc_max_message_mb)
    name = f"{socket.gethostname()}:{address.port}" if address.host in ("0.0.0.0", "::") else address.authority
    incidents = IncidentWriter(database, name, settings.model_info_interval_secs)
    router = Router(
        connect,
        lambda key: database.read(tokenizers.get, key),
        settings.default_policies,
        settings.parameters,
        _breaker_settings(settings),
        incidents,
    )
    process.stack.push_async_callback(router.close)
    process.metrics.extend([router.counts.metrics, lambda: target_metrics(router.targets)])
    monitor = Monitor(router, settings.load_monitor_interval, settings.stream_idle_timeout_secs)
    process.stack.push_async_callback(monitor.close)
    process.run_in_background(
        repeat(monitor.follow_routes, RARELY_SECS, router.route_news), repeat(monitor.cut_stalled, TICK_SECS)
    )
    reporter = Reporter(database, router, process.id, name)
    # The lease comes before the first snapshot, so that no drain can be proven behind this router's back.
    await reporter.join()
    process.stack.push_async_callback(reporter.send_last_report)
    process.run_in_background(reporter.run(), repeat(reporter.report_usage, TICK_SECS))

    async def sync_poison_requests() -> None:
        router.poison.sync(await database.read(poison_requests.blocked))

    process.run_in_background(incidents.run(), repeat(sync_poison_requests, _POISON_POLL_SECS))
    return router


def start_gateway(process: Process, router: Router) -> Gateway:
    settings = process.settings
    retries = RetrySettings(
        max_retries=0 if settings.disable_retries else settings.retry_max_retries,
        initial_backoff_ms=settings.retry_initial_backoff_ms,
        max_backoff_ms=settings.retry_max_backoff_ms,
        backoff_multiplier=settings.retry_backoff_multiplier,
        jitter_factor=settings.retry_jitter_factor,
        budget_ratio=settings.retry_budget_ratio,
    )
    loader = ImageLoader(settings.images)
    process.stack.push_async_callback(loader.close)
    if settings.multimodal_tensor_transport != "inline":
        remove_orphans()
    queue = QueueSettings(settings.queue_size, settings.queue_timeout_secs)
    admission = Admission(settings.max_image_requests, queue, "requests with images")
    desk = ImageDesk(loader, admission, settings.multimodal_tensor_transport, settings.grpc_max_message_mb)
    limit = settings.max_concurrent_requests
    gateway = Gateway(
        Executor(router, retries, settings.request_timeout_secs),
        Admission(limit, queue, "requests") if limit > 0 else None,
        desk,
        settings.max_payload_size,
        process.http.via,
    )
    process.metrics.append(gateway.metrics)
    return gateway


def _breaker_settings(settings: Settings) -> BreakerSettings:
    return BreakerSettings(
        failure_threshold=settings.cb_failure_threshold,
        success_threshold=settings.cb_success_threshold,
        open_secs=settings.cb_timeout_duration_secs,
        enabled=not settings.disable_circuit_breaker,
    )
