"""Retrying and cancelling jobs."""

from dataclasses import dataclass

from corral.domain.jobs import Job
from corral.fleet import runs
from corral.jobs import transitions
from corral.jobs.workflow import Workflow
from corral.store import child_jobs, jobs
from corral.store.database import Transaction
from corral.workflows.definitions import ADD, APPLY, ROLL_OUT, WORKFLOWS, changes_lifecycle


@dataclass(frozen=True)
class Outdated:
    reason: str
    #: The job that took its place, if one did.
    successor: Job | None


def retry(tx: Transaction, job_id: str, actor: str) -> Job:
    job = jobs.require(tx, job_id)
    transitions.retry(tx, _workflow_of(job), job, actor)
    return job


def outdated(tx: Transaction, job: Job) -> Outdated | None:
    """For a stopped job whose retry could only fail."""
    if job.state not in ("failed", "cancelled"):
        return None
    if reason := _workflow_of(job).why_outdated(tx, job):
        return Outdated(reason, _successor(tx, job))
    if job.workflow in (ADD.name, APPLY.name) and job.error_code == "child_failed":
        stopped = [child for child in child_jobs.results(tx, job.id, only_stopped=True) if child.has_stopped]
        deciding = (jobs.require(tx, child.result.job_id or child.id) for child in stopped)
        if stopped and all(_workflow_of(one).why_outdated(tx, one) for one in deciding):
            return Outdated("the workers that failed have since been changed or removed", None)
    return None


def cancel(tx: Transaction, job_id: str, actor: str) -> Job:
    job = jobs.require(tx, job_id)
    transitions.cancel(tx, _workflow_of(job), job, f"asked for by {actor}", actor)
    _cancel_children(tx, job, actor)
    return job


def _cancel_children(tx: Transaction, parent: Job, actor: str) -> None:
    """Children go on, but a cancelled job cuts and rolls out nothing more, and an `add` is nothing but its children."""
    for child in jobs.open_children(tx, parent.id):
        if child.workflow not in WORKFLOWS:
            _cancel_children(tx, child, actor)
        elif child.params.get("force") or parent.workflow == ADD.name or child.workflow == ROLL_OUT.name:
            transitions.cancel(tx, WORKFLOWS[child.workflow], child, f"its job was cancelled by {actor}", actor)


def _successor(tx: Transaction, job: Job) -> Job | None:
    if job.workflow == APPLY.name:
        latest = jobs.latest(tx, APPLY.name, job.params["source"])
        return latest if latest and latest.id != job.id else None
    return next(filter(changes_lifecycle, jobs.later_of_subject(tx, job)), None)


def _workflow_of(job: Job) -> Workflow:
    return WORKFLOWS.get(job.workflow, runs.DECLARED)
