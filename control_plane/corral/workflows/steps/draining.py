"""The steps that take a worker out of service. The command has already marked it as draining."""

import msgspec

from corral.domain.routers import BlockingRouter
from corral.domain.specs import DrainOptions
from corral.domain.words import describe_cut
from corral.jobs.workflow import Done, Fail, Outcome, Wait
from corral.store import events, routers, workers
from corral.store.database import Transaction
from corral.workflows.steps.base import WorkerContext, sql_step

# The proof wakes the job. Polling only keeps its note fresh, and notices deadlines and silence.
_POLL_SECS = 1.0
_SECOND_LOOK_SECS = 3.0
_STAYS = "The worker stays draining, and becomes drained once every router reports that it is idle"


@sql_step
def await_requests(tx: Transaction, context: WorkerContext) -> Outcome:
    """Let running requests finish, until the deadline."""
    blocking = _blocking_routers(tx, context)
    if blocking is None:
        return Done({"in_flight": 0})
    options = msgspec.convert(context.job.params, DrainOptions)
    timeout, is_silent = options.timeout_secs or 0, _any_silent(blocking)
    left = (context.record.started_at or tx.now) + timeout - tx.now
    if left > 0 and (options.force or not is_silent):
        return Wait(min(left, _POLL_SECS), _describe(tx, blocking))
    # The last step waits out a hold on all drains.
    if options.force or not blocking:
        return Done({"in_flight": sum(router.in_flight for router in blocking)})
    if _is_recovering(tx):
        return Wait(_POLL_SECS, _describe(tx, blocking))
    # A report from before the drain does not tell whether the deadline was met.
    if not is_silent and any(router.has_seen_drain and router.in_flight for router in blocking):
        reason = f"the deadline of {timeout:g} s passed: {_describe(tx, blocking)}. {_STAYS}"
        return Fail(reason, "drain_deadline_passed")
    if is_silent or -left > routers.LEASE_SECS:
        return _no_proof(tx, context, blocking)
    return Wait(_POLL_SECS, _describe(tx, blocking))


@sql_step
def cut_requests(tx: Transaction, context: WorkerContext) -> Outcome:
    """Tell routers to end what is still running."""
    needed = _blocking_routers(tx, context) is not None
    if needed:
        workers.update(tx, context.subject.id, cut=True)
    return Done({"cut": needed})


@sql_step
def confirm_drained(tx: Transaction, context: WorkerContext) -> Outcome:
    """Wait for every router to report that it knows of the drain and has nothing in flight."""
    blocking = _blocking_routers(tx, context)
    if blocking is None:
        has_cut = context.job.steps["cut_requests"].output == {"cut": True}
        cut = workers.require(tx, context.subject.id).requests_cut if has_cut else 0
        return Done({"revision": context.subject.drain_revision, "requests_cut": cut})
    waited = tx.now - (context.record.started_at or tx.now)
    if (_any_silent(blocking) or waited > routers.LEASE_SECS) and not _is_recovering(tx):
        return _no_proof(tx, context, blocking)
    return Wait(_POLL_SECS, _describe(tx, blocking))


@sql_step
def delete_worker(tx: Transaction, context: WorkerContext) -> Outcome:
    """Forget the worker. Its jobs and events stay."""
    worker = context.subject
    if (blocking := _blocking_routers(tx, context)) is not None:  # a router has come back since the proof
        return Wait(_POLL_SECS, _describe(tx, blocking))
    cut = workers.require(tx, worker.id).requests_cut
    workers.delete(tx, worker.id)
    message = f"{worker.spec.url} was removed" + (f". {describe_cut(cut)}" if cut else "")
    events.record(tx, "worker.removed", message, worker_id=worker.id, job_id=context.job.id)
    return Done({"requests_cut": cut} if cut else None)


def _no_proof(tx: Transaction, context: WorkerContext, blocking: list[BlockingRouter]) -> Outcome:
    """Fail only on a second look: after a stall of the database, every router seems silent until its next report."""
    if context.record.code != "second_look":
        return Wait(_SECOND_LOOK_SECS, f"one last look: {_describe(tx, blocking)}", "second_look")
    code = "router_silent" if _any_silent(blocking) else "drain_unconfirmed"
    return Fail(f"no proof: {_describe(tx, blocking)}. {_STAYS}", code)


def _blocking_routers(tx: Transaction, context: WorkerContext) -> list[BlockingRouter] | None:
    """None once the worker is drained. Empty if only a hold on all drains is left to wait for."""
    routers.settle_drains(tx)
    worker = workers.require(tx, context.subject.id)
    return None if worker.lifecycle == "drained" else routers.blocking(tx, worker)


def _is_recovering(tx: Transaction) -> bool:
    """After an outage, routers get time to reconnect before their old reports can fail a drain."""
    return tx.secs_since_outage < routers.LEASE_SECS or routers.drains_are_held(tx)


def _any_silent(blocking: list[BlockingRouter]) -> bool:
    return any(router.silent for router in blocking)


def _describe(tx: Transaction, blocking: list[BlockingRouter]) -> str:
    described = "; ".join(router.describe(tx.now) for router in blocking)
    return described or "routers that the database may have lost are given time to join again"
