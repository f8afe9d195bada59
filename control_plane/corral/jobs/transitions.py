"""Every change of a job's state, each within the caller's transaction."""

from typing import Any, Literal

import msgspec

from corral.domain.errors import Conflict
from corral.domain.jobs import Job, StepRecord
from corral.domain.workers import Worker
from corral.jobs.workflow import Done, Fail, Outcome, Step, Wait, Workflow
from corral.store import events, jobs
from corral.store.database import Transaction

_SETTLED = ("succeeded", "skipped", "failed")


def enqueue(
    tx: Transaction, workflow: Workflow[Any], worker: Worker | None, params: dict[str, Any] | None = None
) -> Job:
    return jobs.insert(tx, workflow.name, (step.name for step in workflow.steps), worker, params or {})


def advance(tx: Transaction, workflow: Workflow[Any], job: Job) -> Step[Any] | None:
    """Start the next step and return it. If there is none, the job is left waiting, or has succeeded."""
    for step in workflow.steps:
        job.steps.setdefault(step.name, StepRecord())  # the job may be older than the step
    unblocked = _unblocked(workflow, job)
    while unwanted := [step for step in unblocked if not step.when(job)]:
        job.steps[unwanted[0].name].state = "skipped"
        unblocked = _unblocked(workflow, job)
    if not unblocked:
        _finish(tx, job, "succeeded", None, events.SYSTEM)
        return None

    step = min(unblocked, key=lambda step: job.steps[step.name].due_at or 0)
    record = job.steps[step.name]
    if record.due_at is not None and record.due_at > tx.now:
        job.state, job.due_at = "waiting", record.due_at
        jobs.save(tx, job)
        return None
    record.state, record.due_at = "running", None
    record.attempts += 1
    record.started_at = record.started_at or tx.now
    jobs.save(tx, job)
    return step


def resume(tx: Transaction, workflow: Workflow[Any], job: Job) -> Step[Any] | None:
    """Go on with a job that was just claimed, perhaps woken before its waiting step was due."""
    for record in job.steps.values():
        record.due_at = None
    return advance(tx, workflow, job)


def checkpoint(
    tx: Transaction, workflow: Workflow[Any], job: Job, step: Step[Any], result: Outcome | Exception
) -> Step[Any] | None:
    """Record how an attempt ended, and advance."""
    record = job.steps[step.name]
    record.note = record.error = None
    match result:
        case Done(output):
            record.state, record.output, record.finished_at = "succeeded", msgspec.to_builtins(output), tx.now
        case Wait(secs, note):
            record.state, record.note, record.due_at = "waiting", note, tx.now + secs
        case Exception() if record.failures < step.retries:
            record.failures += 1
            record.state, record.error, record.due_at = "waiting", str(result), tx.now + step.retry_delay_secs
        case Fail() | Exception():
            record.error = result.reason if isinstance(result, Fail) else str(result)
            record.state, record.finished_at = "failed", tx.now
            if step.on_failure == "fail":
                _finish(tx, job, "failed", f"{step.name}: {record.error}", events.SYSTEM)
                workflow.on_abandon(tx, job)
                return None
    return advance(tx, workflow, job)


def cancel(tx: Transaction, workflow: Workflow[Any], job: Job, reason: str, actor: str) -> None:
    if not job.is_open:
        raise Conflict(f"Job {job.id} has already ended ({job.state})", code="job_finished")
    for record in job.steps.values():
        if record.state in ("running", "waiting"):
            record.state, record.finished_at, record.due_at = "cancelled", tx.now, None
    _finish(tx, job, "cancelled", reason, actor)
    workflow.on_abandon(tx, job)


def retry(tx: Transaction, workflow: Workflow[Any], job: Job, actor: str) -> None:
    """Run a failed or cancelled job again, from the step at which it stopped."""
    if job.state not in ("failed", "cancelled"):
        message = f"Only a failed or cancelled job can be retried, and job {job.id} is in state {job.state}"
        raise Conflict(message, code="job_not_retryable")
    workflow.on_retry(tx, job)
    for name, record in job.steps.items():
        if record.state in ("failed", "cancelled"):
            job.steps[name] = StepRecord(attempts=record.attempts)
    job.state, job.error, job.due_at, job.finished_at = "queued", None, tx.now, None
    jobs.save(tx, job)
    _record(tx, job, "retried", None, actor)


def _unblocked(workflow: Workflow[Any], job: Job) -> list[Step[Any]]:
    settled = {name for name, record in job.steps.items() if record.state in _SETTLED}
    return [step for step in workflow.steps if step.name not in settled and settled.issuperset(step.after)]


def _finish(
    tx: Transaction,
    job: Job,
    state: Literal["succeeded", "failed", "cancelled"],
    error: str | None,
    actor: str,
) -> None:
    job.state, job.error, job.due_at, job.finished_at = state, error, None, tx.now
    jobs.save(tx, job)
    _record(tx, job, state, error, actor)


def _record(tx: Transaction, job: Job, verb: str, detail: str | None, actor: str) -> None:
    name = f"{job.workflow} of {job.worker_url}" if job.worker_url else job.workflow
    message = f"{name} {verb}" + (f": {detail}" if detail else "")
    events.record(tx, f"job.{verb}", message, actor=actor, worker_id=job.worker_id, job_id=job.id)
