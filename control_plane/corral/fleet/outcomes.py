"""Listing every worker of a job over many, with its outcome."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from corral.domain.jobs import Job
from corral.domain.outcomes import WorkerOutcome
from corral.domain.workers import Worker
from corral.store import child_jobs, job_items, jobs
from corral.store.database import Transaction

#: A job's work lists: the workers that it set out to change, and the outcomes that its own steps have decided.
_PLANNED, _DECIDED = "planned", "decided"


def plan(tx: Transaction, job: Job, workers: Iterable[tuple[str | None, str]]) -> None:
    """Each is an id, if it has one yet, and a URL."""
    job_items.put(tx, job.id, _PLANNED, [list(workers)])


def skipped(worker: Worker, reason: str) -> WorkerOutcome:
    return WorkerOutcome(worker.id, worker.spec.url, "skipped", reason)


def decided(tx: Transaction, job: Job) -> list[WorkerOutcome]:
    return job_items.read(tx, job.id, _DECIDED, WorkerOutcome)


def decide(tx: Transaction, job: Job, outcomes: Sequence[WorkerOutcome]) -> None:
    """These replace the earlier decisions, and take precedence over the children's results."""
    job_items.replace(tx, job.id, _DECIDED, outcomes)


def add_decided(tx: Transaction, job: Job, outcomes: Sequence[WorkerOutcome]) -> None:
    if outcomes:
        decide(tx, job, [*decided(tx, job), *outcomes])


def of_job(tx: Transaction, job: Job) -> list[WorkerOutcome] | None:
    """None for a job that has one subject."""
    if job.subject:
        return None
    children = [child.result for child in child_jobs.results(tx, job.id, until=job.finished_at)]
    if job.params.get("request", {}).get("force"):
        cut = {child.id: requests_cut(child) for child in jobs.page(tx, parent_id=job.id, limit=None)[0]}
        children = [replace(one, requests_cut=cut.get(one.job_id or "")) for one in children]
    by_id = {one.worker_id: one for one in (*children, *decided(tx, job))}
    by_url = {one.url: one for one in by_id.values()}
    listed = []
    for planned in job_items.read(tx, job.id, _PLANNED, list[tuple[str | None, str]]):
        for worker_id, url in planned:
            found = by_id.get(worker_id) if worker_id else by_url.get(url)
            listed.append(found or _untouched(job, WorkerOutcome(worker_id, url)))
            by_id.pop(listed[-1].worker_id, None)
    return [*listed, *by_id.values()]


def _untouched(job: Job, planned: WorkerOutcome) -> WorkerOutcome:
    # A job succeeds only once it has come to every worker that still exists.
    return replace(planned, outcome="skipped", reason="it had been removed") if job.state == "succeeded" else planned


def requests_cut(job: Job) -> int | None:
    """None unless it is a drain or a removal that has been proven."""
    step = job.steps.get("confirm_drained")
    return (step.output or {}).get("requests_cut") if step and job.workflow in ("drain", "remove") else None
