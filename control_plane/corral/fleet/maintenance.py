"""Draining or resuming many workers as one job, and which of them the job must leave alone."""

import hashlib
from collections.abc import Iterable

import msgspec
from msgspec import Struct

from corral.domain.errors import Conflict, InvalidRequest
from corral.domain.jobs import Job
from corral.domain.outcomes import WorkerOutcome
from corral.domain.snapshot import Snapshot
from corral.domain.specs import Maintenance, WorkerSelection
from corral.domain.workers import DrainOwner, Selector, Worker
from corral.fleet import outcomes
from corral.jobs import transitions
from corral.store import events, job_items, jobs, snapshots
from corral.store.database import Transaction
from corral.workflows.definitions import MAINTAIN

#: A bulk job's work lists: the ids of its workers, and those of them that it has left alone.
SELECTED, SKIPPED = "selected", "skipped"


class Skipped(Struct):
    worker_id: str
    url: str
    reason: str

    def as_outcome(self) -> WorkerOutcome:
        return WorkerOutcome(self.worker_id, self.url, "skipped", self.reason)


def select(snapshot: Snapshot, wanted: WorkerSelection) -> list[str]:
    ids = snapshot.select(wanted)
    if not ids:
        raise InvalidRequest("No worker matches the selector", code="no_workers_selected")
    return ids


def start(tx: Transaction, known: Snapshot, wanted: Maintenance, actor: str) -> tuple[Job, list[str]]:
    snapshot = snapshots.load(tx, known)
    ids = select(snapshot, wanted)
    for other in jobs.open_for_workflow(tx, MAINTAIN.name):
        is_alike = other.params["request"]["action"] == wanted.action
        if is_alike and not set(ids).isdisjoint(job_items.read(tx, other.id, SELECTED, str)):
            message = f"Job {other.id} is already a rolling {wanted.action} of some of these workers"
            raise Conflict(message, code="maintenance_in_progress")
    job = transitions.enqueue(tx, MAINTAIN, None, {"request": msgspec.to_builtins(wanted), "actor": actor})
    store_selection(tx, job, snapshot, ids)
    message = f"A rolling {wanted.action} of {len(ids)} worker(s) was started"
    events.record(tx, "fleet.maintenance", message, actor=actor, job_id=job.id)
    return job, ids


def store_selection(tx: Transaction, job: Job, snapshot: Snapshot, ids: list[str]) -> None:
    job_items.put(tx, job.id, SELECTED, ids)
    outcomes.plan(tx, job, ((worker_id, snapshot.workers[worker_id].spec.url) for worker_id in ids))


def selector_of(wanted: Maintenance) -> Selector:
    ids = wanted.worker_ids
    digest = None if ids is None else hashlib.sha256("\n".join(sorted(set(ids))).encode()).hexdigest()
    return Selector(wanted.pool, wanted.labels, digest)


def skipped_among(workers: Iterable[Worker], wanted: Maintenance, actor: str) -> list[Skipped]:
    selector = selector_of(wanted)
    others = (w for w in workers if w.is_out_of_service and not _may_touch(w, wanted, selector, actor))
    return [Skipped(worker.id, worker.spec.url, explain_drain(worker)) for worker in others]


def is_held_by_name(worker: Worker) -> bool:
    """Whether it was drained individually, with a reason."""
    return bool(
        worker.is_out_of_service and worker.drain_reason and not (worker.drain_owner and worker.drain_owner.selector)
    )


def _may_touch(worker: Worker, wanted: Maintenance, selector: Selector, actor: str) -> bool:
    # A drain from before owners were recorded has none.
    owner = worker.drain_owner or DrainOwner(actor)
    if owner.selector == selector:
        # Another operator may finish the same maintenance, but may not take over a drain that has its own reason.
        is_reserved = bool(worker.drain_reason) if wanted.action == "drain" else owner.was_skipped
        return owner.actor == actor or not is_reserved
    if wanted.action == "drain" or owner.was_skipped:
        return False
    if wanted.worker_ids is not None or (owner.selector and _includes(owner.selector, selector)):
        return True
    return owner.actor == actor and not worker.drain_reason


def _includes(wide: Selector, narrow: Selector) -> bool:
    return not wide.ids_digest and wide.pool in (None, narrow.pool) and wide.labels.items() <= narrow.labels.items()


def explain_drain(worker: Worker) -> str:
    by = f" by {worker.drain_owner.actor}" if worker.drain_owner else ""
    return f"it was drained separately{by}" + (f": {worker.drain_reason}" if worker.drain_reason else "")
