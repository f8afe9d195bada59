"""Waiting for the jobs that a job has started."""

from corral.domain.jobs import OPEN_STATES, Job
from corral.jobs.workflow import Done, Fail, Outcome, Wait
from corral.store import jobs
from corral.store.database import Transaction
from corral.workflows.steps.base import FleetContext, sql_step

POLL_SECS = 0.25
_EXAMPLES = 3


@sql_step
def await_children(tx: Transaction, context: FleetContext) -> Outcome:
    """Wait for the child jobs to end, and fail if any has failed."""
    counts = jobs.count_children(tx, context.job.id)
    total, left = sum(counts.values()), sum(counts.get(state, 0) for state in OPEN_STATES)
    if left:
        waiting, _ = jobs.page(tx, parent_id=context.job.id, state="waiting", limit=1)
        example = "".join(f"; {job.worker_url}: {job.waiting_for}" for job in waiting)
        return Wait(POLL_SECS, f"{left} of {total} jobs left{example}")
    return failure(tx, context.job) or Done(counts)


def failure(tx: Transaction, parent: Job) -> Fail | None:
    failed, count = jobs.page(tx, parent_id=parent.id, state="failed", limit=_EXAMPLES)
    examples = "; ".join(f"{job.worker_url}: {job.error}" for job in failed)
    return Fail(f"{count} of its jobs failed. {examples}", "child_failed") if failed else None
