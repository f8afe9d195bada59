"""Recording what checks have found: taking a worker out, leaving it in with a warning, and putting it back."""

from typing import Literal

from corral.domain.checks import CheckFailure, FailingCheck
from corral.domain.snapshot import Snapshot
from corral.domain.workers import Worker
from corral.store import events, snapshots, workers
from corral.store.database import Transaction

#: How many of a model's workers may be out because of their checks.
Limit = Literal["half", "all_but_one", "all"]
_TOGETHER_SECS = 60.0


def take_out(tx: Transaction, known: Snapshot, checked: Worker, failure: CheckFailure, limit: Limit) -> bool:
    """False if the limit forbids it."""
    if (worker := _unchanged(tx, checked)) is None:
        return True
    if limit != "all" and not _can_spare(snapshots.load(tx, known), worker, limit):
        return False
    workers.update(tx, worker.id, failing_check=FailingCheck(failure, tx.now, is_quarantined=True))
    events.record(tx, "worker.quarantined", f"{worker.spec.url} is quarantined: {failure.reason}", worker_id=worker.id)
    return True


def keep_out(tx: Transaction, checked: Worker, failure: CheckFailure) -> None:
    """It has failed again, perhaps in another way."""
    worker = _unchanged(tx, checked)
    if worker and (before := worker.quarantine) and not _is_alike(before.failure, failure):
        workers.update(tx, worker.id, failing_check=FailingCheck(failure, before.since, is_quarantined=True))


def leave_in(
    tx: Transaction, known: Snapshot, checked: Worker, failure: CheckFailure, *, is_check_suspected: bool
) -> None:
    worker = _unchanged(tx, checked)
    if worker is None or (worker.failing_check and _is_alike(worker.failing_check.failure, failure)):
        return
    is_news = not _failing_in_service(snapshots.load(tx, known), failure)
    workers.update(tx, worker.id, failing_check=FailingCheck(failure, tx.now, is_quarantined=False))
    if not is_check_suspected:
        message = f"{worker.spec.url} stays in service, since too few would be left, though {failure.reason}"
        events.record(tx, "worker.check_failed", message, worker_id=worker.id)
    elif is_news and failure.code == "no_majority":
        message = (
            f"The workers of {failure.model} disagree with no majority, so they stay in service. On {worker.spec.url}, "
        )
        events.record(tx, "check.suspected", message + failure.reason, worker_id=worker.id)
    elif is_news:
        _release_those_that_failed_first(tx, snapshots.load(tx, known), failure)
        message = (
            f"No worker of {failure.model} is known to pass the check {failure.check!r}, so the check may be wrong, "
            f"and they stay in service. On {worker.spec.url}, {failure.reason}"
        )
        events.record(tx, "check.suspected", message, worker_id=worker.id)


def clear(tx: Transaction, known: Snapshot, checked: Worker) -> None:
    """It has passed, or no longer has the check."""
    if (worker := _unchanged(tx, checked)) is None or (failing := worker.failing_check) is None:
        return
    is_last = _failing_in_service(snapshots.load(tx, known), failing.failure) == [worker.id]
    workers.update(tx, worker.id, failing_check=None)
    check = f"the check {failing.failure.check!r}"
    if failing.is_quarantined:
        message = f"{worker.spec.url} is released from quarantine: it no longer fails {check}"
        events.record(tx, "worker.released", message, worker_id=worker.id)
    elif is_last:
        events.record(tx, "check.recovered", f"No ready worker of {failing.failure.model} fails {check} any longer")


def _release_those_that_failed_first(tx: Transaction, snapshot: Snapshot, failure: CheckFailure) -> None:
    """A cause that all the workers share may reach them a little apart."""
    for worker in snapshot.models[failure.model].workers if failure.code != "timeout" else ():
        if (out := worker.quarantine) and _is_alike(out.failure, failure) and tx.now - out.since < _TOGETHER_SECS:
            workers.update(tx, worker.id, failing_check=FailingCheck(out.failure, out.since, is_quarantined=False))
            message = (
                f"{worker.spec.url} is released from quarantine: its peers now fail the check {failure.check!r} too"
            )
            events.record(tx, "worker.released", message, worker_id=worker.id)


def _unchanged(tx: Transaction, checked: Worker) -> Worker | None:
    """None if a command has outdated the check."""
    worker = workers.get(tx, checked.id)
    return worker if worker and worker.lifecycle == "active" and worker.generation == checked.generation else None


def _is_alike(one: CheckFailure, other: CheckFailure) -> bool:
    return (one.model, one.check, one.code) == (other.model, other.check, other.code)


def _can_spare(snapshot: Snapshot, worker: Worker, limit: Limit) -> bool:
    for model_id in worker.model_ids:
        same_role = (w for w in snapshot.models[model_id].workers if w.spec.worker_type == worker.spec.worker_type)
        others = [other for other in same_role if other.id != worker.id and other.lifecycle == "active"]
        left = sum(other.status == "ready" for other in others)
        if not left or (limit == "half" and 2 * left < len(others) + 1):
            return False
    return True


def _failing_in_service(snapshot: Snapshot, failure: CheckFailure) -> list[str]:
    members = snapshot.models[failure.model].workers if failure.model in snapshot.models else ()
    return [w.id for w in members if not w.quarantine and w.fails(failure.model, failure.check)]
