"""Approving or rejecting a job that waits for a person."""

from msgspec import Struct

from corral.domain.errors import Conflict
from corral.domain.jobs import Job
from corral.store import events, job_items, jobs
from corral.store.database import Transaction

#: The code of a step that waits for a decision.
AWAITING = "awaiting_approval"
_DECISION = "decision"


class Decided(Struct):
    is_approved: bool
    actor: str
    reason: str | None


def is_awaiting(job: Job) -> bool:
    return any(step.code == AWAITING and step.state in ("waiting", "running") for step in job.steps.values())


def awaiting(tx: Transaction) -> list[Job]:
    return list(filter(is_awaiting, jobs.open_with_step(tx, "approval")))


def awaiting_under(tx: Transaction, job: Job) -> list[Job]:
    """The job itself if it waits, or else those that it started, directly or not."""
    if is_awaiting(job):
        return [job]
    return [other for other in awaiting(tx) if _descends_from(tx, other, job.id)]


def decide(tx: Transaction, job_id: str, decision: Decided) -> Job:
    job = jobs.require(tx, job_id)
    undecided = [one for one in awaiting_under(tx, job) if not job_items.read(tx, one.id, _DECISION, Decided)]
    if not undecided:
        raise Conflict(f"Job {job.id} is not waiting for an approval", code="not_awaiting_approval")
    for one in undecided:
        job_items.put(tx, one.id, _DECISION, [decision])
        events.record_job(
            tx, one, "job.approved" if decision.is_approved else "job.rejected", decision.actor, decision.reason
        )
        jobs.wake(tx, one.id)
    return job


def take_decision(tx: Transaction, job: Job) -> Decided | None:
    return next(iter(job_items.take(tx, job.id, _DECISION, Decided)), None)


def _descends_from(tx: Transaction, job: Job, ancestor_id: str) -> bool:
    parent = job.parent_id and job.parent_id != ancestor_id and jobs.find(tx, job.parent_id)
    return _descends_from(tx, parent, ancestor_id) if parent else job.parent_id == ancestor_id
