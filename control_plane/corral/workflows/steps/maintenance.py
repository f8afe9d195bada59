"""The step that drains or resumes the selected workers, a few at a time."""

import msgspec
from msgspec.structs import replace

from corral.domain.jobs import OPEN_STATES, Job
from corral.domain.outcomes import WorkerOutcome
from corral.domain.specs import DrainOptions, Maintenance
from corral.domain.workers import DrainOwner, Selector, Worker
from corral.fleet import commands, outcomes
from corral.fleet.maintenance import SELECTED, SKIPPED, Skipped, selector_of, skipped_among
from corral.jobs.workflow import Done, Fail, Outcome, Skip, Wait
from corral.store import child_jobs, events, job_items, jobs, workers
from corral.store.database import Transaction
from corral.workflows.definitions import REMOVE
from corral.workflows.steps import children
from corral.workflows.steps.base import FleetContext, sql_step

_BATCH = 250
_NAMED_IN_NOTE = 3


@sql_step
def take_turns(tx: Transaction, context: FleetContext) -> Outcome:
    """Start a child job for each selected worker, as the limit on unavailable ones allows."""
    job, wanted = context.job, msgspec.convert(context.job.params["request"], Maintenance)
    if failure := children.failure(child_jobs.results(tx, job.id, only_stopped=True)):
        return failure
    selected = workers.get_many(tx, job_items.read(tx, job.id, SELECTED, str))
    started = jobs.child_states(tx, job.id)
    waiting = [worker for worker in selected if worker.id not in started]
    skipped = _skip_others(tx, job, wanted, waiting)
    waiting = [worker for worker in waiting if worker.id not in skipped]
    limit = wanted.max_unavailable or len(selected)
    if wanted.action == "drain":
        # `max_unavailable` counts every worker that is not ready, so draining one of those takes no further slot.
        holding = [worker for worker in selected if worker.status != "ready"]
        down = [worker for worker in waiting if worker.status != "ready"]
        due = down + [worker for worker in waiting if worker.status == "ready"][: max(limit - len(holding), 0)]
    else:
        waiting = _to_resume(tx, job, waiting)
        holding = [worker for worker in selected if started.get(worker.id) in OPEN_STATES]
        due = waiting[: max(limit - len(holding), 0)]

    selector = selector_of(wanted)
    for worker in due[:_BATCH]:
        jobs.adopt(tx, job.id, _begin(tx, context, wanted, selector, worker).id)
    left = len(waiting) - len(due[:_BATCH])
    if not left:
        unfinished = wanted.action == "drain" and _await_others(tx, job, [w for w in selected if w.id in skipped])
        return unfinished or Done({"workers": len(selected), "skipped": list(skipped.values())})
    if due:
        return Wait(0, "starting child jobs")
    named = ", ".join(f"{worker.spec.url} ({worker.status})" for worker in holding[:_NAMED_IN_NOTE])
    advice = ". Those drained separately count too" if wanted.action == "drain" and skipped else ""
    return Wait(children.POLL_SECS, f"{left} worker(s) wait for one of these to be ready: {named}{advice}")


@sql_step
def confirm_all_drained(tx: Transaction, context: FleetContext) -> Outcome:
    """A drain of all at once says that they are all safe to stop, so it fails if one has been resumed meanwhile."""
    job, wanted = context.job, msgspec.convert(context.job.params["request"], Maintenance)
    if wanted.action != "drain" or wanted.max_unavailable:
        return Skip()
    selected = workers.get_many(tx, job_items.read(tx, job.id, SELECTED, str))
    back = [worker for worker in selected if worker.lifecycle != "drained"]
    failed = [WorkerOutcome(one.id, one.spec.url, "failed", f"it is {one.status} again") for one in back]
    outcomes.decide(tx, job, [*(one for one in outcomes.decided(tx, job) if one.outcome == "skipped"), *failed])
    if failed:
        return Fail(f"{len(failed)} worker(s) are not drained. {failed[0].url}: {failed[0].reason}", "not_drained")
    return Done({"workers": len(selected)})


def _skip_others(tx: Transaction, job: Job, wanted: Maintenance, waiting: list[Worker]) -> dict[str, Skipped]:
    """By id, the workers that someone else had drained. They stay skipped even if that person resumes them."""
    skipped = {one.worker_id: one for one in job_items.read(tx, job.id, SKIPPED, Skipped)}
    actor = job.params["actor"]
    found = skipped_among((worker for worker in waiting if worker.id not in skipped), wanted, actor)
    for one in found:
        skipped[one.worker_id] = one
        message = f"A rolling {wanted.action} left {one.url} alone, since {one.reason}"
        events.record(tx, "worker.skipped", message, actor=actor, worker_id=one.worker_id, job_id=job.id)
    if found:
        job_items.replace(tx, job.id, SKIPPED, list(skipped.values()))
        outcomes.add_decided(tx, job, [one.as_outcome() for one in found])
    return skipped


def _to_resume(tx: Transaction, job: Job, waiting: list[Worker]) -> list[Worker]:
    """The others are recorded as skipped, and stay so even if someone drains them later."""
    leaving, passed = jobs.busy_workers(tx, REMOVE.name), {one.worker_id for one in outcomes.decided(tx, job)}
    due, skipped = [], []
    for worker in (worker for worker in waiting if worker.id not in passed):
        if worker.id in leaving:
            skipped.append(outcomes.skipped(worker, "it is being removed"))
        elif worker.lifecycle in ("active", "pending"):
            skipped.append(outcomes.skipped(worker, f"it is {worker.status}, and not out of service"))
        else:
            due.append(worker)
    outcomes.add_decided(tx, job, skipped)
    return due


def _await_others(tx: Transaction, job: Job, skipped: list[Worker]) -> Outcome | None:
    """A drain that succeeds says that its workers are safe to stop, so it waits for the drains that it left alone."""
    draining = [worker for worker in skipped if worker.lifecycle == "draining"]
    if stuck := next((worker for worker in draining if worker.job_error), None):
        message = f"{stuck.spec.url} was left to its own drain, and is not drained: {stuck.job_error}"
        return Fail(message, "not_drained")
    if draining:
        return Wait(children.POLL_SECS, f"{draining[0].spec.url} is left to its own drain, which has not ended")
    for worker in skipped:
        if worker.is_out_of_service:
            owner = worker.drain_owner or DrainOwner(job.params["actor"])
            workers.update(tx, worker.id, drain_owner=replace(owner, was_skipped=True))
    return None


def _begin(tx: Transaction, context: FleetContext, wanted: Maintenance, selector: Selector, worker: Worker) -> Job:
    actor = context.job.params["actor"]
    if wanted.action == "resume":
        return commands.resume(tx, worker.id, actor).job
    options = DrainOptions(timeout_secs=wanted.timeout_secs, force=wanted.force, reason=wanted.reason)
    return commands.drain(tx, worker.id, options, context.services.drain_timeout_secs, actor, selector).job
