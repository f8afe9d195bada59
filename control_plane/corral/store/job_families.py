"""Jobs and the child jobs that they started."""

import sqlalchemy as sa

from corral.domain.jobs import JobState
from corral.store.database import Transaction
from corral.store.tables import jobs, workers

_ADOPT = jobs.update().where(jobs.c.id == sa.bindparam("child_id"))


def adopt(tx: Transaction, parent_id: str | None, child_id: str) -> None:
    tx.execute(_ADOPT, {"child_id": child_id, "parent_id": parent_id})


def count_by_state(tx: Transaction, parent_id: str) -> dict[JobState, int]:
    query = sa.select(jobs.c.state, sa.func.count()).where(jobs.c.parent_id == parent_id).group_by(jobs.c.state)
    return {row[0]: row[1] for row in tx.execute(query)}


def state_by_worker(tx: Transaction, parent_id: str) -> dict[str, JobState]:
    query = sa.select(jobs.c.worker_id, jobs.c.state).where(jobs.c.parent_id == parent_id)
    return {row.worker_id: row.state for row in tx.execute(query)}


def count_untried(tx: Transaction, parent_id: str) -> int:
    """The children whose worker is pending, and has not yet been found to be down."""
    query = (
        sa.select(sa.func.count())
        .join_from(jobs, workers, jobs.c.worker_id == workers.c.id)
        .where(jobs.c.parent_id == parent_id, workers.c.lifecycle == "pending", workers.c.job_error.is_(None))
    )
    count: int = tx.execute(query).scalar_one()
    return count
