"""The history of applied fleet files."""

from typing import Any

import sqlalchemy as sa

from corral.domain.applies import Apply, ApplyContent
from corral.domain.errors import NotFound
from corral.domain.jobs import JobState
from corral.store.database import Transaction
from corral.store.tables import applies, jobs

#: For each owner. They are kept whatever their age, since a fleet that is rarely applied must still roll back.
KEPT = 200

_STATE = sa.func.coalesce(jobs.c.state, applies.c.stopped, "succeeded")
_SELECT = (
    sa.select(*applies.c["number", "at", "source", "actor", "message", "summary", "job_id", "rollback_to"], _STATE)
    .outerjoin_from(applies, jobs, jobs.c.id == applies.c.job_id)
    .order_by(applies.c.number.desc())
)


def insert(tx: Transaction, source: str, content: ApplyContent, **fields: Any) -> int:
    values = {"at": tx.now, "source": source, "files": content.files, "diff": content.diff, **fields}
    number: int = tx.execute(applies.insert().values(values).returning(applies.c.number)).scalar_one()
    own = sa.select(applies.c.number).where(applies.c.source == source).order_by(applies.c.number.desc())
    tx.execute(applies.delete().where(applies.c.number.in_(own.offset(KEPT).correlate(None))))
    return number


def set_stopped(tx: Transaction, job_id: str, state: JobState | None) -> None:
    tx.execute(applies.update().where(applies.c.job_id == job_id).values(stopped=state))


def page(tx: Transaction, *, source: str | None, limit: int, offset: int = 0) -> tuple[list[Apply], int]:
    """Newest first, and how many there are in all."""
    is_wanted = sa.true() if source is None else applies.c.source == source
    found = [Apply(*row) for row in tx.execute(_SELECT.where(is_wanted).limit(limit).offset(offset))]
    return found, tx.execute(sa.select(sa.func.count()).select_from(applies).where(is_wanted)).scalar_one()


def require(tx: Transaction, number: int) -> tuple[Apply, ApplyContent]:
    row = tx.execute(_SELECT.add_columns(applies.c.files, applies.c.diff).where(applies.c.number == number)).first()
    if row is None:
        raise NotFound(f"The history has no apply {number}", code="apply_not_found")
    return Apply(*row[:-2]), ApplyContent(row.files, row.diff)


def last_change(tx: Transaction) -> int:
    return tx.execute(sa.select(sa.func.max(applies.c.number)).where(applies.c.summary != "")).scalar_one() or 0


def number_of_job(tx: Transaction, job_id: str) -> int | None:
    return tx.execute(sa.select(applies.c.number).where(applies.c.job_id == job_id)).scalar()


def has_other_files_since(tx: Transaction, job_id: str) -> bool:
    """Whether its owner has applied other files after that job's, even with nothing to change."""
    own, later = applies.alias(), applies.alias()
    is_later = (later.c.source == own.c.source) & (later.c.number > own.c.number) & (later.c.files != own.c.files)
    return tx.execute(sa.select(later.c.number).where(own.c.job_id == job_id, is_later).limit(1)).first() is not None


def diffs_since(tx: Transaction, earlier: Apply) -> list[dict[str, Any]]:
    """Of its owner's later applies."""
    query = sa.select(applies.c.diff).where(applies.c.source == earlier.source, applies.c.number > earlier.number)
    return list(tx.execute(query).scalars())
