"""Putting one control plane process together, and taking it apart."""

import asyncio
import socket
import uuid
from collections.abc import AsyncIterator, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from corral.admin.app import create_admin
from corral.admin.ui.app import create_ui
from corral.admin.ui.visit import Site
from corral.app.data_dir import DataDir
from corral.app.discovery import discovery_loops
from corral.app.front import Front
from corral.app.presence import Presence
from corral.app.settings import Settings
from corral.domain.access import Access, Caller
from corral.domain.address import Address, is_loopback
from corral.domain.errors import StartupError
from corral.domain.keys import ADMIN_SETTING, INFERENCE_SETTING, hash_secret
from corral.domain.workers import Traffic
from corral.engines import catalog
from corral.engines.http import HttpPool
from corral.engines.media import remove_orphans
from corral.fleet import key_commands
from corral.fleet.discovery.metrics import ProblemCounts
from corral.fleet.feed import SnapshotFeed
from corral.fleet.job_control import WORKFLOWS
from corral.fleet.prober import HealthPolicy, Prober
from corral.fleet.reporter import Reporter
from corral.fleet.service import Fleet
from corral.gateway.app import Gateway
from corral.gateway.generating.images import ImageLoader
from corral.gateway.image_desk import ImageDesk
from corral.jobs import sweeper
from corral.jobs.dispatch import Dispatcher, LocalDispatcher
from corral.jobs.periodic import repeat, stop
from corral.jobs.runner import Runner
from corral.routing.admission import Admission, QueuePolicy
from corral.routing.breaker import BreakerPolicy
from corral.routing.execution import Executor
from corral.routing.metrics import target_metrics
from corral.routing.monitor import Monitor
from corral.routing.retries import RetryPolicy
from corral.routing.router import Router
from corral.store import jobs, tokenizers
from corral.store.backends import open_url
from corral.store.database import Changes, Database
from corral.store.sealing import Sealer
from corral.store.sqlite import Sqlite
from corral.telemetry.observer import Observer
from corral.telemetry.requests import RequestCounts
from corral.telemetry.scraping import Source
from corral.workflows.services import Services

if TYPE_CHECKING:
    from corral.telemetry.traces import Tracer

_SWEEP_SECS = 1.0
_USAGE_SECS = 1.0
_PRUNE_SECS = 600.0


@dataclass(frozen=True)
class ControlPlane:
    front: Front
    fleet: Fleet
    url: str


@dataclass(frozen=True)
class _Process:
    """What the parts of one process share. Whatever is put on the stack is undone in reverse, at exit."""

    id: str
    settings: Settings
    database: Database
    http: HttpPool
    stack: AsyncExitStack
    #: Each part adds its own.
    metrics: list[Source] = field(default_factory=list)

    def run_in_background(self, *loops: Coroutine[Any, Any, Any]) -> None:
        self.stack.push_async_callback(stop, [asyncio.create_task(loop) for loop in loops])


@asynccontextmanager
async def control_plane(settings: Settings, data_dir: DataDir, address: Address) -> AsyncIterator[ControlPlane]:
    async with AsyncExitStack() as stack:
        tracer = _start_tracer(settings, stack) if settings.enable_trace else None
        backend = open_url(settings.database_url) if settings.database_url else Sqlite(data_dir.database)
        database = Database(backend, Sealer(settings.secret_key or data_dir.secret_key()))
        stack.callback(database.close)
        http = HttpPool(settings.health_check_endpoint)
        stack.push_async_callback(http.close)
        process = _Process(str(uuid.uuid4()), settings, database, http, stack)
        presence = Presence(database, data_dir, process.id, owns_database=not settings.database_url)
        await stack.enter_async_context(presence.held())
        process.run_in_background(repeat(presence.retire_the_dead, _SWEEP_SECS))

        router = await _start_router(process, address) if "router" in settings.parts else None
        feed = SnapshotFeed(database, router.apply if router else None)
        process.metrics.append(feed.metrics)
        await feed.current()
        process.run_in_background(feed.run())
        _connect_wake_ups(process, feed, _start_jobs(process, feed) if "jobs" in settings.parts else None)

        own_traffic = router.traffic if router else lambda worker_id: Traffic()
        fleet = Fleet(database, feed, process.id, own_traffic, settings.default_policies, settings.drain_timeout_secs)
        await _start_discovery(process, fleet)
        access = await _access(settings, fleet, address)
        admin = create_admin(fleet, access, http, health_only="api" not in settings.parts)
        ui = (
            create_ui(Site(fleet, access, http, _own_url(address) if router else None))
            if "api" in settings.parts
            else None
        )
        observer = Observer(router.counts if router else RequestCounts(), tracer)
        front = Front(access, _gateway(process, router) if router else None, admin, ui, observer, process.metrics)
        yield ControlPlane(front, fleet, address.url)


def _start_tracer(settings: Settings, stack: AsyncExitStack) -> "Tracer":
    try:
        from corral.telemetry.traces import Tracer
    except ModuleNotFoundError:
        raise StartupError("--enable-trace needs Corral's `otel` extra: pip install '.[otel]'") from None
    tracer = Tracer(settings.otlp_traces_endpoint)
    stack.push_async_callback(asyncio.to_thread, tracer.close)
    return tracer


