"""Starting the part that serves inference."""

import socket
import sys
from functools import partial
from typing import TYPE_CHECKING

from corral.app.data_dir import DataDir
from corral.app.process import RARELY_SECS, TICK_SECS, Process
from corral.app.processes.counters import Column
from corral.app.settings import Settings
from corral.app.sharing import start_sharing
from corral.dispatch.admission import Admission, QueueSettings, Slots
from corral.dispatch.capacities import LOOK_SECS, CapacityWatch
from corral.dispatch.clients import Connect
from corral.dispatch.monitor import Monitor
from corral.dispatch.queueing import QueueLimits
from corral.dispatch.retries import RetrySettings
from corral.dispatch.router import Router, RouterSettings
from corral.dispatch.stalls import StallWatch
from corral.domain.access import Access
from corral.domain.address import Address
from corral.engines import catalog
from corral.engines.media.shared import remove_orphans
from corral.fleet.incidents import IncidentWriter
from corral.fleet.quota_sync import QuotaSync
from corral.fleet.reporter import Reporter
from corral.fleet.usage_writer import UsageWriter
from corral.gateway.direct import DirectSender
from corral.gateway.generation.images import ImageLoader
from corral.gateway.key_limits import KeyLimiter
from corral.gateway.pipeline import Gateway
from corral.jobs.periodic import repeat
from corral.routing.breaker import BreakerSettings
from corral.routing.metrics import target_metrics
from corral.store import poison_requests, queues
from corral.store.responses import StoredResponses
from corral.telemetry.observer import Observer
from corral.telemetry.request_log import RequestLog

if TYPE_CHECKING:
    from corral.telemetry.traces import Tracer

_POISON_POLL_SECS = 0.5
# A model's queue takes the place of the engines' own, which are long.
_ROUTER_QUEUE, _MODEL_QUEUE = QueueSettings(100, 60), QueueSettings(10_000, 600)


def process_name(process: Process, address: Address) -> str:
    name = f"{socket.gethostname()}:{address.port}" if address.host in ("0.0.0.0", "::") else address.authority
    return f"{name}#{process.member.row + 1}" if process.member else name


async def start_router(process: Process, address: Address) -> Router:
    settings, database = process.settings, process.database
    name = process_name(process, address)
    incidents = IncidentWriter(database, name, settings.model_info_interval_secs)
    router = Router(_router_settings(settings), _connector(process), process.tokenizers, incidents)
    process.stack.push_async_callback(router.close)
    process.metrics.extend([router.counts.metrics, lambda: target_metrics(router.table.targets.values())])
    monitor, stalls = (
        Monitor(router, settings.load_monitor_interval),
        StallWatch(router, settings.stream_idle_timeout_secs),
    )
    process.stack.push_async_callback(monitor.close)
    process.run_in_background(
        repeat(monitor.follow_table, RARELY_SECS, router.table_news), repeat(stalls.look, TICK_SECS)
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


async def join_other_routers(process: Process, router: Router, data_dir: DataDir) -> None:
    """Once the router has its table."""
    heard = () if process.settings.disable_shared_placement else await start_sharing(process, router, data_dir)
    capacities = CapacityWatch(router)

    async def share_capacities() -> None:
        if any(worker.spec.capacity for worker in router.snapshot.workers.values()):
            capacities.share_with(await process.database.read(queues.by_router, process.id), heard)

    process.run_in_background(repeat(capacities.look, LOOK_SECS), repeat(share_capacities, LOOK_SECS))


async def start_gateway(
    process: Process, router: Router, access: Access, name: str, tracer: "Tracer | None"
) -> Gateway:
    settings = process.settings
    size = _ROUTER_QUEUE.size if settings.queue_size is None else settings.queue_size
    queue = QueueSettings(_own_part(size, settings), settings.queue_timeout_secs or _ROUTER_QUEUE.timeout_secs)
    limit = settings.max_concurrent_requests
    records = RequestLog(name, settings.slow_request_secs)
    writer = UsageWriter(process.database, process.id, router.meter, records)
    process.stack.push_async_callback(writer.write_last)
    process.run_in_background(repeat(writer.write, TICK_SECS))
    member = process.member
    image_slots = member.slots(Column.IMAGE_SLOTS, settings.max_image_requests) if member else None
    images = _start_image_loader(process, queue, image_slots)
    if settings.multimodal_tensor_transport != "inline":
        remove_orphans()
    slots = member.slots(Column.REQUEST_SLOTS, limit) if member else None
    admission = Admission(limit, queue, "requests", slots) if limit > 0 else None
    stored = StoredResponses(process.database, settings.responses_ttl_secs, settings.responses_max_mb << 20)
    observer, limiter = Observer(router.counts, records, tracer), await _start_limiter(process, router)
    max_body_bytes, via = settings.max_payload_size, process.http.via
    gateway = Gateway(router, access, observer, admission, images, max_body_bytes, via, stored, limiter)
    process.metrics.append(gateway.metrics)
    if settings.sse_keepalive_secs != 0:
        process.run_in_background(gateway.keep_streams_alive(settings.sse_keepalive_secs))
    return gateway


def start_direct_sender(process: Process) -> DirectSender:
    """For checks. It has image slots of its own, so that checks and clients never wait for each other."""
    images = _start_image_loader(process, QueueSettings(sys.maxsize, process.settings.request_timeout_secs))
    return DirectSender(_router_settings(process.settings), _connector(process), process.tokenizers, images)


async def _start_limiter(process: Process, router: Router) -> KeyLimiter:
    limiter = KeyLimiter(lambda: router.snapshot, router.key_news)
    sync = QuotaSync(process.database, process.id, limiter)
    await sync.exchange()  # or a restart would forget what the keys have used
    process.stack.push_async_callback(sync.exchange_last)
    process.run_in_background(sync.run())
    return limiter


def _connector(process: Process) -> Connect:
    return partial(catalog.connect, pool=process.http, message_mb=process.settings.grpc_max_message_mb)


def _start_image_loader(process: Process, queue: QueueSettings, shared: Slots | None = None) -> ImageLoader:
    settings = process.settings
    slots = Admission(settings.max_image_requests, queue, "requests with images", shared)
    images = ImageLoader(settings.images, slots, settings.multimodal_tensor_transport, settings.grpc_max_message_mb)
    process.stack.push_async_callback(images.close)
    return images


def _router_settings(settings: Settings) -> RouterSettings:
    retries = RetrySettings(
        max_retries=0 if settings.disable_retries else settings.retry_max_retries,
        initial_backoff_ms=settings.retry_initial_backoff_ms,
        max_backoff_ms=settings.retry_max_backoff_ms,
        backoff_multiplier=settings.retry_backoff_multiplier,
        jitter_factor=settings.retry_jitter_factor,
        budget_ratio=settings.retry_budget_ratio,
    )
    breaker = BreakerSettings(
        failure_threshold=settings.cb_failure_threshold,
        success_threshold=settings.cb_success_threshold,
        open_secs=settings.cb_timeout_duration_secs,
        enabled=not settings.disable_circuit_breaker,
    )
    return RouterSettings(
        settings.default_policies,
        settings.parameters,
        breaker,
        retries,
        settings.request_timeout_secs,
        settings.check_policy,
        QueueLimits(
            _own_part(_MODEL_QUEUE.size if settings.queue_size is None else settings.queue_size, settings),
            _own_part(settings.queue_max_mb << 20, settings),
            settings.queue_timeout_secs or _MODEL_QUEUE.timeout_secs,
        ),
    )


def _own_part(bound: int, settings: Settings) -> int:
    return -(-bound // settings.router_processes)
