"""What a job's children have achieved. One that stopped may have been made good by a later job on its worker."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from corral.domain.jobs import WORKER, JobState
from corral.domain.outcomes import OUTCOMES, SAME_AIM, WorkerOutcome
from corral.store.database import Transaction
from corral.store.tables import events, jobs

_STOPPED: tuple[JobState, ...] = ("failed", "cancelled")
_Row = sa.Row[*tuple[Any, ...]]
# Without the steps and the definition, since there may be thousands.
_BRIEF = sa.select(
    *jobs.c["number", "id", "workflow", "params", "state", "error", "created_at"],
    jobs.c.subject_id.label("worker_id"),
    jobs.c.subject_name.label("url"),
).order_by(jobs.c.number)


@dataclass(frozen=True)
class Child:
    id: str
    result: WorkerOutcome

    @property
    def has_stopped(self) -> bool:
        return self.result.outcome in _STOPPED


def results(tx: Transaction, parent_id: str, *, until: float | None = None, only_stopped: bool = False) -> list[Child]:
    """Oldest first. What happened after `until` makes good no child. `only_stopped` goes by the child's own state."""
    is_own = (jobs.c.parent_id == parent_id) & (jobs.c.subject_kind == WORKER)
    is_stopped = jobs.c.state.in_(_STOPPED)
    children = tx.execute(_BRIEF.where(is_own, is_stopped if only_stopped else sa.true())).all()
    if not (stopped := [child for child in children if child.state in _STOPPED]):
        return [Child(child.id, _result_of(child)) for child in children]
    their_workers = sa.select(jobs.c.subject_id).where(is_own, is_stopped).correlate(None)
    since, until = stopped[0].created_at, tx.now if until is None else until
    later_jobs = _BRIEF.where(
        jobs.c.subject_id.in_(their_workers), jobs.c.workflow.in_(SAME_AIM), jobs.c.created_at.between(since, until)
    )
    later_events = sa.select(*events.c["worker_id", "kind", "job_id"]).where(
        events.c.worker_id.in_(their_workers), events.c.at.between(since, until)
    )
    jobs_of, events_of = _by_worker(tx, later_jobs), _by_worker(tx, later_events.order_by(events.c.id))
    return [Child(one.id, _follow(one, jobs_of[one.worker_id], events_of[one.worker_id])) for one in children]


def _follow(child: _Row, worker_jobs: list[_Row], worker_events: list[_Row]) -> WorkerOutcome:
    if child.state in _STOPPED and child.workflow == "drain" and _became_drained(child, worker_events):
        return WorkerOutcome(child.worker_id, child.url, "done", "it became drained after its job had ended", child.id)
    deciding = child
    for job in worker_jobs:
        if job.number <= child.number or not job.params.get("probe", True):
            continue
        if deciding.state not in _STOPPED or job.workflow not in SAME_AIM.get(child.workflow, ()):
            break
        deciding = job
    return _result_of(deciding)


def _became_drained(drain: _Row, worker_events: list[_Row]) -> bool:
    """Routers prove a drain whether or not its job still runs."""
    start = next((index for index, event in enumerate(worker_events) if event.job_id == drain.id), len(worker_events))
    endings = (event.kind for event in worker_events[start:] if event.kind in ("worker.drained", "worker.resumed"))
    return next(endings, None) == "worker.drained"


def _result_of(job: _Row) -> WorkerOutcome:
    return WorkerOutcome(job.worker_id, job.url, OUTCOMES[job.state], job.error, job.id)


def _by_worker(tx: Transaction, query: sa.Select[*tuple[Any, ...]]) -> dict[str, list[_Row]]:
    found = defaultdict(list)
    for row in tx.execute(query):
        found[row.worker_id].append(row)
    return found
