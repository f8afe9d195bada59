"""The steps that wait for a time, or for a person."""

from corral.fleet import approvals
from corral.jobs.workflow import Done, Effect, Fail, Outcome, Wait
from corral.store import events, workers
from corral.store.database import Transaction
from corral.workflows.definitions import changes_lifecycle
from corral.workflows.steps.declared import Declared, declared

# A decision wakes the job.
_APPROVAL_POLL_SECS = 600.0


@declared("wait")
async def pause(attempt: Declared) -> Effect:
    """Let some time pass."""

    def effect(tx: Transaction) -> Outcome:
        secs = attempt.step.options.secs
        left = secs - attempt.elapsed(tx)
        return Wait(left, f"a pause of {secs:g} s", "pausing") if left > 0 else Done()

    return effect


@declared("approval")
async def await_approval(attempt: Declared) -> Effect:
    """Wait for an admin to approve or reject the job."""
    job, step = attempt.job, attempt.step
    note = f"{step.name!r} needs an approval" + (f": {step.options.message}" if step.options.message else "")

    def show_on_worker(tx: Transaction, text: str | None) -> None:
        if changes_lifecycle(job) and attempt.worker and attempt.worker.lifecycle == "pending":
            workers.update(tx, attempt.worker.id, job_error=text)

    def effect(tx: Transaction) -> Outcome:
        decision = approvals.take_decision(tx, job)
        if attempt.record.code != approvals.AWAITING:
            decision = None  # it was for a try that was cancelled
            events.record_job(tx, job, "job.awaiting_approval", events.SYSTEM, note)
            show_on_worker(tx, note)
        if decision is None:
            return attempt.wait(tx, _APPROVAL_POLL_SECS, note, approvals.AWAITING)
        show_on_worker(tx, None)
        if decision.is_approved:
            return Done({"approved_by": decision.actor, "reason": decision.reason})
        return Fail(f"rejected by {decision.actor}" + (f": {decision.reason}" if decision.reason else ""), "rejected")

    return effect
