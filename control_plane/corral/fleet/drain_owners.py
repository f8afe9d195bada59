"""Which drained workers a bulk job may touch, and which someone else took out of service."""

import hashlib
from collections.abc import Iterable

from msgspec import Struct

from corral.domain.specs import Maintenance
from corral.domain.workers import DrainOwner, Selector, Worker


class Skipped(Struct):
    worker_id: str
    url: str
    reason: str


def selector_of(wanted: Maintenance) -> Selector:
    ids = wanted.worker_ids
    digest = None if ids is None else hashlib.sha256("\n".join(sorted(set(ids))).encode()).hexdigest()
    return Selector(wanted.pool, wanted.labels, digest)


def skipped_among(workers: Iterable[Worker], wanted: Maintenance, actor: str) -> list[Skipped]:
    selector = selector_of(wanted)
    others = (w for w in workers if w.is_out_of_service and not _may_touch(w, wanted, selector, actor))
    return [Skipped(worker.id, worker.spec.url, _explain(worker)) for worker in others]


def is_held_by_name(worker: Worker) -> bool:
    """Whether it was drained by itself, with a reason."""
    return bool(
        worker.is_out_of_service and worker.drain_reason and not (worker.drain_owner and worker.drain_owner.selector)
    )


def _may_touch(worker: Worker, wanted: Maintenance, selector: Selector, actor: str) -> bool:
    # A drain from before owners were recorded has none.
    owner = worker.drain_owner or DrainOwner(actor)
    if owner.selector == selector:
        # A colleague may finish the job. But one who drains the same workers has a job of their own.
        is_own_job = bool(worker.drain_reason) if wanted.action == "drain" else owner.was_skipped
        return owner.actor == actor or not is_own_job
    if wanted.action == "drain" or owner.was_skipped:
        return False
    if wanted.worker_ids is not None or (owner.selector and _includes(owner.selector, selector)):
        return True
    return owner.actor == actor and not worker.drain_reason


def _includes(wide: Selector, narrow: Selector) -> bool:
    return not wide.ids_digest and wide.pool in (None, narrow.pool) and wide.labels.items() <= narrow.labels.items()


def _explain(worker: Worker) -> str:
    by = f" by {worker.drain_owner.actor}" if worker.drain_owner else ""
    return f"it was drained separately{by}" + (f": {worker.drain_reason}" if worker.drain_reason else "")
