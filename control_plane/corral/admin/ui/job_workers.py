"""The workers of a job over many: what the job did to each, and where each stands now."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from corral.admin.ui.fleet_view import FleetView, WorkerRow
from corral.domain.jobs import Job
from corral.domain.outcomes import WorkerOutcome
from corral.workflows.definitions import MAINTAIN

# Those that need an operator come first.
_ORDER = (
    "failed",
    "cancelled",
    "in_progress",
    "still_draining",
    "still_drained",
    "not_yet_back",
    "not_reached",
    "skipped",
    "back_in_service",
    "removed_since",
    "done",
)


@dataclass(frozen=True)
class JobWorker:
    result: WorkerOutcome
    #: None unless it is registered.
    row: WorkerRow | None
    #: Its outcome. For a worker that a rolling drain has drained, what has become of it since.
    group: str


def listed(job: Job, results: Iterable[WorkerOutcome], view: FleetView) -> list[JobWorker]:
    is_drain = job.workflow == MAINTAIN.name and job.params["request"]["action"] == "drain"
    found = []
    for result in results:
        row = view.rows.get(result.worker_id or "")
        group = _since_drain(row) if is_drain and result.outcome == "done" else result.outcome
        found.append(JobWorker(result, row, group))
    return sorted(found, key=lambda one: _ORDER.index(one.group))


def count(workers: Iterable[JobWorker]) -> Counter[str]:
    return Counter(one.group for one in workers)


def _since_drain(row: WorkerRow | None) -> str:
    if row is None:
        return "removed_since"
    if row.worker.is_out_of_service:
        return f"still_{row.state}"
    return "back_in_service" if row.is_serving else "not_yet_back"
