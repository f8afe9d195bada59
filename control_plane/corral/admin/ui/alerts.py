"""The overview's "Needs attention" list, most severe first."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, get_args

from corral.admin.ui.context import url
from corral.admin.ui.templating import duration, plural
from corral.controllers.health import Prober
from corral.domain.jobs import Job
from corral.domain.snapshot import Snapshot
from corral.domain.workers import Traffic, Worker
from corral.fleet import approvals
from corral.store import declarations, discovery, jobs, leases, routers
from corral.store.database import Transaction
from corral.workflows.definitions import APPLY, MAINTAIN, WORKFLOWS

Severity = Literal["bad", "warn", "info"]

_SEVERITIES = get_args(Severity)
_EXPIRY_NOTICE_SECS = 7 * 86_400
_FAILURE_NOTICE_SECS = 86_400
# More workers or pods than this with the same condition share one alert.
_MAX_UNGROUPED = 3


@dataclass(frozen=True)
class Alert:
    severity: Severity
    title: str
    detail: str
    link: str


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
    "ready": _Condition("warn", "is failing requests", "are failing requests", "ready"),
    "pending": _Condition("warn", "is waiting for its engine", "are waiting for their engines", "pending"),
    "stuck": _Condition("warn", "has not finished draining", "have not finished draining", "draining"),
    "update": _Condition("warn", "could not be updated", "could not be updated", "ready"),
    "draining": _Condition("info", "is draining", "are draining", "draining"),
    "drained": _Condition("info", "is drained and safe to stop", "are drained and safe to stop", "drained"),
}


def find(tx: Transaction, snapshot: Snapshot, traffic: Callable[[str], Traffic], *, with_keys: bool) -> list[Alert]:
    awaiting = approvals.awaiting(tx)
    # A pending worker that waits for a person is not waiting for its engine.
    gated = {job.worker_id for job in awaiting}
    workers = [w for w in snapshot.workers.values() if not (w.id in gated and w.status == "pending")]
    found = [*_processes(tx), *_discovery(tx), *_models(snapshot), *_workers(workers, traffic), *_jobs(tx)]
    found += [*_approvals(awaiting), *_notifications(tx)]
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


def _models(snapshot: Snapshot) -> Iterator[Alert]:
    for model in snapshot.models.values():
        if model.unready_reason:
            severity: Severity = "bad" if model.workers else "info"
            link = url("/ui/model", id=model.id)
            yield Alert(severity, f"The model {model.id} cannot be served", model.unready_reason, link)


def _workers(workers: list[Worker], traffic: Callable[[str], Traffic]) -> Iterator[Alert]:
    groups: dict[_Condition, list[tuple[Worker, str]]] = defaultdict(list)
    for worker in workers:
        if found := _condition_of(worker, traffic(worker.id)):
            groups[_CONDITIONS[found[0]]].append((worker, found[1]))
    for condition, members in groups.items():
        if len(members) <= _MAX_UNGROUPED:
            for worker, detail in members:
                page = "/drain" if worker.lifecycle in ("draining", "drained") else ""
                link = f"/ui/workers/{worker.id}{page}"
                yield Alert(condition.severity, f"{worker.spec.url} {condition.singular}", detail, link)
        else:
            worker, detail = members[0]
            example = f"For example, {worker.spec.url}: {detail}" if detail else ""
            link = url("/ui/workers", status=condition.status_filter, sort="-note")
            yield Alert(condition.severity, f"{plural(len(members), 'worker')} {condition.plural}", example, link)


def _condition_of(worker: Worker, traffic: Traffic) -> tuple[str, str] | None:
    status, error = worker.status, worker.last_error
    if status == "ready" and traffic.circuit != "closed":
        return "ready", f"Its circuit is {traffic.circuit.replace('_', ' ')}: {traffic.error}"
    if worker.failing_check and not worker.health_error and worker.lifecycle == "active":
        return "quarantined" if worker.quarantine else "failing_check", worker.failing_check.failure.reason
    if error:
        return {"draining": "stuck", "ready": "update"}.get(status, status), error
    if status == "draining":
        return status, f"{plural(traffic.in_flight, 'request')} in flight"
    return (status, worker.drain_reason or "") if status == "drained" else None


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
