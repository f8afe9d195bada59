"""A job's work lists. They can be long, and may hold sealed keys, so they are kept apart from its row."""

from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec
import sqlalchemy as sa

from corral.store.database import Transaction
from corral.store.tables import job_items

T = TypeVar("T")


def put(tx: Transaction, job_id: str, kind: str, items: Sequence[Any]) -> None:
    if rows := [{"job_id": job_id, "kind": kind, "position": n, "item": item} for n, item in enumerate(items)]:
        tx.execute(job_items.insert(), rows)


def replace(tx: Transaction, job_id: str, kind: str, items: Sequence[Any]) -> None:
    tx.execute(job_items.delete().where(job_items.c.job_id == job_id, job_items.c.kind == kind))
    put(tx, job_id, kind, items)


def read(tx: Transaction, job_id: str, kind: str, shape: type[T]) -> list[T]:
    return [msgspec.convert(row.item, shape) for row in tx.execute(_list(job_id, kind))]


def take(tx: Transaction, job_id: str, kind: str, shape: type[T], limit: int | None = None) -> list[T]:
    """Remove the first items, and return them."""
    query = _list(job_id, kind)
    rows = tx.execute(query.limit(limit)).all()
    if rows:
        own = (job_items.c.job_id == job_id) & (job_items.c.kind == kind)
        tx.execute(job_items.delete().where(own, job_items.c.position <= rows[-1].position))
    return [msgspec.convert(row.item, shape) for row in rows]


def clear(tx: Transaction, job_id: str, *kinds: str) -> bool:
    """Whether there was anything left."""
    left = job_items.delete().where(job_items.c.job_id == job_id, job_items.c.kind.in_(kinds))
    return tx.execute(left).rowcount > 0


def _list(job_id: str, kind: str) -> sa.Select[*tuple[Any, ...]]:
    return (
        job_items.select().where(job_items.c.job_id == job_id, job_items.c.kind == kind).order_by(job_items.c.position)
    )
