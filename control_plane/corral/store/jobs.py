"""Job rows: the queue, its leases, parents and children, and history."""

import uuid
from collections.abc import Collection
from dataclasses import fields
from typing import Any

import sqlalchemy as sa

from corral.domain.errors import NotFound
from corral.domain.jobs import DEPLOYMENT, WORKER, Definition, Job, JobState, StepRecord, Subject
from corral.store.database import Transaction
from corral.store.tables import jobs, workers

LEASE_SECS = 10.0

_SUBJECT = [jobs.c.subject_kind, jobs.c.subject_id, jobs.c.subject_name, jobs.c.generation]
_FIELDS = [jobs.c[field.name] for field in fields(Job)[1:]]
_SAVED = ("state", "steps", "error", "error_code", "epoch", "due_at", "finished_at")
_SELECT = sa.select(*_SUBJECT, *_FIELDS)
_IS_WORKERS = jobs.c.subject_kind == WORKER
_ADOPT = jobs.update().where(jobs.c.id == sa.bindparam("child_id"))
_INSERT = jobs.insert()
_SAVE = jobs.update().where(jobs.c.id == sa.bindparam("job_id"), jobs.c.epoch == sa.bindparam("held_epoch"))
_OPEN = _SELECT.where(_IS_WORKERS, jobs.c.subject_id == sa.bindparam("worker_id"), jobs.c.finished_at.is_(None))
_other = jobs.alias("other")
_CLAIM = (
    jobs.update()
    .where(
        jobs.c.id == sa.bindparam("job_id"),
        jobs.c.due_at <= sa.bindparam("now"),
        ~sa.exists().where(
            (_other.c.subject_kind == jobs.c.subject_kind) & (_other.c.subject_id == jobs.c.subject_id),
            (_other.c.state == "running") & (_other.c.id != jobs.c.id),
        ),
    )
    .values(state="running", epoch=jobs.c.epoch + 1, holder=sa.bindparam("by"), due_at=sa.bindparam("until"))
    .returning(*_SUBJECT, *_FIELDS)
)


class ClaimLost(Exception):
    """The job was cancelled, or claimed by another runner."""


def insert(
    tx: Transaction, workflow: str, definition: Definition, subject: Subject | None, params: dict[str, Any]
) -> Job:
    steps = {step.name: StepRecord() for step in definition.all_steps}
    job = Job(subject, str(uuid.uuid4()), workflow, definition, params, steps, created_at=tx.now, due_at=tx.now)
    values = {column.key: value for column, value in zip(_SUBJECT, subject or (), strict=False)}
    tx.execute(_INSERT, values | {column.key: getattr(job, column.key) for column in _FIELDS})
    tx.changes.due_jobs[job.id] = 0
    return job


def find(tx: Transaction, job_id: str) -> Job | None:
    row = tx.execute(_SELECT.where(jobs.c.id == job_id)).first()
    return _from_row(row) if row else None


def require(tx: Transaction, job_id: str) -> Job:
    if (job := find(tx, job_id)) is None:
        raise NotFound(f"No job has the id {job_id}", code="job_not_found")
    return job


def open_for_worker(tx: Transaction, worker_id: str) -> list[Job]:
    return [_from_row(row) for row in tx.execute(_OPEN, {"worker_id": worker_id})]


def open_for_deployment(tx: Transaction, name: str) -> list[Job]:
    query = _SELECT.where(jobs.c.subject_kind == DEPLOYMENT, jobs.c.subject_id == name, jobs.c.finished_at.is_(None))
    return list(map(_from_row, tx.execute(query)))


def open_for_workflow(tx: Transaction, workflow: str) -> list[Job]:
    return list(map(_from_row, tx.execute(_SELECT.where(jobs.c.workflow == workflow, jobs.c.finished_at.is_(None)))))


def open_children(tx: Transaction, parent_id: str) -> list[Job]:
    return list(map(_from_row, tx.execute(_SELECT.where(jobs.c.parent_id == parent_id, jobs.c.finished_at.is_(None)))))


