"""The overview's "Needs attention" list, most severe first."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from corral.admin.ui.context import url
from corral.admin.ui.fleet_view import FleetView, WorkerRow
from corral.admin.ui.templating import duration, plural
from corral.controllers.health import Prober
from corral.domain.jobs import Job
from corral.domain.snapshot import Snapshot
from corral.domain.usage import SLOT_SECS
from corral.domain.words import describe_cut, gist
from corral.domain.workers import Worker
from corral.fleet import approvals
from corral.store import declarations, deployments, discovery, events, jobs, leases, queues, routers, usage
from corral.store.database import Transaction
from corral.workflows.definitions import APPLY, MAINTAIN, WORKFLOWS

Severity = Literal["bad", "warn", "info"]

_SEVERITIES = get_args(Severity)
_EXPIRY_NOTICE_SECS = 7 * 86_400
_FAILURE_NOTICE_SECS = 86_400
# More workers or pods than this with the same condition share one alert.
_MAX_UNGROUPED = 3
_MIN_FAILED_REQUESTS, _MIN_FAILED_SHARE, _FAILED_REQUESTS_SECS = 3, 0.02, 60
_MIN_REFUSED_REQUESTS, _MIN_REFUSED_SHARE = 10, 0.9
_LOST_ROUTER_NOTICE_SECS = 900


@dataclass(frozen=True)
class Alert:
    severity: Severity
    title: str
    detail: str
    link: str
    #: Those of the workers that it is about.
    models: Sequence[str] = ()


@dataclass(frozen=True)
class _Condition:
    severity: Severity
    singular: str
    plural: str
    status_filter: str


_CONDITIONS = {
    "failed": _Condition("bad", "could not be registered", "could not be registered", "failed"),
    "not_ready": _Condition("bad", "is not ready", "are not ready", "not_ready"),
    "quarantined": _Condition("bad", "is quarantined", "are quarantined", "not_ready"),
    "failing_check": _Condition(
        "bad", "fails a check, and is still in service", "fail a check, and are still in service", "ready"
    ),
    "circuit": _Condition("bad", "is failing its requests", "are failing their requests", "failing"),
    "stalled": _Condition("bad", "seems to hang", "seem to hang", "ready"),
    "errors": _Condition("warn", "is failing some requests", "are failing some requests", "ready"),
    "pending": _Condition("warn", "is waiting for its engine", "are waiting for their engines", "pending"),
    "stuck": _Condition("warn", "has not finished draining", "have not finished draining", "draining"),
    "update": _Condition("warn", "could not be updated", "could not be updated", "ready"),
    "draining": _Condition("info", "is draining", "are draining", "draining"),
    "drained": _Condition("info", "is drained and safe to stop", "are drained and safe to stop", "drained"),
}


def find(tx: Transaction, view: FleetView, *, with_keys: bool) -> list[Alert]:
    snapshot, awaiting = view.snapshot, approvals.awaiting(tx)
    # A pending worker that waits for a person is not waiting for its engine.
    gated = {job.worker_id for job in awaiting}
    # A replica is registered before its engine listens, and its deployment reports a start that fails.
    gated |= {worker.id for worker in snapshot.workers.values() if worker.replica_of}
    rows = [row for row in view.rows.values() if not (row.worker.id in gated and row.state == "pending")]
    found = [*_processes(tx), *_discovery(tx), *_deployments(tx, snapshot), *_models(view), *_workers(rows)]
    found += [
        *_requests(tx),
        *_jobs(tx),
        *_routes(snapshot),
        *_queues(tx, snapshot),
        *_approvals(awaiting),
        *_notifications(tx),
    ]
    found += _keys(snapshot, tx.now) if with_keys else ()
    return sorted(found, key=lambda alert: _SEVERITIES.index(alert.severity))


def _processes(tx: Transaction) -> Iterator[Alert]:
    known = routers.leases(tx)
    if not known:
        yield Alert("bad", "No router is running", "Start one with corral serve --only router.", "/ui/routers")
    for router in known:
        if router.silent:
            detail = "No drain can finish until it reports again, or is dismissed."
            yield Alert("bad", f"The router at {router.address} has stopped reporting", detail, "/ui/routers")
    for event in events.page(tx, kind="router.lost", limit=_MAX_UNGROUPED)[0]:
        if tx.now - event.at < _LOST_ROUTER_NOTICE_SECS:
            yield Alert("info", "A router was lost in the last 15 minutes", event.message, "/ui/routers")
    if not leases.is_held(tx, Prober.lease):
        detail = "Jobs wait, and health is not probed. Start one with corral serve --only jobs."
        yield Alert("bad", "No job runner is running", detail, "/ui/jobs?state=queued")


def _discovery(tx: Transaction) -> Iterator[Alert]:
    link, problems = url("/ui/events", q="discovery.problem"), discovery.standing_problems(tx)
    of_pods = [problem for problem in problems if problem.scope == "pod"]
    if len(of_pods) > _MAX_UNGROUPED:
        problems = [problem for problem in problems if problem.scope != "pod"]
        example = f"{of_pods[0].title}. {of_pods[0].detail}"
        yield Alert("warn", f"{plural(len(of_pods), 'pod')} are skipped", example, link)
    for problem in problems:
        yield Alert("bad" if problem.scope == "cluster" else "warn", problem.title, problem.detail, link)


def _deployments(tx: Transaction, snapshot: Snapshot) -> Iterator[Alert]:
    for name, deployment in deployments.every(tx).items():
        state, link = deployments.state_of(tx, deployment, snapshot.workers), f"/ui/deployments/{name}"
        detail = gist(state.reason or "")
        if state.status == "failing":
            yield Alert("bad", f"The deployment {name} is failing", detail, link)
        elif deployment.driver_error or not state.has_controller:
            yield Alert("bad", f"The deployment {name} cannot start or stop replicas", detail, link)
        elif deployment.rollback_reason and not deployment.is_removing:
            yield Alert("warn", f"The deployment {name} was rolled back", detail, link)


def _models(view: FleetView) -> Iterator[Alert]:
    for model in view.snapshot.models.values() if view.has_router else ():
        link = url("/ui/model", id=model.id)
        if reason := view.why_not_served(model):
            yield Alert("bad" if model.workers else "info", f"The model {model.id} cannot be served", reason, link)
        elif model.unready_reason and not view.is_idle(model):
            detail = "Its workers have not had enough requests since to show that they have recovered."
            yield Alert("warn", f"The model {model.id} has failed its latest requests", detail, link)


def _routes(snapshot: Snapshot) -> Iterator[Alert]:
    for name in snapshot.routes:
        if not snapshot.find_route(name):
            model = snapshot.aliases.get(name, name)
            detail = f"Requests for {name} go to the model {model}. Rename one of them, or drain that model's workers."
            yield Alert("warn", f"The route {name} is hidden by a model", detail, "/ui/routes")
        elif reason := snapshot.unready_reason(name):
            yield Alert("bad", f"The route {name} cannot be served", reason, "/ui/routes")


def _workers(rows: list[WorkerRow]) -> Iterator[Alert]:
    groups: dict[_Condition, list[tuple[Worker, str]]] = defaultdict(list)
    for row in rows:
        if found := _condition_of(row):
            groups[_CONDITIONS[found[0]]].append((row.worker, found[1]))
    for condition, members in groups.items():
        if len(members) <= _MAX_UNGROUPED:
            for worker, detail in members:
                page = "/drain" if worker.lifecycle in ("draining", "drained") else ""
                link = f"/ui/workers/{worker.id}{page}"
                yield Alert(
                    condition.severity, f"{worker.spec.url} {condition.singular}", detail, link, _models_of([worker])
                )
        else:
            worker, detail = members[0]
            example = f"For example, {worker.spec.url}: {detail}" if detail else ""
            link = url("/ui/workers", status=condition.status_filter, sort="-note")
            title = f"{plural(len(members), 'worker')} {condition.plural}"
            yield Alert(condition.severity, title, example, link, _models_of([worker for worker, _ in members]))


def _models_of(workers: list[Worker]) -> list[str]:
    return sorted({model_id for worker in workers for model_id in worker.model_ids})


def _condition_of(row: WorkerRow) -> tuple[str, str] | None:
    worker, status, error = row.worker, row.worker.status, row.worker.last_error
    if concerns := row.concerns:
        return concerns[0].kind, concerns[0].detail
    if worker.failing_check and not worker.health_error and worker.lifecycle == "active":
        return "quarantined" if worker.quarantine else "failing_check", worker.failing_check.failure.reason
    if error:
        return {"draining": "stuck", "ready": "update"}.get(status, status), error
    if status == "draining":
        return status, f"{plural(row.traffic.in_flight, 'request')} in flight"
    if status == "drained":
        cut = describe_cut(worker.requests_cut) if worker.requests_cut else None
        return status, ". ".join(filter(None, (worker.drain_reason, cut)))
    return None


def _requests(tx: Transaction) -> Iterator[Alert]:
    """Clients' errors count whatever their cause, which may be no worker's fault."""
    slots = usage.since(tx, int(tx.now - _FAILED_REQUESTS_SECS) // SLOT_SECS).values()
    failed, requests = sum(slot.failed for slot in slots), sum(slot.requests for slot in slots)
    if failed >= max(_MIN_FAILED_REQUESTS, requests * _MIN_FAILED_SHARE):
        title = f"{plural(failed, 'request')} failed in the last minute"
        yield Alert("warn", title, f"{plural(requests, 'request')} arrived in that time.", "/ui/requests?status=failed")
    if (refused := sum(slot.refused for slot in slots)) >= max(_MIN_REFUSED_REQUESTS, requests * _MIN_REFUSED_SHARE):
        title = f"{plural(refused, 'request')} of {requests:,} got a 4xx error in the last minute"
        yield Alert("warn", title, "So many may not be the clients' fault.", "/ui/requests?status=4xx")


def _queues(tx: Transaction, snapshot: Snapshot) -> Iterator[Alert]:
    """Batch requests are meant to wait."""
    for model, depth in sorted(queues.totals(tx).items()):
        urgent = {"interactive": depth.interactive, "standard": depth.standard}
        if counts := [plural(count, f"{name} request") for name, count in urgent.items() if count]:
            title = f"{' and '.join(counts)} {'is' if sum(urgent.values()) == 1 else 'are'} waiting for {model}"
            detail = f"Its workers are full, with {plural(depth.running, 'request')} running."
            if model in snapshot.held_models and snapshot.models[model].unready_reason:
                detail = "It has no ready replica yet."
            yield Alert("warn", title, detail, url("/ui/model", id=model) + "#queue")


def _jobs(tx: Transaction) -> Iterator[Alert]:
    """Fleet-wide jobs only, since a worker's failed job is reported with the worker."""
    own = {name: f"run of {name}" for name in declarations.all_workflows(tx) if name not in WORKFLOWS}
    for workflow, what in ({APPLY.name: "apply of a fleet file", MAINTAIN.name: "rolling maintenance"} | own).items():
        job = jobs.latest(tx, workflow)
        if job and job.state == "failed" and tx.now - (job.finished_at or 0) < _FAILURE_NOTICE_SECS:
            yield Alert("warn", f"The last {what} failed", job.error or "", f"/ui/jobs/{job.id}")


