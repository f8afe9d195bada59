"""Putting one control plane process together, and taking it apart."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import click

from corral.admin.app import create_admin
from corral.admin.ui.app import LazyUi
from corral.admin.ui.context import Site
from corral.app.asgi import App, RootApp
from corral.app.cors import Cors
from corral.app.data_dir import DataDir
from corral.app.deployments import start_deployments
from corral.app.discovery import discovery_loops
from corral.app.jobs_part import connect_wake_ups, start_jobs
from corral.app.liveness import LivenessLock
from corral.app.process import TICK_SECS, Process
from corral.app.processes.counters import Column
from corral.app.processes.member import Member
from corral.app.root_path import StripRootPath
from corral.app.router_part import join_other_routers, process_name, start_gateway, start_router
from corral.app.settings import Settings
from corral.dispatch.router import Router
from corral.dispatch.tokenizers import Tokenizers
from corral.domain.access import Access, Caller
from corral.domain.address import Address, is_loopback
from corral.domain.errors import StartupError
from corral.domain.keys import ADMIN_SETTING, INFERENCE_SETTING, hash_secret
from corral.domain.snapshot import Snapshot
from corral.domain.workers import Traffic
from corral.drivers.base import Driver
from corral.engines.http import HttpPool
from corral.fleet import key_commands
from corral.fleet.feed import SnapshotFeed
from corral.fleet.key_rotation import KeyRotation
from corral.fleet.service import Fleet
from corral.gateway.openapi import inference_routes
from corral.hooks.programs import HooksDir
from corral.jobs.dispatch import Dispatcher
from corral.jobs.periodic import repeat
from corral.store import events, tokenizers
from corral.store.backends import open_url
from corral.store.database import Database
from corral.store.sealing import Sealer
from corral.store.sqlite import Sqlite
from corral.transport.tls import SYSTEM_TLS

if TYPE_CHECKING:
    from corral.app.tls import Certificates
    from corral.telemetry.traces import Tracer

_MAX_SHUTDOWN_WAIT_SECS = 5.0


@dataclass(frozen=True)
class ControlPlane:
    app: RootApp
    #: What the server calls: `app`, within whatever handles the root path and CORS.
    edge: App
    fleet: Fleet
    url: str
    #: Wakes this process's job runner, if it has one.
    runner: Dispatcher | None


@asynccontextmanager
async def control_plane(
    settings: Settings,
    data_dir: DataDir,
    address: Address,
    certificates: "Certificates | None",
    drivers: Sequence[Driver] = (),
    member: Member | None = None,
) -> AsyncIterator[ControlPlane]:
    async with AsyncExitStack() as stack:
        tracer = _start_tracer(settings, stack) if settings.enable_trace else None
        backend = open_url(settings.database_url) if settings.database_url else Sqlite(data_dir.database)
        database = Database(backend, Sealer(settings.secret_key or data_dir.secret_key(), settings.fallback_secret_key))
        stack.callback(database.close)
        database.on_commit(events.log_committed)
        http = HttpPool(settings.health_check_endpoint, certificates.client if certificates else SYSTEM_TLS)
        stack.push_async_callback(http.close)
        stored_tokenizers = Tokenizers(lambda content_hash: database.read(tokenizers.get, content_hash))
        process = Process(str(uuid.uuid4()), settings, database, http, stored_tokenizers, stack, member=member)
        liveness = LivenessLock(
            database,
            data_dir,
            process.id,
            owns_database=not settings.database_url,
            detached=backend.detached_routers,
        )
        await stack.enter_async_context(liveness.held())
        process.run_in_background(repeat(liveness.check, TICK_SECS))
        if certificates:
            process.run_in_background(repeat(certificates.reload, TICK_SECS))
        rotation = KeyRotation(database, process.id, process_name(process, address))
        await rotation.announce()
        process.run_in_background(rotation.run())

        router = await start_router(process, address) if "router" in process.parts else None
        feed = _start_feed(process, router)
        await feed.current()
        if router:
            await join_other_routers(process, router, data_dir)
        process.run_in_background(feed.run(), feed.hold_drains_after_rollbacks())
        runner = start_jobs(process, feed, data_dir) if "jobs" in process.parts else None
        connect_wake_ups(process, feed, runner)

        own_traffic = router.traffic if router else lambda worker_id: Traffic()
        fleet = Fleet(
            database,
            feed,
            process.id,
            own_traffic,
            settings.default_policies,
            settings.drain_timeout_secs,
            HooksDir(settings.hooks_dir),
            settings.deployment_rights,
        )
        process.run_in_background(_hurry_at_shutdown(fleet, settings.shutdown_grace_period_secs))
        process.run_in_background(*await discovery_loops(settings, fleet, process.id) if not member else ())
        if "jobs" in process.parts:
            await start_deployments(process, fleet, data_dir, drivers)
        access = await _access(settings, fleet, address)
        described, health_only = inference_routes if router else None, "api" not in process.parts
        admin = create_admin(fleet, access, http, settings.root_path, health_only=health_only, other_routes=described)
        tls = certificates.server if certificates else None
        site = Site(
            fleet,
            replace(access, cors_origins=()),
            http,
            _own_url(address) if router else None,
            certificates.router_verifiers if certificates and tls else None,
            settings.root_path,
        )
        ui = LazyUi(site) if "api" in process.parts else None
        gateway = (
            await start_gateway(process, router, access, process_name(process, address), tracer) if router else None
        )
        app = RootApp(access, gateway, admin, ui, process.metrics, member)
        url = (tls.named(address) if tls else address).url + settings.root_path
        yield ControlPlane(app, _edge(settings, app), fleet, url, runner)


def _start_feed(process: Process, router: Router | None) -> SnapshotFeed:
    if not (router and (member := process.member)):
        feed = SnapshotFeed(process.database, router.apply if router else None)
        process.metrics.extend([feed.fleet_metrics, feed.metrics])
        return feed

    async def deliver(snapshot: Snapshot) -> None:
        await router.apply(snapshot)
        member.set(Column.REVISION, snapshot.revision)

    feed = SnapshotFeed(process.database, deliver)
    process.metrics.append(feed.metrics)
    member.attach(feed, process.metrics)
    process.database.on_commit(member.announce)
    return feed


def _edge(settings: Settings, root: RootApp) -> App:
    app: App = Cors(root, frozenset(settings.cors_allowed_origins)) if settings.cors_allowed_origins else root
    if not settings.root_path:
        return app
    # Otherwise a path that the proxy has stripped could not be told from one that it has not.
    if root.has_routes_under(first := settings.root_path.split("/")[1]):
        raise StartupError(f"--root-path cannot start with /{first}, since Corral's own routes do")
    return StripRootPath(app, settings.root_path)


async def _hurry_at_shutdown(fleet: Fleet, grace_secs: float) -> None:
    await fleet.stopping.wait()
    # An open read, an open write and the last writes may each find the database stuck.
    fleet.database.shorten_timeouts(min(grace_secs / 4, _MAX_SHUTDOWN_WAIT_SECS))


def _start_tracer(settings: Settings, stack: AsyncExitStack) -> "Tracer":
    try:
        from corral.telemetry.traces import Tracer
    except ModuleNotFoundError:
        raise StartupError("--enable-trace needs Corral's `otel` extra: pip install '.[otel]'") from None
    tracer = Tracer(settings.otlp_traces_endpoint)
    stack.push_async_callback(asyncio.to_thread, tracer.close)
    return tracer


def _own_url(address: Address) -> str:
    return replace(address, host={"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address.host, address.host)).url


async def _access(settings: Settings, fleet: Fleet, address: Address) -> Access:
    given = {
        settings.api_key: Caller(INFERENCE_SETTING, "inference"),
        settings.admin_key: Caller(ADMIN_SETTING, "admin"),
    }
    set_keys = {hash_secret(secret): caller for secret, caller in given.items() if secret}
    on_loopback = is_loopback(address.host)
    if not (on_loopback or settings.admin_key) and (secret := await fleet.run(key_commands.ensure_admin)):
        click.echo(f"Admin key, shown only this once: {secret}")
    return Access(
        on_loopback,
        set_keys,
        settings.allow_anonymous_inference,
        lambda: fleet.feed.snapshot,
        settings.cors_allowed_origins,
        serves_tls=address.scheme == "https",
    )