def open_with_step(tx: Transaction, kind: str) -> list[Job]:
    """A quick filter: it may also give jobs that only mention the kind."""
    mentions = sa.type_coerce(jobs.c.definition, sa.Text).contains(f'"kind":"{kind}"', autoescape=True)
    query = _SELECT.where(jobs.c.finished_at.is_(None), mentions).order_by(jobs.c.number)
    return list(map(_from_row, tx.execute(query)))


def workflow_names(tx: Transaction) -> set[str]:
    """Of all stored jobs, including workflows that are no longer declared."""
    return set(tx.execute(sa.select(jobs.c.workflow).distinct()).scalars())


def latest(tx: Transaction, workflow: str, source: str | None = None) -> Job | None:
    """Of the jobs that have no subject, and that have this `source` in their params if one is given."""
    query = _SELECT.where(jobs.c.subject_id.is_(None), jobs.c.workflow == workflow)
    if source:
        query = query.where(sa.type_coerce(jobs.c.params, sa.Text).contains(f'"source":"{source}"', autoescape=True))
    row = tx.execute(query.order_by(jobs.c.number.desc()).limit(1)).first()
    return _from_row(row) if row else None


def later_of_workflow(tx: Transaction, job: Job) -> list[Job]:
    return _later(tx, job, jobs.c.workflow == job.workflow)


def later_of_subject(tx: Transaction, job: Job) -> list[Job]:
    return _later(tx, job, jobs.c.subject_id == job.subject.id) if job.subject else []


def _later(tx: Transaction, job: Job, wanted: sa.ColumnElement[bool]) -> list[Job]:
    """Oldest first."""
    number = sa.select(_other.c.number).where(_other.c.id == job.id).scalar_subquery()
    return list(map(_from_row, tx.execute(_SELECT.where(wanted, jobs.c.number > number).order_by(jobs.c.number))))


def get_many(tx: Transaction, job_ids: Collection[str]) -> dict[str, Job]:
    return {job.id: job for job in map(_from_row, tx.execute(_SELECT.where(jobs.c.id.in_(job_ids))))}


def busy_workers(tx: Transaction, workflow: str) -> set[str]:
    """The ids of the workers that have an open job of the workflow."""
    query = sa.select(jobs.c.subject_id).where(_IS_WORKERS, jobs.c.workflow == workflow, jobs.c.finished_at.is_(None))
    return set(tx.execute(query).scalars())


def page(
    tx: Transaction,
    *,
    limit: int | None,
    offset: int = 0,
    state: JobState | None = None,
    workflow: str | None = None,
    worker_id: str | None = None,
    deployment: str | None = None,
    parent_id: str | None = None,
    url_part: str = "",
) -> tuple[list[Job], int]:
    """Matching jobs, newest first, and how many there are in all."""
    wanted = {"state": state, "workflow": workflow, "parent_id": parent_id}
    conditions = [jobs.c[name] == value for name, value in wanted.items() if value is not None]
    if worker_id is not None:
        conditions += [_IS_WORKERS, jobs.c.subject_id == worker_id]
    if deployment is not None:
        conditions += [jobs.c.subject_kind == DEPLOYMENT, jobs.c.subject_id == deployment]
    if url_part:
        conditions.append(jobs.c.subject_name.icontains(url_part, autoescape=True))
    rows = tx.execute(_SELECT.where(*conditions).order_by(jobs.c.number.desc()).limit(limit).offset(offset))
    found = [_from_row(row) for row in rows]
    return found, tx.execute(sa.select(sa.func.count()).select_from(jobs).where(*conditions)).scalar_one()


def claim(tx: Transaction, job_id: str, holder: str) -> Job | None:
    """Take a job that is due or whose lease has run out, unless another is running for its subject."""
    row = tx.execute(_CLAIM, {"job_id": job_id, "now": tx.now, "by": holder, "until": tx.now + LEASE_SECS}).first()
    return _from_row(row) if row else None


