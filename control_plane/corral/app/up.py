"""`corral up`: the control plane, with a deployment of local workers that end with it."""

import asyncio
import json
import shlex
import shutil
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial

import click
import msgspec

from corral.admin.jobs import job_view
from corral.app.commands.output import JobProgress
from corral.app.data_dir import DataDir
from corral.app.local_workers import LocalPlan
from corral.app.serving import serve
from corral.app.settings import DEFAULT_PORT, PARTS, Settings
from corral.app.up_driver import LocalWorker, UpDriver
from corral.app.wiring import ControlPlane
from corral.domain.deployment_specs import DeploymentSpec
from corral.domain.errors import Conflict, CorralError, StartupError
from corral.domain.jobs import Job
from corral.domain.keys import UP_COMMAND
from corral.domain.snapshot import Snapshot
from corral.domain.specs import UP_SOURCE, DrainOptions
from corral.fleet import commands, deployment_commands
from corral.fleet.service import Fleet
from corral.store import deployments, jobs, replicas, snapshots
from corral.store.database import Transaction
from corral.workflows.definitions import REGISTER

DEPLOYMENT_NAME = "corral-up"
_REMOVAL = DrainOptions(force=True, reason="its process ends with corral up")
_POLL_SECS = 0.05
_REMOVAL_SECS = 5
_TRUST_HINT = "With a private CA, first set CURL_CA_BUNDLE and SSL_CERT_FILE to its file.\n\n"


def up(settings: Settings, plan: LocalPlan) -> None:
    if settings.parts != set(PARTS):
        raise StartupError("`corral up` runs every part; --only is for `corral serve`")
    data_dir = DataDir(settings.data_dir)
    driver = UpDriver(plan, data_dir.logs)
    with data_dir.exclusive("up"):
        allowed = replace(settings, local_engines=settings.local_engines or ("corral",))
        serve(allowed, partial(_with_local_workers, driver, plan.spec), [driver])


@asynccontextmanager
async def _with_local_workers(
    driver: UpDriver, spec: DeploymentSpec, plane: ControlPlane, stop: Callable[[], None]
) -> AsyncIterator[None]:
    click.echo(f"Corral is serving at {plane.url}")
    await _remove_local_workers(plane.fleet)
    click.echo(f"Starting {driver.plan.count} local worker(s) with {spec.model}; their logs are in {driver.log_dir}")
    driver.uid = await plane.fleet.run(_declare, spec)
    supervisor = asyncio.create_task(_supervise(plane, driver, stop))
    try:
        yield
    finally:
        supervisor.cancel()
        with suppress(CorralError):
            await _remove_local_workers(plane.fleet)
        await driver.close()
    with suppress(asyncio.CancelledError):
        await supervisor


def _declare(tx: Transaction, spec: DeploymentSpec) -> str:
    if deployments.get(tx, DEPLOYMENT_NAME):
        raise Conflict(
            f"`corral up` needs the name {DEPLOYMENT_NAME}, which another deployment has. Use `corral serve`"
        )
    deployment_commands.declare(tx, DEPLOYMENT_NAME, spec, UP_SOURCE, UP_COMMAND)
    return deployments.require(tx, DEPLOYMENT_NAME).uid


def _forget(tx: Transaction, known: Snapshot) -> list[Job]:
    """Gives the removals of its workers. An earlier version of Corral left those with no deployment."""
    if (deployment := deployments.get(tx, DEPLOYMENT_NAME)) and deployment.source == UP_SOURCE:
        deployment_commands.forget(tx, deployment, UP_COMMAND, options=_REMOVAL)
    local = [worker.id for worker in snapshots.load(tx, known).workers.values() if worker.source == UP_SOURCE]
    return [commands.remove(tx, worker_id, _REMOVAL, 0, UP_COMMAND).job for worker_id in local]


async def _remove_local_workers(fleet: Fleet) -> None:
    removals = await fleet.run(_forget, fleet.feed.snapshot)
    # A removal that takes longer is stored, and goes on by itself.
    with suppress(TimeoutError):
        async with asyncio.timeout(_REMOVAL_SECS):
            for removal in removals:
                await _follow(fleet, removal.id)


