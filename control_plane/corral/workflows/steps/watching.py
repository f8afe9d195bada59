"""The step that compares a worker's real errors and latency with its peers' for a time."""

from msgspec import Struct, field

from corral.checks.partners import ready_peers
from corral.domain.declarations import Watch
from corral.domain.traffic_totals import Totals
from corral.domain.workers import Activity, Worker
from corral.jobs.workflow import Done, Effect, Fail, Outcome, Wait
from corral.store import job_items, routers
from corral.store.database import Transaction
from corral.workflows.steps.checking import first_failure, run_checks, summarize
from corral.workflows.steps.declared import REMOVED, Declared, declared

_POLL_SECS = 1.0
_MAX_PEERS = 16
# Below this, a ratio of two times says more about noise than about the worker.
_MIN_SLOW_SECS = 0.25
_STATE, _CHECKING = "watch", "checks_stand_in"


class Watched(Struct):
    try_id: str
    began_at: float
    peer_ids: list[str]
    #: Each router's last report on each of the workers. Sums are kept as it goes, since a router may leave.
    reports: dict[str, Activity] | None = None
    own: Totals = field(default_factory=Totals)
    peers: Totals = field(default_factory=Totals)


@declared("watch")
async def watch(attempt: Declared) -> Outcome | Effect:
    """Compare its real errors and latency with its peers' for a time."""
    if (worker := attempt.worker) is None:
        return REMOVED
    if worker.status != "ready" or worker.failing_check:
        cause = f": {worker.last_error}" if worker.last_error else ""
        return Fail(f"the worker is {worker.status}{cause}", "watch_failed", can_retry=True)
    if attempt.record.code == _CHECKING:
        return await _let_checks_stand_in(attempt, worker)
    return lambda tx: _observe(tx, attempt, worker)


def _observe(tx: Transaction, attempt: Declared, worker: Worker) -> Outcome:
    limits: Watch = attempt.step.options
    watched = next((w for w in job_items.read(tx, attempt.job.id, _STATE, Watched) if w.try_id == attempt.try_id), None)
    if watched is None:
        snapshot = attempt.services.feed.snapshot
        peers = {peer.id: None for model in worker.model_ids for peer in ready_peers(worker, model, snapshot)}
        watched = Watched(attempt.try_id, tx.now, list(peers)[:_MAX_PEERS])
    reports = dict(watched.reports or {})
    for (worker_id, router_id), traffic in routers.traffic_of(tx, [worker.id, *watched.peer_ids]).items():
        key = f"{worker_id} {router_id}"
        if watched.reports is not None:
            totals = watched.own if worker_id == worker.id else watched.peers
            totals.add(reports.get(key, Activity()), traffic.activity)
        reports[key] = traffic.activity
    watched.reports = reports
    job_items.replace(tx, attempt.job.id, _STATE, [watched])
    if (left := watched.began_at + limits.secs - tx.now) > 0:
        return Wait(min(left, _POLL_SECS), f"watching its traffic for {limits.secs:g} s", "watching")
    if not routers.have_reported_since(tx, watched.began_at + limits.secs):
        return Wait(_POLL_SECS, "waiting for the routers to report its last requests", "watching")
    return _judge(watched.own, watched.peers, limits)


def _judge(own: Totals, peers: Totals, limits: Watch) -> Outcome:
    if own.error_rate > peers.error_rate + limits.max_error_rate:
        reason = f"it failed {own.faults} of {own.requests} requests, and its peers {peers.faults} of {peers.requests}"
        return Fail(reason, "watch_failed", can_retry=True)
    if own.requests < limits.min_requests:
        return Wait(0, f"it had only {own.requests} requests, so its checks stand in", _CHECKING)
    if peers.responses and own.mean_wait_secs > max(limits.max_latency_ratio * peers.mean_wait_secs, _MIN_SLOW_SECS):
        reason = f"its answers took {own.mean_wait_secs:.2f} s to begin, and its peers' {peers.mean_wait_secs:.2f} s"
        return Fail(reason, "watch_failed", can_retry=True)
    return Done({name: totals.shown for name, totals in (("worker", own), ("peers", peers))})


async def _let_checks_stand_in(attempt: Declared, worker: Worker) -> Outcome:
    results = await run_checks(attempt.services, worker)
    if failure := first_failure(results):
        return failure
    if any(result.outcome == "passed" for result in results):
        return Done(summarize(results))
    least = attempt.step.options.min_requests
    reason = (
        f"it had fewer than {least} requests, and no check passed in their place. To accept that, set min_requests: 0"
    )
    return Fail(reason, "too_little_traffic", can_retry=True)
