"""The declared steps that run a built-in workflow on the job's worker, as a child job."""

from msgspec.structs import replace

from corral.domain.jobs import Job
from corral.domain.workers import Worker
from corral.fleet import commands, runs
from corral.jobs.workflow import Done, Effect, Fail, Outcome
from corral.store import job_items, jobs, workers
from corral.store.database import Transaction
from corral.workflows.definitions import REMOVE, changes_lifecycle
from corral.workflows.steps.children import POLL_SECS
from corral.workflows.steps.declared import REMOVED, Declared, declared, held_by_another

_CHILD = "child"
#: The workflows whose success stands for a child job that they have superseded.
_SUCCESSORS = {"drain": ("drain",), "resume": ("resume", "update", "refresh"), "remove": ("remove",)}
_RECENT_JOBS = 20


@declared("drain")
async def drain(attempt: Declared) -> Effect:
    """Drain the worker."""
    return lambda tx: _follow_child(tx, attempt)


@declared("resume")
async def resume(attempt: Declared) -> Effect:
    """Probe and check the worker, and put it back in service."""
    return lambda tx: _follow_child(tx, attempt)


@declared("remove")
async def remove(attempt: Declared) -> Effect:
    """Drain the worker, then forget it."""
    return lambda tx: _follow_child(tx, attempt)


def _follow_child(tx: Transaction, attempt: Declared) -> Outcome:
    job, action = attempt.job, attempt.step.action
    this_try = f"{attempt.step.name} {attempt.try_id}"
    if child_id := dict(job_items.read(tx, job.id, _CHILD, tuple[str, str])).get(this_try):
        child = jobs.require(tx, child_id)
    elif (worker := workers.get(tx, attempt.summary.id)) is None:
        return Done() if action == "remove" else REMOVED
    elif action != "remove" and (refusal := _refusal(tx, job, worker)):
        return refusal
    else:
        child = _start(tx, attempt, worker)
        jobs.adopt(tx, job.id, child.id)
        job_items.replace(tx, job.id, _CHILD, [(this_try, child.id)])
    if child.error_code == "superseded":
        recent, _ = jobs.page(tx, worker_id=child.worker_id, limit=_RECENT_JOBS)
        latest = next(filter(changes_lifecycle, recent), child)
        child = latest if latest.workflow in _SUCCESSORS[action] else child
    if child.is_open:
        return attempt.wait(tx, POLL_SECS, child.waiting_for or f"its {child.workflow} job is running", "child_running")
    if child.state == "succeeded":
        return Done({"job_id": child.id})
    # A person's refusal or cancellation is not for `retries` to undo.
    can_retry = child.state == "failed" and child.error_code != "rejected"
    return Fail(f"{child.workflow} {child.state}: {child.error}", "child_failed", can_retry)


def _refusal(tx: Transaction, job: Job, worker: Worker) -> Fail | None:
    if any(other.workflow == REMOVE.name for other in jobs.open_for_worker(tx, worker.id)):
        return Fail("the worker is being removed", "subject_removed")
    return held_by_another(job, worker)


def _start(tx: Transaction, attempt: Declared, worker: Worker) -> Job:
    job, default_secs = attempt.job, attempt.services.drain_timeout_secs
    actor = job.params["actor"]
    if attempt.step.action == "resume":
        return commands.resume(tx, worker.id, actor).job
    options = replace(attempt.step.options, reason=attempt.step.options.reason or runs.default_reason(job.workflow))
    run = jobs.find(tx, job.parent_id) if job.parent_id else None
    if run and run.state == "cancelled":  # its children go on, but it cuts nothing more
        options = replace(options, force=False)
    if attempt.step.action == "remove":
        return commands.remove(tx, worker.id, options, default_secs, actor).job
    return commands.drain(tx, worker.id, options, default_secs, actor, workflow=job.workflow).job
