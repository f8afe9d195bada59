"""Every workflow, and the commands that act on a job of any of them."""

from corral.domain.jobs import Job
from corral.fleet.adding import ADD
from corral.fleet.applying import APPLY
from corral.fleet.maintenance import MAINTAIN
from corral.jobs import transitions
from corral.store import jobs
from corral.store.database import Transaction
from corral.workflows.definitions import WORKER_WORKFLOWS

WORKFLOWS = WORKER_WORKFLOWS | {workflow.name: workflow for workflow in (ADD, APPLY, MAINTAIN)}


def retry(tx: Transaction, job_id: str, actor: str) -> Job:
    job = jobs.require(tx, job_id)
    transitions.retry(tx, WORKFLOWS[job.workflow], job, actor)
    return job


def cancel(tx: Transaction, job_id: str, actor: str) -> Job:
    job = jobs.require(tx, job_id)
    transitions.cancel(tx, WORKFLOWS[job.workflow], job, f"asked for by {actor}", actor)
    return job