def _own_url(address: Address) -> str:
    return Address("http", {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address.host, address.host), address.port).url


async def _start_router(process: _Process, address: Address) -> Router:
    settings, database = process.settings, process.database
    connect = partial(catalog.connect, pool=process.http, message_mb=settings.grpc_max_message_mb)
    router = Router(
        connect,
        lambda key: database.read(tokenizers.get, key),
        settings.default_policies,
        settings.parameters,
        _breaker_policy(settings),
    )
    process.stack.push_async_callback(router.close)
    process.metrics.extend([router.counts.metrics, lambda: target_metrics(router.targets)])
    monitor = Monitor(router, settings.load_monitor_interval, settings.stream_idle_timeout_secs)
    process.stack.push_async_callback(monitor.close)
    process.run_in_background(
        repeat(monitor.follow_routes, _PRUNE_SECS, router.route_news), repeat(monitor.cut_stalled, _SWEEP_SECS)
    )
    name = f"{socket.gethostname()}:{address.port}" if address.host in ("0.0.0.0", "::") else address.authority
    reporter = Reporter(database, router, process.id, name)
    # The lease comes before the first snapshot, so that no drain can be proven behind this router's back.
    await reporter.join()
    process.stack.push_async_callback(reporter.send_last_report)
    process.run_in_background(reporter.run(), repeat(reporter.report_usage, _USAGE_SECS))
    return router


def _gateway(process: _Process, router: Router) -> Gateway:
    settings = process.settings
    retries = RetryPolicy(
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
    queue = QueuePolicy(settings.queue_size, settings.queue_timeout_secs)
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


def _start_jobs(process: _Process, feed: SnapshotFeed) -> Dispatcher:
    settings, database = process.settings, process.database
    services = Services(
        http=process.http,
        startup_timeout_secs=settings.worker_startup_timeout_secs,
        startup_check_interval_secs=settings.worker_startup_check_interval,
        probe_timeout_secs=settings.health_check_timeout_secs,
        drain_timeout_secs=settings.drain_timeout_secs,
        default_policies=settings.default_policies,
    )
    runner = Runner(database, WORKFLOWS.values(), services, process.id)
    process.metrics.append(runner.metrics)
    dispatcher = LocalDispatcher(settings.job_queue_concurrency)
    process.run_in_background(
        dispatcher.serve(runner.run),
        repeat(runner.renew_leases, jobs.LEASE_SECS / 4),
        repeat(partial(sweeper.dispatch_due, database, dispatcher), _SWEEP_SECS),
        repeat(partial(sweeper.prune, database, settings.history_days * 86_400), _PRUNE_SECS),
        Prober(database, feed, process.http, _health_policy(settings), process.id).run(),
    )
    return dispatcher


async def _start_discovery(process: _Process, fleet: Fleet) -> None:
    if loops := await discovery_loops(process.settings, fleet, process.id):
        problems = ProblemCounts(process.database)
        process.metrics.append(problems.metrics)
        process.run_in_background(*loops, repeat(problems.refresh, _SWEEP_SECS))


def _connect_wake_ups(process: _Process, feed: SnapshotFeed, own_runner: Dispatcher | None) -> None:
    link = None
    if process.settings.redis_url:
        from corral.jobs.redis_link import RedisLink  # only those who use Redis pay for loading it

        link = RedisLink(process.settings.redis_url, own_runner, feed.nudge)
        process.stack.push_async_callback(link.close)
        process.run_in_background(*link.loops())
    dispatcher = link or own_runner

    def announce(changes: Changes) -> None:
        if link and changes.revision is not None:
            link.announce_snapshot()
        if dispatcher:
            for job_id, delay_secs in changes.due_jobs.items():
                dispatcher.dispatch(job_id, delay_secs)

    process.database.on_commit(announce)


async def _access(settings: Settings, fleet: Fleet, address: Address) -> Access:
    given = {
        settings.api_key: Caller(INFERENCE_SETTING, "inference"),
        settings.admin_key: Caller(ADMIN_SETTING, "admin"),
    }
    set_keys = {hash_secret(secret): caller for secret, caller in given.items() if secret}
    on_loopback = is_loopback(address.host)
    if not (on_loopback or settings.admin_key) and (secret := await fleet.run(key_commands.ensure_admin)):
        click.echo(f"Admin key, shown only this once: {secret}")
    return Access(on_loopback, set_keys, settings.allow_anonymous_inference, lambda: fleet.feed.snapshot)


def _breaker_policy(settings: Settings) -> BreakerPolicy:
    return BreakerPolicy(
        failure_threshold=settings.cb_failure_threshold,
        success_threshold=settings.cb_success_threshold,
        open_secs=settings.cb_timeout_duration_secs,
        enabled=not settings.disable_circuit_breaker,
    )


def _health_policy(settings: Settings) -> HealthPolicy:
    return HealthPolicy(
        timeout_secs=settings.health_check_timeout_secs,
        check_interval_secs=settings.health_check_interval_secs,
        success_threshold=settings.health_success_threshold,
        failure_threshold=settings.health_failure_threshold,
        disable_health_check=settings.disable_health_check,
        info_interval_secs=settings.model_info_interval_secs,
        probes_per_sec=settings.health_checks_per_sec,
    )
