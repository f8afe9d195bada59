"""What discovery remembers: which pod each of its workers came from, and what is wrong."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Literal

from corral.domain.specs import KUBERNETES_SOURCE, WorkerSpec
from corral.store import events, leases
from corral.store.database import Transaction
from corral.store.tables import discovery_problems, pod_workers, workers

LEASE = "discovery"
Scope = Literal["cluster", "selection", "pod"]
_OWN = pod_workers.select().join(workers).where(workers.c.source == KUBERNETES_SOURCE)


@dataclass(frozen=True)
class Origin:
    """Kept apart from the worker's spec, which an operator may edit."""

    pod_uid: str
    #: As the pod last asked for it.
    spec: WorkerSpec


@dataclass(frozen=True)
class Problem:
    scope: Scope
    title: str
    detail: str
    #: Set where the detail quotes a server or a library, whose words may differ each time for one cause.
    code: str | None = None


def origins(tx: Transaction) -> dict[str, Origin]:
    """By worker id. A worker that another source took over during its removal has none."""
    rows = tx.execute(_OWN)
    return {row.worker_id: Origin(row.pod_uid, row.spec) for row in rows}


def set_origin(tx: Transaction, worker_id: str, origin: Origin) -> None:
    tx.execute(pod_workers.delete().where(pod_workers.c.worker_id == worker_id))
    tx.execute(pod_workers.insert(), {"worker_id": worker_id, "pod_uid": origin.pod_uid, "spec": origin.spec})


def problems(tx: Transaction) -> list[Problem]:
    rows = tx.execute(discovery_problems.select().order_by(discovery_problems.c.title))
    return [Problem(row.scope, row.title, row.detail, row.code) for row in rows]


def standing_problems(tx: Transaction) -> list[Problem]:
    """The stored ones hold only while some process is discovering."""
    if leases.is_held(tx, LEASE):
        return problems(tx)
    if not tx.execute(_OWN.limit(1)).first():
        return []
    detail = "Their pods are not followed. Give a job runner --service-discovery, or remove them."
    return [Problem("cluster", "Workers came from Kubernetes, and no process is discovering", detail)]


def set_problems(tx: Transaction, found: Iterable[Problem]) -> list[Problem]:
    """Replace them all. Gives the new ones, each of which is also an event."""
    before, now = ({problem.title: problem for problem in each} for each in (problems(tx), found))
    if now != before:
        tx.execute(discovery_problems.delete())
        if now:
            tx.execute(discovery_problems.insert(), [asdict(problem) for problem in now.values()])
    known = {(old.title, old.code or old.detail) for old in before.values()}
    new = [problem for problem in now.values() if (problem.title, problem.code or problem.detail) not in known]
    for problem in new:
        events.record(tx, "discovery.problem", f"{problem.title}. {problem.detail}")
    return new
