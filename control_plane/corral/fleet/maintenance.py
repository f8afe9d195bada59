"""Draining or resuming many workers as one job, a few at a time."""

import msgspec
from msgspec.structs import replace

from corral.domain.errors import Conflict, InvalidRequest
from corral.domain.jobs import OPEN_STATES, Job
from corral.domain.snapshot import Snapshot
from corral.domain.specs import DrainOptions, Maintenance
from corral.domain.workers import DrainOwner, Selector, Worker
from corral.fleet import children, commands
from corral.fleet.drain_owners import Skipped, selector_of, skipped_among
from corral.jobs import transitions
from corral.jobs.workflow import Done, Fail, Outcome, Step, Wait, Workflow, in_transaction
from corral.store import events, job_families, job_items, jobs, snapshots, workers
from corral.store.database import Transaction
from corral.workflows.definitions import REMOVE
from corral.workflows.services import StepContext

_BATCH = 250
_SELECTED, _SKIPPED = "selected", "skipped"
_NAMED_IN_NOTE = 3


def select(snapshot: Snapshot, wanted: Maintenance) -> list[str]:
    ids = snapshot.select(wanted)
    if not ids:
        raise InvalidRequest("No worker matches the selector", code="no_workers_selected")
    return ids


def start(tx: Transaction, known: Snapshot, wanted: Maintenance, actor: str) -> tuple[Job, list[str]]:
    ids = select(snapshots.load(tx, known), wanted)
    for other in jobs.open_for_workflow(tx, MAINTAIN.name):
        is_alike = other.params["request"]["action"] == wanted.action
        if is_alike and not set(ids).isdisjoint(job_items.read(tx, other.id, _SELECTED, str)):
            message = f"Job {other.id} is already a rolling {wanted.action} of some of these workers"
            raise Conflict(message, code="maintenance_in_progress")
    job = transitions.enqueue(tx, MAINTAIN, None, {"request": msgspec.to_builtins(wanted), "actor": actor})
    job_items.put(tx, job.id, _SELECTED, ids)
    message = f"A rolling {wanted.action} of {len(ids)} worker(s) was started"
    events.record(tx, "fleet.maintenance", message, actor=actor, job_id=job.id)
    return job, ids


@in_transaction
def take_turns(tx: Transaction, context: StepContext) -> Outcome:
    """Start a child job for each selected worker, as the limit on unavailable ones allows."""
    job, wanted = context.job, msgspec.convert(context.job.params["request"], Maintenance)
    if failure := children.failure(tx, job):
        return failure
    selected = workers.get_many(tx, job_items.read(tx, job.id, _SELECTED, str))
    started = job_families.state_by_worker(tx, job.id)
    waiting = [worker for worker in selected if worker.id not in started]
    skipped = _skip_others(tx, job, wanted, waiting)
    waiting = [worker for worker in waiting if worker.id not in skipped]
    limit = wanted.max_unavailable or len(selected)
    if wanted.action == "drain":
        # A worker counts until it is ready again, however it came to be down. Draining one that is down is free.
        holding = [worker for worker in selected if worker.status != "ready"]
        down = [worker for worker in waiting if worker.status != "ready"]
        due = down + [worker for worker in waiting if worker.status == "ready"][: max(limit - len(holding), 0)]
    else:
        leaving = jobs.busy_workers(tx, REMOVE.name)
        waiting = [w for w in waiting if w.is_out_of_service and w.id not in leaving]
        holding = [worker for worker in selected if started.get(worker.id) in OPEN_STATES]
        due = waiting[: max(limit - len(holding), 0)]

    selector = selector_of(wanted)
    for worker in due[:_BATCH]:
        job_families.adopt(tx, job.id, _begin(tx, context, wanted, selector, worker).id)
    left = len(waiting) - len(due[:_BATCH])
    if not left:
        unfinished = wanted.action == "drain" and _await_others(tx, job, [w for w in selected if w.id in skipped])
        return unfinished or Done({"workers": len(selected), "skipped": list(skipped.values())})
    if due:
        return Wait(0, "starting child jobs")
    named = ", ".join(f"{worker.spec.url} ({worker.status})" for worker in holding[:_NAMED_IN_NOTE])
    advice = ". Those drained separately count too" if wanted.action == "drain" and skipped else ""
    return Wait(children.POLL_SECS, f"{left} worker(s) wait for one of these to be ready: {named}{advice}")


def _skip_others(tx: Transaction, job: Job, wanted: Maintenance, waiting: list[Worker]) -> dict[str, Skipped]:
    """By id, all that the job has found to be someone else's. They stay so, also if their owner resumes them."""
    skipped = {one.worker_id: one for one in job_items.read(tx, job.id, _SKIPPED, Skipped)}
    actor = job.params["actor"]
    found = skipped_among((worker for worker in waiting if worker.id not in skipped), wanted, actor)
    for one in found:
        skipped[one.worker_id] = one
        message = f"A rolling {wanted.action} left {one.url} alone, since {one.reason}"
        events.record(tx, "worker.skipped", message, actor=actor, worker_id=one.worker_id, job_id=job.id)
    if found:
        job_items.replace(tx, job.id, _SKIPPED, list(skipped.values()))
    return skipped


def _await_others(tx: Transaction, job: Job, skipped: list[Worker]) -> Outcome | None:
    """A drain that succeeds says that its workers are safe to stop, so it waits for the drains that it left alone."""
    draining = [worker for worker in skipped if worker.lifecycle == "draining"]
    if stuck := next((worker for worker in draining if worker.job_error), None):
        return Fail(f"{stuck.spec.url} was left to its own drain, and is not drained: {stuck.job_error}")
    if draining:
        return Wait(children.POLL_SECS, f"{draining[0].spec.url} is left to its own drain, which has not ended")
    for worker in skipped:
        if worker.is_out_of_service:
            owner = worker.drain_owner or DrainOwner(job.params["actor"])
            workers.update(tx, worker.id, drain_owner=replace(owner, was_skipped=True))
    return None


def _begin(tx: Transaction, context: StepContext, wanted: Maintenance, selector: Selector, worker: Worker) -> Job:
    actor = context.job.params["actor"]
    if wanted.action == "resume":
        return commands.resume(tx, worker.id, actor).job
    options = DrainOptions(timeout_secs=wanted.timeout_secs, force=wanted.force, reason=wanted.reason)
    return commands.drain(tx, worker.id, options, context.services.drain_timeout_secs, actor, selector).job


MAINTAIN = Workflow(
    "maintain",
    "Drain or resume the selected workers, a few at a time.",
    (Step(take_turns), Step(children.await_children, after=("take_turns",))),
    on_retry=children.retry_failed,
)
