"""What jobs that start other jobs have in common."""

from corral.domain.errors import Conflict
from corral.domain.jobs import OPEN_STATES, Job
from corral.jobs import transitions
from corral.jobs.workflow import Done, Fail, Outcome, Wait, in_transaction
from corral.store import events, job_families, jobs
from corral.store.database import Transaction
from corral.workflows.definitions import WORKER_WORKFLOWS
from corral.workflows.services import StepContext

POLL_SECS = 0.25
_EXAMPLES = 3


@in_transaction
def await_children(tx: Transaction, context: StepContext) -> Outcome:
    """Wait for the child jobs to end, and fail if any has failed."""
    counts = job_families.count_by_state(tx, context.job.id)
    total, left = sum(counts.values()), sum(counts.get(state, 0) for state in OPEN_STATES)
    if left:
        waiting, _ = jobs.page(tx, parent_id=context.job.id, state="waiting", limit=1)
        example = "".join(f"; {job.worker_url}: {job.waiting_for}" for job in waiting)
        return Wait(POLL_SECS, f"{left} of {total} jobs left{example}")
    return failure(tx, context.job) or Done(counts)


def failure(tx: Transaction, parent: Job) -> Fail | None:
    failed, count = jobs.page(tx, parent_id=parent.id, state="failed", limit=_EXAMPLES)
    examples = "; ".join(f"{job.worker_url}: {job.error}" for job in failed)
    return Fail(f"{count} of its jobs failed. {examples}") if failed else None


def retry_failed(tx: Transaction, parent: Job) -> None:
    for child in jobs.page(tx, parent_id=parent.id, state="failed", limit=None)[0]:
        try:
            transitions.retry(tx, WORKER_WORKFLOWS[child.workflow], child, events.SYSTEM)
        except Conflict:
            # A later command has dealt with its worker, so it is no longer this job's concern.
            job_families.adopt(tx, None, child.id)
