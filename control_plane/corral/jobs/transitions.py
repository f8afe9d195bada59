"""Every change of a job's state, each within the caller's transaction.

The steps come from the job's stored definition. The `workflow` argument supplies only the hooks.
"""

from typing import Any, Literal

import msgspec

from corral.domain.errors import Conflict, CorralError
from corral.domain.events import EventKind
from corral.domain.jobs import Job, Step, StepRecord, Subject
from corral.jobs.workflow import Done, Fail, Outcome, Skip, Wait, Workflow
from corral.store import events, jobs
from corral.store.database import Transaction

_SETTLED = ("succeeded", "skipped", "failed")
_Ending = Literal["succeeded", "failed", "cancelled"]
_EVENTS: dict[_Ending, EventKind] = {"succeeded": "job.succeeded", "failed": "job.failed", "cancelled": "job.cancelled"}


def enqueue(tx: Transaction, workflow: Workflow, subject: Subject | None, params: dict[str, Any] | None = None) -> Job:
    return jobs.insert(tx, workflow.name, workflow.definition, subject, params or {})


def advance(tx: Transaction, workflow: Workflow, job: Job) -> Step | None:
    """Start the next step and return it. If there is none, the job is left waiting, or has ended."""
    while unwanted := [step for step in _unblocked(job) if not step.when.items() <= job.params.items()]:
        job.steps[unwanted[0].name].state = "skipped"
    if not (unblocked := _unblocked(job)):
        if job.error is not None:
            abandon(tx, workflow, job, "failed", job.error, job.error_code or "step_failed")
            return None
        for step in job.definition.on_failure:
            job.steps[step.name].state = "skipped"
        _finish(tx, job, "succeeded", events.SYSTEM)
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


def resume(tx: Transaction, workflow: Workflow, job: Job) -> Step | None:
    """Go on with a job that was just claimed, perhaps woken before its waiting step was due."""
    for step in job.definition.all_steps:
        # A job from before definitions were stored may have no record of a step.
        job.steps.setdefault(step.name, StepRecord()).due_at = None
    return advance(tx, workflow, job)


def checkpoint(tx: Transaction, workflow: Workflow, job: Job, step: Step, result: Outcome | CorralError) -> Step | None:
    """Record how an attempt ended, and advance."""
    record = job.steps[step.name]
    record.note = record.error = record.code = None
    match Fail(result.message, result.code, can_retry=True) if isinstance(result, CorralError) else result:
        case Done(output):
            record.state, record.output, record.finished_at = "succeeded", msgspec.to_builtins(output), tx.now
        case Skip():
            record.state, record.started_at = "skipped", None
        case Wait(secs, note, code):
            record.state, record.note, record.code, record.due_at = "waiting", note, code, tx.now + secs
        case Fail(reason, code, can_retry=True) if record.failures < step.retries:
            record.failures += 1
            record.state, record.error, record.code = "waiting", reason, code
            record.due_at = tx.now + step.retry_delay_secs
        case Fail(reason, code):
            record.state, record.error, record.code, record.finished_at = "failed", reason, code, tx.now
            if step.on_failure == "fail" and job.error is None:
                job.error, job.error_code = f"{step.name}: {reason}", code
                _cancel_begun_steps(tx, job)
    return advance(tx, workflow, job)


def cancel(tx: Transaction, workflow: Workflow, job: Job, reason: str, actor: str, code: str = "cancelled") -> None:
    if not job.is_open:
        raise Conflict(f"Job {job.id} has already ended ({job.state})", code="job_finished")
    abandon(tx, workflow, job, "cancelled", reason, code, actor)


def abandon(
    tx: Transaction, workflow: Workflow, job: Job, state: _Ending, reason: str, code: str, actor: str = events.SYSTEM
) -> None:
    """End the job as failed or cancelled."""
    _cancel_begun_steps(tx, job)
    job.error, job.error_code = reason, code
    _finish(tx, job, state, actor)
    workflow.on_abandon(tx, job)


def retry(tx: Transaction, workflow: Workflow, job: Job, actor: str) -> None:
    """Run a failed or cancelled job again, from the step at which it stopped."""
    if job.state not in ("failed", "cancelled"):
        message = f"Only a failed or cancelled job can be retried, and job {job.id} is in state {job.state}"
        raise Conflict(message, code="job_not_retryable")
    if reason := workflow.why_outdated(tx, job):
        raise Conflict(f"Job {job.id} is out of date: {reason}", code="job_superseded")
    workflow.on_retry(tx, job)
    handlers = {step.name for step in job.definition.on_failure}
    # A failed step that the job has gone on from would now run out of order.
    passed = {
        name
        for step in job.definition.steps
        if job.steps.get(step.name, StepRecord()).state != "pending"
        for name in step.after
    }
    for name, record in job.steps.items():
        if (record.state in ("failed", "cancelled") and name not in passed) or name in handlers:
            job.steps[name] = StepRecord(attempts=record.attempts)
    job.state, job.error, job.error_code, job.due_at, job.finished_at = "queued", None, None, tx.now, None
    jobs.save(tx, job)
    events.record_job(tx, job, "job.retried", actor)


def _unblocked(job: Job) -> list[Step]:
    settled = {name for name, record in job.steps.items() if record.state in _SETTLED}
    steps = job.definition.steps if job.error is None else job.definition.on_failure
    return [step for step in steps if step.name not in settled and settled.issuperset(step.after)]


def _cancel_begun_steps(tx: Transaction, job: Job) -> None:
    for record in job.steps.values():
        if record.state in ("running", "waiting"):
            record.state, record.finished_at, record.due_at = "cancelled", tx.now, None


def _finish(tx: Transaction, job: Job, state: _Ending, actor: str) -> None:
    job.state, job.due_at, job.finished_at = state, None, tx.now
    jobs.save(tx, job)
    events.record_job(tx, job, _EVENTS[state], actor)
