"""The step that runs a declared workflow on the selected workers, a few at a time."""

import msgspec

from corral.domain.declarations import RunRequest
from corral.domain.errors import Conflict
from corral.domain.jobs import OPEN_STATES, Definition, Job, JobState
from corral.domain.workers import Worker
from corral.fleet import commands, outcomes, runs
from corral.fleet.maintenance import SELECTED, SKIPPED, Skipped, explain_drain
from corral.jobs import transitions
from corral.jobs.workflow import Done, Fail, Outcome, Wait
from corral.store import events, job_items, jobs, snapshots
from corral.store.database import Transaction
from corral.workflows.definitions import WORKFLOWS
from corral.workflows.steps.base import FleetContext, sql_step
from corral.workflows.steps.children import POLL_SECS

_BATCH = 250
_NAMED_IN_NOTE = 3


@sql_step
def roll(tx: Transaction, context: FleetContext) -> Outcome:
    """Start a child job for each selected worker, as `max_unavailable` allows, and stop at the first that fails."""
    job, run = context.job, msgspec.convert(context.job.params["request"], RunRequest)
    (definition,) = job_items.read(tx, job.id, runs.DEFINITION, Definition)
    fleet = snapshots.load(tx, context.services.feed.snapshot).workers
    selected = [fleet[worker_id] for worker_id in job_items.read(tx, job.id, SELECTED, str) if worker_id in fleet]
    retrying = _children_to_retry(tx, job, {worker.id: worker for worker in selected})
    started = {name: state for name, state in jobs.child_states(tx, job.id).items() if name not in retrying}
    unstarted = [worker for worker in selected if worker.id not in started]
    skipped = _skip_held(tx, job, runs.skipped_among([w for w in unstarted if w.id not in retrying], run, definition))
    waiting = [worker for worker in unstarted if worker.id not in skipped]
    running = sum(state in OPEN_STATES for state in started.values())
    done = sum(state == "succeeded" for state in started.values())
    has_stopped = running + done < len(started) or jobs.has_failing_child(tx, job.id)

    holding = [] if has_stopped else _unavailable(selected, started, skipped, run, definition)
    limit = run.max_unavailable or 1
    down = [worker for worker in waiting if worker.status != "ready"] if holding else []
    # A worker that is already down takes no further slot.
    due = down + [w for w in waiting if w.status == "ready" or not holding][: max(limit - len(holding), 0)]
    due = [] if has_stopped else due[: min(max(limit - running, 0), _BATCH)]
    if busy := next(filter(None, (_rival_job(tx, job, worker, definition) for worker in due)), None):
        return Wait(POLL_SECS, f"{busy.worker_url} is in the job {busy.id}, of {busy.workflow}")
    for worker in due:
        if worker.id not in retrying or not _retry_child(tx, job, retrying[worker.id]):
            params = {"params": run.params, "actor": job.params["actor"]}
            if run.worker_ids is not None and runs.is_held(worker, job.workflow):
                params["taken_drain"] = runs.drain_identity(worker)
            jobs.adopt(tx, job.id, commands.enqueue(tx, job.workflow, definition, worker, params).id)

    if running or due:
        open_jobs, _ = jobs.page(tx, parent_id=job.id, state="waiting", limit=1)
        example = "".join(f"; {child.worker_url}: {child.waiting_for}" for child in open_jobs)
        return Wait(POLL_SECS, f"{done} of {len(started) + len(waiting)} workers are done{example}")
    if has_stopped:
        return _failure(tx, job, done, len(waiting))
    if waiting:
        named = ", ".join(f"{worker.spec.url} ({worker.status})" for worker in holding[:_NAMED_IN_NOTE])
        return Wait(POLL_SECS, f"{len(waiting)} worker(s) wait for one of these to be ready: {named}")
    return Done({"workers": done, "skipped": list(skipped.values())})


