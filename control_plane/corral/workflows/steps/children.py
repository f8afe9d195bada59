"""Waiting for the jobs that a job has started."""

from collections.abc import Sequence

from corral.domain.jobs import OPEN_STATES
from corral.jobs.workflow import Done, Fail, Outcome, Wait
from corral.store import child_jobs, jobs
from corral.store.child_jobs import Child
from corral.store.database import Transaction
from corral.workflows.steps.base import FleetContext, sql_step

POLL_SECS = 0.25
# For a check that goes through every worker, so that a large fleet is checked less often.
_POLL_SECS_PER_WORKER = 0.001
_EXAMPLES = 3


def poll_secs(workers: int) -> float:
    return max(POLL_SECS, workers * _POLL_SECS_PER_WORKER)


@sql_step
def await_children(tx: Transaction, context: FleetContext) -> Outcome:
    """Wait for the child jobs to end, and fail if any has failed or was cancelled."""
    counts = jobs.count_children(tx, context.job.id)
    total, left = sum(counts.values()), sum(counts.get(state, 0) for state in OPEN_STATES)
    if left:
        waiting, _ = jobs.page(tx, parent_id=context.job.id, state="waiting", limit=1)
        example = "".join(f"; {job.subject.name}: {job.waiting_for}" for job in waiting if job.subject)
        return Wait(POLL_SECS, f"{left} of {total} jobs left{example}")
    stopped = child_jobs.results(tx, context.job.id, only_stopped=True)
    if taken_over := [child.result for child in stopped if child.result.outcome == "in_progress"]:
        note = f"{len(taken_over)} of {total} jobs left; {taken_over[0].url} is in the job {taken_over[0].job_id}"
        return Wait(poll_secs(len(stopped)), note)
    return failure(stopped) or Done(counts)


def failure(children: Sequence[Child]) -> Fail | None:
    stopped = [child.result for child in children if child.has_stopped]
    how = " or ".join(sorted({"failed" if one.outcome == "failed" else "were cancelled" for one in stopped}))
    examples = "; ".join(f"{one.url}: {one.reason}" for one in stopped[:_EXAMPLES])
    return Fail(f"{len(stopped)} of its jobs {how}. {examples}", "child_failed") if stopped else None