async def _supervise(plane: ControlPlane, driver: UpDriver, stop: Callable[[], None]) -> None:
    workers = [await driver.started.get() for _ in range(driver.plan.count)]
    try:
        async with asyncio.TaskGroup() as group:
            registrations = [group.create_task(_await_registration(plane.fleet, worker)) for worker in workers]
    except* Exception as failures:
        driver.uid = None  # so that nothing is started in its place
        stop()
        raise StartupError(str(failures.exceptions[0])) from None
    driver.has_come_up = True
    _print_welcome(plane, [registration.result() for registration in registrations])
    async with asyncio.TaskGroup() as group:
        for worker in workers:
            group.create_task(_report_exit(worker))
        while worker := await driver.started.get():
            group.create_task(_announce(worker))
            group.create_task(_report_exit(worker))


async def _announce(worker: LocalWorker) -> None:
    if url := await asyncio.shield(worker.url):
        click.echo(f"{worker.name}: process {worker.process.pid} at {url}")


async def _await_registration(fleet: Fleet, worker: LocalWorker) -> Job:
    await _announce(worker)
    registration = asyncio.create_task(_follow_registration(fleet, worker))
    death = asyncio.create_task(worker.failure())
    try:
        await asyncio.wait([registration, death], return_when=asyncio.FIRST_COMPLETED)
    finally:
        registration.cancel()
        death.cancel()
    if death.done():
        raise death.result()
    job = registration.result()
    if job.state == "failed":
        raise StartupError(f"{worker.name} could not be registered: {job.error}")
    return job


async def _follow_registration(fleet: Fleet, worker: LocalWorker) -> Job:
    while (job := await fleet.read(_registration_of, worker)) is None:  # noqa: ASYNC110
        await asyncio.sleep(_POLL_SECS)
    return await _follow(fleet, job.id, JobProgress(f"{worker.name}: "))


def _registration_of(tx: Transaction, worker: LocalWorker) -> Job | None:
    replica = next((one for one in replicas.current(tx, DEPLOYMENT_NAME) if one.name == worker.replica), None)
    if replica and replica.is_blocked:
        raise Conflict(f"{worker.name} got a port that is taken in the registry; try again. {replica.note}")
    if replica is None or replica.worker_id is None:
        return None
    return jobs.page(tx, worker_id=replica.worker_id, workflow=REGISTER.name, limit=1)[0][0]


async def _follow(fleet: Fleet, job_id: str, progress: JobProgress | None = None) -> Job:
    while True:
        job = await fleet.read(jobs.require, job_id)
        if progress:
            progress.show(msgspec.to_builtins(job_view(job)))
        if not job.is_open:
            return job
        await asyncio.sleep(_POLL_SECS)


async def _report_exit(worker: LocalWorker) -> None:
    status = await worker.process.wait()
    if worker.stopping_since is None:
        click.echo(f"{worker.name} ended with status {status}; its log is {worker.log_path}", err=True)


def _print_welcome(plane: ControlPlane, registrations: list[Job]) -> None:
    local = {job.worker_id for job in registrations}
    ready = [w for w in plane.fleet.feed.snapshot.workers.values() if w.id in local and w.status == "ready"]
    if not ready:
        return
    url, model = plane.url, ready[0].model_ids[0]
    request = {"model": model, "messages": [{"role": "user", "content": "What is the capital of France?"}]}
    key = ' -H "Authorization: Bearer $KEY"' if plane.app.access.inference_needs_key else ""
    server = "" if url == f"http://127.0.0.1:{DEFAULT_PORT}" else f" --server {url}"
    command = "corral" if shutil.which("corral") else shlex.quote(sys.argv[0])
    trust = _TRUST_HINT if plane.app.access.serves_tls else ""
    click.echo(f"""
Ready: {len(ready)} worker(s) serve {model}

  Admin UI     {url}/ui
  OpenAI API   {url}/v1
  Workers      {url}/workers
  API schema   {url}/schema

Ask it something:

  curl {url}/v1/chat/completions{key} -H 'Content-Type: application/json' \\
    -d {shlex.quote(json.dumps(request))}

Drain a worker:

  {command} workers drain {ready[0].spec.url} --wait{server}

{trust}Ctrl-C stops everything, once open requests have finished.""")