def _children_to_retry(tx: Transaction, job: Job, selected: dict[str, Worker]) -> dict[str, Job]:
    """By worker id. Each waits for a slot, as a worker that has not begun does."""
    listed = job_items.read(tx, job.id, runs.TO_RETRY, str)
    waiting = {}
    for child in filter(None, (jobs.find(tx, child_id) for child_id in listed)):
        if child.is_open or child.state == "succeeded":  # someone has retried it by itself
            continue
        if (worker := selected.get(child.worker_id or "")) is None:
            _retry_child(tx, job, child)  # only the steps after a removal can be left
        elif runs.changes_service(child.definition) and runs.is_held_against(child, worker):
            jobs.adopt(tx, None, child.id)  # someone has taken the worker over, so the run goes past it
            _skip_held(tx, job, [Skipped(worker.id, worker.spec.url, explain_drain(worker))])
        else:
            waiting[worker.id] = child
    if len(waiting) < len(listed):
        job_items.replace(tx, job.id, runs.TO_RETRY, [child.id for child in waiting.values()])
    return waiting


def _retry_child(tx: Transaction, job: Job, child: Job) -> bool:
    """False if it is out of date. It then leaves the run."""
    left = [one for one in job_items.read(tx, job.id, runs.TO_RETRY, str) if one != child.id]
    job_items.replace(tx, job.id, runs.TO_RETRY, left)
    try:
        transitions.retry(tx, runs.DECLARED, child, events.SYSTEM)
    except Conflict:
        jobs.adopt(tx, None, child.id)
        return False
    return True


def _unavailable(
    selected: list[Worker],
    started: dict[str, JobState],
    skipped: dict[str, Skipped],
    run: RunRequest,
    steps: Definition,
) -> list[Worker]:
    """Those that count against the limit, for a workflow that takes workers out."""
    kinds = {step.kind for step in steps.steps}
    if kinds.isdisjoint(("drain", "remove")):
        return []
    out = [worker for worker in selected if worker.status != "ready" or started.get(worker.id) in OPEN_STATES]
    if run.max_unavailable is not None:
        return out
    # With no limit given, those that are meant to stay out hold nobody up.
    left_out = set() if "resume" in kinds else {name for name, state in started.items() if state == "succeeded"}
    return [worker for worker in out if worker.id not in skipped and worker.id not in left_out]


def _skip_held(tx: Transaction, job: Job, held: list[Skipped]) -> dict[str, Skipped]:
    """By id. They stay skipped even if they are resumed."""
    skipped = {one.worker_id: one for one in job_items.read(tx, job.id, SKIPPED, Skipped)}
    if new := [one for one in held if one.worker_id not in skipped]:
        for one in new:
            skipped[one.worker_id] = one
            message = f"The workflow {job.workflow} left {one.url} alone, since {one.reason}"
            events.record(
                tx, "worker.skipped", message, actor=job.params["actor"], worker_id=one.worker_id, job_id=job.id
            )
        job_items.replace(tx, job.id, SKIPPED, list(skipped.values()))
        outcomes.add_decided(tx, job, [one.as_outcome() for one in new])
    return skipped


def _rival_job(tx: Transaction, job: Job, worker: Worker, definition: Definition) -> Job | None:
    """A run that was cancelled, or retried, may still be at work on the worker."""
    for other in jobs.open_for_worker(tx, worker.id):
        both_change_it = runs.changes_service(definition) and runs.changes_service(other.definition)
        if other.workflow == job.workflow or (both_change_it and other.workflow not in WORKFLOWS):
            return other
    return None


def _failure(tx: Transaction, job: Job, done: int, not_reached: int) -> Fail:
    states: tuple[JobState, ...] = ("failed", "cancelled")
    stopped = [
        child for state in states for child in jobs.page(tx, parent_id=job.id, state=state, limit=_NAMED_IN_NOTE)[0]
    ]
    causes = "; ".join(f"{child.worker_url} ({child.state}): {child.error}" for child in stopped)
    return Fail(f"stopped with {done} worker(s) done and {not_reached} not reached, at {causes}", "child_failed")
