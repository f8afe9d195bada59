"""Telling whether what a process read earlier is still part of the database's history.

After a restore, or a failover that lost commits, revision numbers and event ids are given out a second time.
So each revision also has a random stamp.
"""

from typing import NamedTuple

import sqlalchemy as sa

from corral.store.database import Transaction
from corral.store.tables import events, registry, revisions

_KEPT_REVISIONS = 100_000
_FIND = sa.select(revisions.c.revision).where(revisions.c.stamp == sa.bindparam("stamp"))


class EventCursor(NamedTuple):
    id: int
    #: That event's time, if it is known.
    at: float | None = None


def contains(tx: Transaction, stamp: str) -> bool:
    return tx.execute(_FIND, {"stamp": stamp}).first() is not None


def surviving_cursor(tx: Transaction, cursor: EventCursor) -> EventCursor:
    """The cursor itself, or the last event before it that was not lost."""
    query = sa.select(events.c.id, events.c.at).where(events.c.id <= cursor.id)
    if cursor.at is not None:
        query = query.where(events.c.at <= cursor.at)
    row = tx.execute(query.order_by(events.c.id.desc()).limit(1)).first()
    return EventCursor(*row) if row else EventCursor(0)


def prune(tx: Transaction) -> None:
    """A process that is further behind than this reads the registry whole, as after a restore."""
    oldest = sa.select(registry.c.revision - _KEPT_REVISIONS).scalar_subquery()
    tx.execute(revisions.delete().where(revisions.c.revision < oldest))
