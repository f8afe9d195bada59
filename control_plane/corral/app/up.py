"""`corral up`: the control plane, with local workers that are registered like any other."""

import asyncio
import json
import shlex
import shutil
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import click
import msgspec

from corral.admin.jobs import job_view
from corral.app.commands.output import JobProgress
from corral.app.data_dir import DataDir
from corral.app.local_workers import LocalPlan, LocalWorker
from corral.app.serving import serve
from corral.app.settings import DEFAULT_PORT, PARTS, Settings
from corral.app.wiring import ControlPlane
from corral.domain.errors import Conflict, CorralError, StartupError
from corral.domain.jobs import Job
from corral.domain.keys import UP_COMMAND
from corral.domain.specs import UP_SOURCE, DrainOptions, WorkerRequest
from corral.fleet import commands
from corral.fleet.service import Fleet
from corral.store import jobs

_POLL_SECS = 0.05
_REMOVAL_SECS = 5
_TRUST_HINT = "With a private CA, first set CURL_CA_BUNDLE and SSL_CERT_FILE to its file.\n\n"


def up(settings: Settings, plan: LocalPlan) -> None:
    if settings.parts != set(PARTS):
        raise StartupError("`corral up` runs every part; --only is for `corral serve`")
    data_dir = DataDir(settings.data_dir)
    with data_dir.exclusive("up"):
        serve(settings, partial(_with_local_workers, plan, data_dir.path / "logs"))


@asynccontextmanager
async def _with_local_workers(
    plan: LocalPlan, log_dir: Path, plane: ControlPlane, stop: Callable[[], None]
) -> AsyncIterator[None]:
    click.echo(f"Corral is serving at {plane.url}")
    await _remove_local_workers(plane.fleet)
    click.echo(f"Starting {plan.count} local worker(s) with {plan.model}; their logs are in {log_dir}")
    workers = [await LocalWorker.start(plan, index, log_dir) for index in range(plan.count)]
    supervisor = asyncio.create_task(_supervise(plane, workers, stop))
    try:
        yield
    finally:
        supervisor.cancel()
        with suppress(CorralError):
            await _remove_local_workers(plane.fleet)
        await asyncio.gather(*(worker.stop() for worker in workers))
    with suppress(asyncio.CancelledError):
        await supervisor


async def _remove_local_workers(fleet: Fleet) -> None:
    local = [worker.id for worker in (await fleet.feed.current()).workers.values() if worker.source == UP_SOURCE]
    options = DrainOptions(force=True, reason="its process ends with corral up")
    removals = [await fleet.run(commands.remove, worker_id, options, 0, UP_COMMAND) for worker_id in local]
    # A removal that takes longer is stored, and goes on by itself.
    with suppress(TimeoutError):
        async with asyncio.timeout(_REMOVAL_SECS):
            for removal in removals:
                await _follow(fleet, removal.job.id)


async def _supervise(plane: ControlPlane, workers: list[LocalWorker], stop: Callable[[], None]) -> None:
    try:
        async with asyncio.TaskGroup() as group:
            registrations = [group.create_task(_register(plane.fleet, worker)) for worker in workers]
    except* Exception as failures:
        stop()
        raise StartupError(str(failures.exceptions[0])) from None
    _print_welcome(plane, [registration.result() for registration in registrations])
    await asyncio.gather(*map(_report_exit, workers))


async def _register(fleet: Fleet, worker: LocalWorker) -> Job:
    url = await worker.url()
    click.echo(f"{worker.name}: process {worker.process.pid} at {url}")
    try:
        accepted = await fleet.run(commands.add, WorkerRequest(url, worker_type=worker.role), UP_SOURCE, UP_COMMAND)
    except Conflict as error:
        raise StartupError(f"{worker.name} got a port that is taken in the registry; try again. {error}") from None
    registration = asyncio.create_task(_follow(fleet, accepted.job.id, JobProgress(f"{worker.name}: ")))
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
