"""`corral jobs`"""

import json
from typing import Any, get_args

import click

from corral.app.commands.client import Client, ListingGroup, only_match, wait_option, with_client
from corral.app.commands.listing import Item, Listing, filter_option, watch_option
from corral.app.commands.output import (
    describe_outcomes,
    describe_step,
    is_full_id,
    local_time,
    printable,
    short,
    table,
)
from corral.app.commands.workers import find_worker_in_history
from corral.domain.jobs import JobState
from corral.domain.words import gist

_PAGE_SIZE = 1000


def _subject(job: Item) -> str | None:
    return f"deployment {job['deployment']}" if job.get("deployment") else job["worker_url"]


def _row(job: Item) -> tuple[Any, ...]:
    waiting = (f"{step['name']} {describe_step(step)}" for step in job["steps"] if step["state"] == "waiting")
    note = gist(printable(job["error"] or next(waiting, "")))
    return short(job["id"]), job["workflow"], job["state"], _subject(job), local_time(job["created_at"]), note


_JOBS = Listing("/jobs", "jobs", ("ID", "WORKFLOW", "STATE", "WORKER", "CREATED", "NOTE"), _row, ["NOTE"])


@click.group(cls=ListingGroup)
def jobs() -> None:
    """List, approve, retry and cancel jobs. A JOB is its id, or a prefix of it."""


@jobs.command("list")
@with_client
@filter_option("--state", get_args(JobState), "Only jobs in this state")
@click.option("--workflow", help="Only jobs of this workflow.")
@click.option("--worker", help="Only this worker's jobs.")
@click.option("--deployment", help="Only this deployment's jobs.")
@click.option("--parent", help="Only the jobs that this job started.")
@click.option("--limit", default=20, show_default=True)
@click.option("--offset", default=0)
@watch_option
def list_jobs(client: Client, worker: str | None, parent: str | None, watch: bool, **query: Any) -> None:
    """List the jobs, newest first."""
    query["worker_id"] = worker and find_worker_in_history(client, worker)
    query["parent_id"] = parent and _find_job(client, parent)
    _JOBS.show(client, query, "No jobs.", watch=watch)


@jobs.command()
@with_client
@click.argument("job")
@wait_option
def get(client: Client, job: str, wait: bool) -> None:
    """Show a job and its steps."""
    job_id = _find_job(client, job)
    _show(client, client.wait(job_id) if wait else client.call("GET", f"/jobs/{job_id}"))


@jobs.command()
@with_client
@click.argument("job")
@wait_option
def retry(client: Client, job: str, wait: bool) -> None:
    """Run a failed or cancelled job again, from the step at which it stopped."""
    retried = client.call("POST", f"/jobs/{_find_job(client, job)}/retry")
    _show(client, client.wait(retried["id"]) if wait else retried)


@jobs.command()
@with_client
@click.argument("job")
def cancel(client: Client, job: str) -> None:
    """Stop a job."""
    _show(client, client.call("POST", f"/jobs/{_find_job(client, job)}/cancel"))


@jobs.command()
@with_client
@click.argument("job")
@click.option("--reason", help="Recorded with your key's name.")
@wait_option
def approve(client: Client, job: str, reason: str | None, wait: bool) -> None:
    """Let a job, or those of its children that wait, go on from an approval step."""
    approved = client.call("POST", f"/jobs/{_find_job(client, job)}/approve", {"reason": reason})
    shown = client.wait(approved["id"]) if wait else approved
    client.show(shown, lambda: f"Job {short(shown['id'])} was approved" + (", and has succeeded" if wait else ""))


@jobs.command()
@with_client
@click.argument("job")
@click.option("--reason", help="Recorded with your key's name.")
def reject(client: Client, job: str, reason: str | None) -> None:
    """Fail the approval step of a job, or of those of its children that wait."""
    rejected = client.call("POST", f"/jobs/{_find_job(client, job)}/reject", {"reason": reason})
    client.show(rejected, lambda: f"Job {short(rejected['id'])} was rejected")


def _find_job(client: Client, reference: str) -> str:
    if is_full_id(reference):
        return reference
    offset = 0
    while True:
        page = client.call("GET", "/jobs", limit=_PAGE_SIZE, offset=offset)["jobs"]
        ids = [job["id"] for job in page if reference and job["id"].startswith(reference)]
        if ids or len(page) < _PAGE_SIZE:
            return only_match(ids, reference, "job")
        offset += _PAGE_SIZE


def _show(client: Client, job: dict[str, Any]) -> None:
    rows = [("STEP", "ATTEMPTS", "STATE", "OUTPUT")]
    rows += [
        (s["name"], s["attempts"], describe_step(s), json.dumps(s["output"]) if s["output"] else "")
        for s in job["steps"]
    ]
    heading = f"Job {job['id']}: {job['workflow']} of {_subject(job) or 'the fleet'}, {job['state']}"
    parts = [heading + (f": {printable(job['error'])}" if job["error"] else ""), table(rows)]
    if job.get("workers"):
        parts.append(describe_outcomes(job["workers"], with_done=True))
    client.show(job, lambda: "\n\n".join(parts))