def _approvals(awaiting: list[Job]) -> Iterator[Alert]:
    if len(awaiting) > _MAX_UNGROUPED:
        yield Alert("warn", f"{plural(len(awaiting), 'job')} are waiting for approval", "", "/ui/jobs?state=waiting")
        return
    for job in awaiting:
        title = f"The {job.workflow} job of {job.worker_url} is waiting for approval"
        yield Alert("warn", title, job.waiting_for or "", f"/ui/jobs/{job.id}")


def _notifications(tx: Transaction) -> Iterator[Alert]:
    for name, receiver in declarations.receivers(tx).items():
        if receiver.error:
            detail = f"{receiver.error}. Its backlog is {plural(declarations.backlog(tx, receiver), 'event')}."
            yield Alert("bad", f"Notifications to {name} are held up", detail, "/ui/workflows#notifications")


def _keys(snapshot: Snapshot, now: float) -> Iterator[Alert]:
    for key in snapshot.keys.values():
        if key.expires_at and key.state(now) == "active":
            # A short-lived key is reported only in the last quarter of its life.
            notice = min(_EXPIRY_NOTICE_SECS, (key.expires_at - key.created_at) / 4)
            if (left := key.expires_at - now) < notice:
                yield Alert("warn", f"The key {key.name} expires in {duration(left)}", "", "/ui/keys")
