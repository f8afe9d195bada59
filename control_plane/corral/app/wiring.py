"""Putting one control plane process together, and taking it apart."""

import asyncio
import logging
import secrets
import uuid
from collections.abc import AsyncIterator, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import click

from corral.admin.app import create_admin
from corral.app.access import Access, hash_key
from corral.app.data_dir import DataDir
from corral.app.front import Front
from corral.app.settings import Settings
from corral.domain.address import Address, is_loopback
from corral.engines.http import HttpPool
from corral.fleet import processes
from corral.fleet.feed import SnapshotFeed
from corral.fleet.job_control import WORKFLOWS
from corral.fleet.prober import HealthPolicy, Prober
from corral.fleet.reporter import Reporter
from corral.fleet.service import Fleet
from corral.gateway.app import Gateway
from corral.jobs import sweeper
from corral.jobs.dispatch import Dispatcher, LocalDispatcher
from corral.jobs.periodic import repeat
from corral.jobs.runner import Runner
from corral.routing.breaker import BreakerPolicy
from corral.routing.execution import Executor
from corral.routing.router import Router
from corral.store import jobs, keys, routers, tokenizers
from corral.store.database import Changes, Database, StoreUnavailable
from corral.store.sealing import Sealer
from corral.store.sqlite import open_sqlite
from corral.workflows.services import Services

log = logging.getLogger(__name__)

_SWEEP_SECS = 1.0
_PRUNE_SECS = 600.0

Loop = Coroutine[Any, Any, Any]


@dataclass(frozen=True)
class ControlPlane:
    front: Front
    fleet: Fleet
    url: str


@asynccontextmanager
async def control_plane(settings: Settings, data_dir: DataDir, address: Address) -> AsyncIterator[ControlPlane]:
    process_id = str(uuid.uuid4())
    async with AsyncExitStack() as stack:
        database = Database(open_sqlite(data_dir.database), Sealer(settings.secret_key or data_dir.secret_key()))
        stack.callback(database.close)
        stack.enter_context(data_dir.presence(process_id))
        stack.push_async_callback(_leave, database, data_dir, process_id)
        await _retire_the_dead(database, data_dir, process_id)

        http = HttpPool(settings.health_check_endpoint)
        stack.push_async_callback(http.close)
        router = Router(
            http, lambda key: database.read(tokenizers.get, key), settings.policy, _breaker_policy(settings)
        )
        stack.push_async_callback(router.close)
        feed = SnapshotFeed(database, router.apply)
        reporter = Reporter(database, router, process_id, address.authority)
        # The lease comes before the first snapshot, so that no drain can be proven behind this router's back.
        await reporter.report()
        await feed.current()
        stack.push_async_callback(reporter.send_last_report)

        fleet = Fleet(database, feed, process_id, router.traffic, settings.policy, settings.drain_timeout_secs)
        retries = 0 if settings.disable_retries else settings.retry_max_retries
        gateway = Gateway(Executor(router, retries, settings.request_timeout_secs), settings.max_payload_size, http.via)
        front = Front(await _access(settings, database, address), gateway, create_admin(fleet))

        loops = [
            feed.run(),
            reporter.run(),
            Prober(database, feed, http, _health_policy(settings), process_id).run(),
            repeat(partial(_retire_the_dead, database, data_dir, process_id), _SWEEP_SECS),
            *_job_loops(settings, database, http, process_id),
        ]
        stack.push_async_callback(_stop, [asyncio.create_task(loop) for loop in loops])
        yield ControlPlane(front, fleet, address.url)


def _job_loops(settings: Settings, database: Database, http: HttpPool, process_id: str) -> list[Loop]:
    services = Services(
        http=http,
        startup_timeout_secs=settings.worker_startup_timeout_secs,
        startup_check_interval_secs=settings.worker_startup_check_interval,
        probe_timeout_secs=settings.health_check_timeout_secs,
        drain_timeout_secs=settings.drain_timeout_secs,
        default_policy=settings.policy,
    )
    runner = Runner(database, WORKFLOWS.values(), services, process_id)
    dispatcher: Dispatcher = LocalDispatcher(settings.job_queue_concurrency)

    def dispatch(changes: Changes) -> None:
        for job_id, due_at in changes.due_jobs.items():
            dispatcher.dispatch(job_id, due_at)

    database.on_commit(dispatch)
    return [
        dispatcher.serve(runner.run),
        repeat(runner.renew_leases, jobs.LEASE_SECS / 4),
        repeat(partial(sweeper.dispatch_due, database, dispatcher), _SWEEP_SECS),
        repeat(partial(sweeper.prune, database, settings.history_days * 86_400), _PRUNE_SECS),
    ]


async def _access(settings: Settings, database: Database, address: Address) -> Access:
    on_loopback = is_loopback(address.host)
    admin_hash = settings.admin_key and hash_key(settings.admin_key)
    if admin_hash is None and not on_loopback:
        candidate = f"corral-{secrets.token_urlsafe(32)}"
        admin_hash = await database.write(keys.ensure_admin, hash_key(candidate))
        if admin_hash == hash_key(candidate):
            click.echo(f"Admin key, shown only this once: {candidate}")
    inference_hash = settings.api_key and hash_key(settings.api_key)
    return Access(on_loopback, admin_hash, inference_hash, settings.allow_anonymous_inference)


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
    )


async def _retire_the_dead(database: Database, data_dir: DataDir, own_id: str) -> None:
    # Every router of a SQLite database runs from its folder. One with no lock file came with a restored backup.
    for process_id in data_dir.dead_processes(set(await database.read(routers.ids)) - {own_id}):
        await database.write(processes.retire, process_id)
        data_dir.forget_process(process_id)


async def _leave(database: Database, data_dir: DataDir, process_id: str) -> None:
    try:
        await database.write(processes.retire, process_id)
        data_dir.forget_process(process_id)
    except StoreUnavailable as error:
        log.warning("The next process to start will give up this one's leases. %s", error)


async def _stop(tasks: list[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
