"""What an operator should look at, worst first."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from corral.admin.ui.templating import duration, plural
from corral.admin.ui.visit import url
from corral.domain.snapshot import Snapshot
from corral.domain.workers import Traffic, Worker
from corral.fleet import prober
from corral.fleet.applying import APPLY
from corral.fleet.maintenance import MAINTAIN
from corral.store import discovery, jobs, leases, routers
from corral.store.database import Transaction

Severity = Literal["bad", "warn", "info"]

_SEVERITIES = ("bad", "warn", "info")
_EXPIRY_NOTICE_SECS = 7 * 86_400
_FAILURE_NOTICE_SECS = 86_400
# More workers than this with one trouble are told of together.
_NAMED_SINGLY = 3


@dataclass(frozen=True)
class Concern:
    severity: Severity
    title: str
    detail: str
    link: str


@dataclass(frozen=True)
class _Trouble:
    severity: Severity
    of_one: str
    of_many: str
    #: The value of the workers page's status filter.
    listed_as: str


_TROUBLES = {
    "failed": _Trouble("bad", "could not be registered", "could not be registered", "failed"),
    "not_ready": _Trouble("bad", "is not ready", "are not ready", "not_ready"),
    "ready": _Trouble("warn", "is failing requests", "are failing requests", "ready"),
    "pending": _Trouble("warn", "is waiting for its engine", "are waiting for their engines", "pending"),
    "stuck": _Trouble("warn", "has not finished draining", "have not finished draining", "draining"),
    "update": _Trouble("warn", "could not be updated", "could not be updated", "ready"),
    "draining": _Trouble("info", "is draining", "are draining", "draining"),
    "drained": _Trouble("info", "is drained and safe to stop", "are drained and safe to stop", "drained"),
}


def find(tx: Transaction, snapshot: Snapshot, traffic: Callable[[str], Traffic], *, with_keys: bool) -> list[Concern]:
    found = [*_processes(tx), *_discovery(tx), *_models(snapshot), *_workers(snapshot, traffic), *_jobs(tx)]
    found += _keys(snapshot, tx.now) if with_keys else ()
    return sorted(found, key=lambda concern: _SEVERITIES.index(concern.severity))


def _processes(tx: Transaction) -> Iterator[Concern]:
    known = routers.leases(tx)
    if not known:
        yield Concern("bad", "No router is running", "Start one with corral serve --only router.", "/ui/routers")
    for router in known:
        if router.silent:
            detail = "No drain can finish until it reports again, or is dismissed."
            yield Concern("bad", f"The router at {router.address} has gone silent", detail, "/ui/routers")
    if not leases.is_held(tx, prober.LEASE):
        detail = "Jobs wait, and health is not probed. Start one with corral serve --only jobs."
        yield Concern("bad", "No job runner is running", detail, "/ui/jobs?state=queued")


def _discovery(tx: Transaction) -> Iterator[Concern]:
    link, problems = url("/ui/events", q="discovery.problem"), discovery.standing_problems(tx)
    of_pods = [problem for problem in problems if problem.scope == "pod"]
    if len(of_pods) > _NAMED_SINGLY:
        problems = [problem for problem in problems if problem.scope != "pod"]
        example = f"{of_pods[0].title}. {of_pods[0].detail}"
        yield Concern("warn", f"{plural(len(of_pods), 'pod')} are passed over", example, link)
    for problem in problems:
        yield Concern("bad" if problem.scope == "cluster" else "warn", problem.title, problem.detail, link)


def _models(snapshot: Snapshot) -> Iterator[Concern]:
    for model in snapshot.models.values():
        if model.unready_reason:
            severity: Severity = "bad" if model.workers else "info"
            link = url("/ui/model", id=model.id)
            yield Concern(severity, f"The model {model.id} cannot be served", model.unready_reason, link)


def _workers(snapshot: Snapshot, traffic: Callable[[str], Traffic]) -> Iterator[Concern]:
    groups: dict[_Trouble, list[tuple[Worker, str]]] = defaultdict(list)
    for worker in snapshot.workers.values():
        if found := _trouble_of(worker, traffic(worker.id)):
            groups[_TROUBLES[found[0]]].append((worker, found[1]))
    for trouble, members in groups.items():
        if len(members) <= _NAMED_SINGLY:
            for worker, detail in members:
                page = "/drain" if worker.lifecycle in ("draining", "drained") else ""
                yield Concern(
                    trouble.severity, f"{worker.spec.url} {trouble.of_one}", detail, f"/ui/workers/{worker.id}{page}"
                )
        else:
            worker, detail = members[0]
            example = f"For example, {worker.spec.url}: {detail}" if detail else ""
            link = url("/ui/workers", status=trouble.listed_as, sort="-note")
            yield Concern(trouble.severity, f"{plural(len(members), 'worker')} {trouble.of_many}", example, link)


def _trouble_of(worker: Worker, traffic: Traffic) -> tuple[str, str] | None:
    status, error = worker.status, worker.last_error
    if status == "ready" and traffic.circuit != "closed":
        return "ready", f"Its circuit is {traffic.circuit.replace('_', ' ')}: {traffic.error}"
    if error:
        return {"draining": "stuck", "ready": "update"}.get(status, status), error
    if status == "draining":
        return status, f"{plural(traffic.in_flight, 'request')} in flight"
    return (status, worker.drain_reason or "") if status == "drained" else None


def _jobs(tx: Transaction) -> Iterator[Concern]:
    """Only those of the whole fleet: a worker's failed job shows on the worker."""
    for workflow, what in ((APPLY, "fleet file's apply"), (MAINTAIN, "rolling maintenance")):
        job = jobs.latest(tx, workflow.name)
        if job and job.state == "failed" and tx.now - (job.finished_at or 0) < _FAILURE_NOTICE_SECS:
            yield Concern("warn", f"The last {what} failed", job.error or "", f"/ui/jobs/{job.id}")


def _keys(snapshot: Snapshot, now: float) -> Iterator[Concern]:
    for key in snapshot.keys.values():
        if key.expires_at and key.state(now) == "active":
            # A key that was made to be short-lived is no surprise until near its end.
            notice = min(_EXPIRY_NOTICE_SECS, (key.expires_at - key.created_at) / 4)
            if (left := key.expires_at - now) < notice:
                yield Concern("warn", f"The key {key.name} expires in {duration(left)}", "", "/ui/keys")
