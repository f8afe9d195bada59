"""The steps that take a worker out of service. The command has already marked it as draining."""

import msgspec

from corral.domain.jobs import Job
from corral.domain.routers import Holdout
from corral.domain.specs import DrainOptions
from corral.jobs.workflow import Done, Fail, Outcome, Wait, in_transaction
from corral.store import events, routers, workers
from corral.store.database import Transaction
from corral.workflows.services import StepContext

# The proof wakes the job. Polling only keeps its note fresh, and notices deadlines and silence.
_POLL_SECS = 1.0
_SECOND_LOOK_SECS = 3.0
_SECOND_LOOK = "one last look: "
_STAYS = "The worker stays draining, and becomes drained once every router reports that it is idle"


def is_forced(job: Job) -> bool:
    return msgspec.convert(job.params, DrainOptions).force


@in_transaction
def await_requests(tx: Transaction, context: StepContext) -> Outcome:
    """Let running requests finish, until the deadline."""
    holdouts = _holdouts(tx, context)
    if holdouts is None:
        return Done({"in_flight": 0})
    timeout = msgspec.convert(context.job.params, DrainOptions).timeout_secs or 0
    left = (context.job.steps["await_requests"].started_at or tx.now) + timeout - tx.now
    in_flight = sum(holdout.in_flight for holdout in holdouts)
    if left > 0 and not (_any_silent(holdouts) and not is_forced(context.job)):
        return Wait(min(left, _POLL_SECS), _describe(holdouts))
    # With nothing known to be running, a router's confirmation is a moment away: the last step waits for it.
    if is_forced(context.job) or not (in_flight or _any_silent(holdouts)):
        return Done({"in_flight": in_flight})
    if _is_recovering(tx):
        return Wait(_POLL_SECS, _describe(holdouts))
    if left > 0:
        return _no_proof(context, "await_requests", holdouts)
    return Fail(f"the deadline of {timeout:g} s passed: {_describe(holdouts)}. {_STAYS}")


@in_transaction
def cut_requests(tx: Transaction, context: StepContext) -> Outcome:
    """Tell routers to end what is still running."""
    needed = _holdouts(tx, context) is not None
    if needed:
        workers.update(tx, context.worker.id, cut=True)
    return Done({"cut": needed})


@in_transaction
def confirm_drained(tx: Transaction, context: StepContext) -> Outcome:
    """Wait for every router's word that it knows of the drain and has nothing in flight."""
    holdouts = _holdouts(tx, context)
    if holdouts is None:
        return Done({"revision": context.worker.drain_revision})
    waited = tx.now - (context.job.steps["confirm_drained"].started_at or tx.now)
    if (_any_silent(holdouts) or waited > routers.LEASE_SECS) and not _is_recovering(tx):
        return _no_proof(context, "confirm_drained", holdouts)
    return Wait(_POLL_SECS, _describe(holdouts))


@in_transaction
def delete_worker(tx: Transaction, context: StepContext) -> Outcome:
    """Forget the worker. Its jobs and events stay."""
    worker = context.worker
    if (holdouts := _holdouts(tx, context)) is not None:  # a router has come back since the proof
        return Wait(_POLL_SECS, _describe(holdouts))
    workers.delete(tx, worker.id)
    events.record(tx, "worker.removed", f"{worker.spec.url} was removed", worker_id=worker.id, job_id=context.job.id)
    return Done()


def _no_proof(context: StepContext, step: str, holdouts: list[Holdout]) -> Outcome:
    """Not at first sight: after a stall of the database, every router looks silent until its next report."""
    if (context.job.steps[step].note or "").startswith(_SECOND_LOOK):
        return Fail(f"no proof: {_describe(holdouts)}. {_STAYS}")
    return Wait(_SECOND_LOOK_SECS, _SECOND_LOOK + _describe(holdouts))


def _holdouts(tx: Transaction, context: StepContext) -> list[Holdout] | None:
    """None once the worker is drained. Empty while it waits only for a hold on all drains."""
    routers.settle_drains(tx)
    worker = workers.require(tx, context.worker.id)
    return None if worker.lifecycle == "drained" else routers.holdouts(tx, worker)


def _is_recovering(tx: Transaction) -> bool:
    """After an outage, what routers last reported is no reason to fail until they have had time to reconnect."""
    return tx.secs_since_outage < routers.LEASE_SECS or routers.drains_are_held(tx)


def _any_silent(holdouts: list[Holdout]) -> bool:
    return any(holdout.silent for holdout in holdouts)


def _describe(holdouts: list[Holdout]) -> str:
    return "; ".join(map(str, holdouts)) or "routers that the database may have lost are given time to join again"
