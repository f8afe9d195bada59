"""The fleet as every page shows it, so that "serving" means the same on all of them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from corral.admin.ui.templating import plural
from corral.domain.snapshot import Model, Snapshot
from corral.domain.traffic import RouterTraffic, TotalTraffic
from corral.domain.workers import Status, Worker
from corral.fleet.service import Fleet
from corral.store import routers

#: A worker's status, except that a ready worker whose circuit is not closed is `failing`.
State = Status | Literal["failing"]
#: Worst first.
STATES: tuple[State, ...] = ("failed", "not_ready", "failing", "pending", "draining", "drained", "ready")

_SHORT_ID = 8


@dataclass(frozen=True, slots=True)
class Concern:
    """Trouble that a router has with a worker that is ready."""

    kind: Literal["circuit", "stalled", "errors"]
    detail: str
    #: When it began or, for errors, last happened. 0 if that is unknown.
    at: float


@dataclass(frozen=True, slots=True)
class WorkerRow:
    worker: Worker
    traffic: TotalTraffic

    @property
    def state(self) -> State:
        status = self.worker.status
        return "failing" if status == "ready" and self.traffic.is_failing else status

    @property
    def is_serving(self) -> bool:
        return self.state == "ready"

    @property
    def concerns(self) -> list[Concern]:
        """Worst first."""
        if self.worker.status != "ready":
            return []
        found = filter(None, (_concern(router, self.traffic.is_failing) for router in self.traffic.routers))
        return sorted(found, key=lambda concern: ("circuit", "stalled", "errors").index(concern.kind))

    @property
    def is_troubled(self) -> bool:
        """It should be serving well, and is not."""
        worker = self.worker
        return worker.lifecycle == "active" and bool(not self.is_serving or worker.failing_check or self.concerns)

    @property
    def engine(self) -> str:
        return self.worker.facts.runtime_type if self.worker.facts else ""

    @property
    def note(self) -> str:
        problem = self.worker.last_error or next((concern.detail for concern in self.concerns), None)
        return "; ".join(filter(None, (self.worker.drain_reason, problem)))

    def matches(self, words: list[str]) -> bool:
        worker, spec = self.worker, self.worker.spec
        labels = (f"{name}={value}" for name, value in spec.labels.items())
        deployment = worker.replica_of.deployment if worker.replica_of else ""
        text = " ".join(
            [spec.url, spec.pool, self.engine, self.note, deployment, *worker.model_ids, *labels]
        ).casefold()
        return all(word in text or (len(word) >= _SHORT_ID and worker.id.startswith(word)) for word in words)


@dataclass(frozen=True)
class FleetView:
    #: With its failing workers marked.
    snapshot: Snapshot
    #: By worker id.
    rows: dict[str, WorkerRow]
    has_router: bool

    @classmethod
    async def read(cls, fleet: Fleet) -> "FleetView":
        traffic = await fleet.traffic()
        snapshot = await fleet.with_circuits(traffic)
        rows = {one.id: WorkerRow(one, traffic(one.id)) for one in snapshot.workers.values()}
        return cls(snapshot, rows, bool(await fleet.database.read(routers.silent_secs)))

    def rows_of(self, workers: Iterable[Worker]) -> list[WorkerRow]:
        return [self.rows[worker.id] for worker in workers]

    def why_not_served(self, model: Model) -> str | None:
        """A half-open circuit lets the next request through, and with no traffic it stays so even if all is well."""
        if not self.has_router:
            return "no router is running"
        if model.unready_reason is None or self.is_idle(model):
            return None
        shut = {row.worker.id for row in self.rows_of(model.workers) if row.traffic.circuit == "open"}
        return replace(model, failing=shut).unready_reason

    def is_idle(self, model: Model) -> bool:
        """It lacks replicas only because it was scaled to zero. A request starts them, and waits."""
        is_waiting = model.scales_from_zero and model.unready_reason is not None
        return is_waiting and not any(row.is_troubled for row in self.rows_of(model.workers))

    def state_of(self, model: Model) -> Literal["ready", "idle", "degraded", "not_ready"]:
        if self.why_not_served(model):
            return "not_ready"
        if self.is_idle(model):
            return "idle"
        return "degraded" if any(row.is_troubled for row in self.rows_of(model.workers)) else "ready"


def _concern(router: RouterTraffic, is_failing: bool) -> Concern | None:
    traffic, activity, at_router = router.traffic, router.traffic.activity, f"the router at {router.address}"
    if is_failing and traffic.circuit != "closed":
        detail = f"Its circuit is {traffic.circuit.replace('_', ' ')} on {at_router}: {traffic.error}"
        detail += ". The next request is a trial" if traffic.circuit == "half_open" else ""
        return Concern("circuit", detail, activity.circuit_opened_at)
    if stall := activity.stall:
        return Concern(
            "stalled", f"It sends no output to {plural(stall.requests, 'request')} from {at_router}", stall.since
        )
    if failures := activity.failures:
        detail = f"It failed {failures.count} of its last {failures.requests} requests from {at_router}"
        return Concern("errors", f"{detail} ({failures.last_cause})", failures.last_at)
    return None