def save(tx: Transaction, job: Job) -> None:
    """Write the job's progress. Raising rolls back whatever else a stale runner did in the transaction."""
    if job.state == "running":
        job.due_at = tx.now + LEASE_SECS
    held_epoch = job.epoch
    if not job.is_open:
        job.epoch += 1
    values = {name: getattr(job, name) for name in _SAVED}
    if tx.execute(_SAVE, {**values, "job_id": job.id, "held_epoch": held_epoch}).rowcount == 0:
        raise ClaimLost(job.id)
    if job.state != "running" and job.due_at is not None:
        tx.changes.due_jobs[job.id] = job.due_at - tx.now


def wake_for_worker(tx: Transaction, worker_id: str) -> None:
    """Make the worker's waiting jobs due now."""
    _wake(tx, _IS_WORKERS & (jobs.c.subject_id == worker_id))


def wake(tx: Transaction, job_id: str) -> None:
    _wake(tx, jobs.c.id == job_id)


def _wake(tx: Transaction, chosen: sa.ColumnElement[bool]) -> None:
    waiting = jobs.update().where(chosen, jobs.c.state == "waiting")
    for job_id in tx.execute(waiting.values(due_at=tx.now).returning(jobs.c.id)).scalars():
        tx.changes.due_jobs[job_id] = 0


def renew(tx: Transaction, holder: str, job_ids: Collection[str]) -> set[str]:
    """Extend the leases, and return the jobs that the holder still has."""
    held = jobs.update().where(jobs.c.id.in_(job_ids), jobs.c.holder == holder, jobs.c.state == "running")
    return set(tx.execute(held.values(due_at=tx.now + LEASE_SECS).returning(jobs.c.id)).scalars())


def release_all(tx: Transaction, holder: str) -> None:
    """End the leases of a process that has stopped, so that its jobs go on at once."""
    held = jobs.update().where(jobs.c.holder == holder, jobs.c.state == "running")
    released = held.values(state="queued", epoch=jobs.c.epoch + 1, due_at=tx.now).returning(jobs.c.id)
    for job_id in tx.execute(released).scalars():
        tx.changes.due_jobs[job_id] = 0


def due(tx: Transaction) -> list[str]:
    return list(tx.execute(sa.select(jobs.c.id).where(jobs.c.due_at <= tx.now).order_by(jobs.c.due_at)).scalars())


def prune(tx: Transaction, before: float, limit: int) -> int:
    old = sa.select(jobs.c.number).where(jobs.c.finished_at < before).limit(limit)
    return tx.execute(jobs.delete().where(jobs.c.number.in_(old))).rowcount


def adopt(tx: Transaction, parent_id: str | None, child_id: str) -> None:
    tx.execute(_ADOPT, {"child_id": child_id, "parent_id": parent_id})


def count_children(tx: Transaction, parent_id: str) -> dict[JobState, int]:
    query = sa.select(jobs.c.state, sa.func.count()).where(jobs.c.parent_id == parent_id).group_by(jobs.c.state)
    return {row[0]: row[1] for row in tx.execute(query)}


def child_states(tx: Transaction, parent_id: str) -> dict[str, JobState]:
    """By the id of each child's subject."""
    query = sa.select(jobs.c.subject_id, jobs.c.state).where(jobs.c.parent_id == parent_id)
    return {row[0]: row[1] for row in tx.execute(query)}


def has_failing_child(tx: Transaction, parent_id: str) -> bool:
    """One that has failed, and is still running its `on_failure` steps."""
    failing = sa.select(jobs.c.id).where(
        jobs.c.parent_id == parent_id, jobs.c.finished_at.is_(None), jobs.c.error.is_not(None)
    )
    return tx.execute(failing.limit(1)).first() is not None


def count_untried_children(tx: Transaction, parent_id: str) -> int:
    """The children whose worker is pending, and has not yet been found to be down."""
    query = (
        sa.select(sa.func.count())
        .join_from(jobs, workers, jobs.c.subject_id == workers.c.id)
        .where(jobs.c.parent_id == parent_id, workers.c.lifecycle == "pending", workers.c.job_error.is_(None))
    )
    count: int = tx.execute(query).scalar_one()
    return count


def _from_row(row: sa.Row[*tuple[Any, ...]]) -> Job:
    subject, rest = row[: len(_SUBJECT)], row[len(_SUBJECT) :]
    return Job(Subject(*subject) if row.subject_kind else None, *rest)
