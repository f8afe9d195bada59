"""Retrying and cancelling jobs."""

from corral.domain.jobs import Job
from corral.fleet import runs
from corral.jobs import transitions
from corral.store import jobs
from corral.store.database import Transaction
from corral.workflows.definitions import WORKFLOWS


def retry(tx: Transaction, job_id: str, actor: str) -> Job:
    job = jobs.require(tx, job_id)
    transitions.retry(tx, WORKFLOWS.get(job.workflow, runs.DECLARED), job, actor)
    return job


def cancel(tx: Transaction, job_id: str, actor: str) -> Job:
    job = jobs.require(tx, job_id)
    transitions.cancel(tx, WORKFLOWS.get(job.workflow, runs.DECLARED), job, f"asked for by {actor}", actor)
    _cancel_forced_drains(tx, job, actor)
    return job


def _cancel_forced_drains(tx: Transaction, parent: Job, actor: str) -> None:
    """Other children go on, but a cancelled job must cut no more requests."""
    for child in jobs.open_children(tx, parent.id):
        if child.workflow not in WORKFLOWS:
            _cancel_forced_drains(tx, child, actor)
        elif child.params.get("force"):
            transitions.cancel(tx, WORKFLOWS[child.workflow], child, f"its job was cancelled by {actor}", actor)
