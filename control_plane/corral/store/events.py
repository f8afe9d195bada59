"""The audit log."""

import logging
import re
from typing import NamedTuple

import sqlalchemy as sa

from corral.domain.events import Event, EventKind
from corral.domain.jobs import Job
from corral.domain.keys import SYSTEM as SYSTEM
from corral.store.database import Changes, Transaction
from corral.store.tables import events, notifications
from corral_common.logs import fields

log = logging.getLogger("corral.events")

_INSERT = events.insert()
# Dropped from a search's words, so that "drained" finds "draining", and "removal" finds "removed".
_WORD_ENDING = re.compile(r"(?<=[a-z]{3})(ing|ed|al|es|e|s)$", re.IGNORECASE)
_MAX_WORDS = 20
# What an operator must know at the default log level: trouble, and its end. Circuits, poison requests and discovery's
# problems are left out, since they are logged where they are found, even while the database is down.
_WARNINGS: frozenset[EventKind] = frozenset(
    {
        "check.recovered",
        "check.suspected",
        "deployment.rolled_back",
        "drains.held",
        "job.awaiting_approval",
        "job.failed",
        "replica.blocked",
        "replica.failed",
        "router.dismissed",
        "router.lost",
        "secrets.resealed",
        "worker.changed",
        "worker.check_failed",
        "worker.not_ready",
        "worker.quarantined",
        "worker.ready",
        "worker.released",
        "worker.skipped",
        "worker.suspect",
    }
)


class EventCursor(NamedTuple):
    id: int
    #: That event's time, if it is known.
    at: float | None = None


def record(
    tx: Transaction,
    kind: EventKind,
    message: str,
    *,
    actor: str = SYSTEM,
    worker_id: str | None = None,
    job_id: str | None = None,
) -> None:
    values = {"kind": kind, "actor": actor, "worker_id": worker_id, "job_id": job_id}
    tx.execute(_INSERT, {"at": tx.now, "message": message, **values})
    tx.changes.events.append((message, values))


def record_job(tx: Transaction, job: Job, kind: EventKind, actor: str, detail: str | None = None) -> None:
    name = f"{job.workflow} of {job.subject.name}" if job.subject else job.workflow
    verb, detail = kind.removeprefix("job.").replace("_", " "), detail or job.error
    record(
        tx,
        kind,
        f"{name} {verb}" + (f": {detail}" if detail else ""),
        actor=actor,
        worker_id=job.worker_id,
        job_id=job.id,
    )


def log_committed(changes: Changes) -> None:
    for message, values in changes.events:
        level = logging.WARNING if values["kind"] in _WARNINGS else logging.INFO
        log.log(level, "event", extra=fields(**values, text=message))


def page(
    tx: Transaction,
    *,
    limit: int,
    offset: int = 0,
    kind: str | None = None,
    worker_id: str | None = None,
    actor: str | None = None,
    actor_part: str = "",
    text: str = "",
) -> tuple[list[Event], int]:
    """Matching events, newest first, and how many there are in all. An event must have every word of `text`."""
    wanted = {"kind": kind, "worker_id": worker_id, "actor": actor}
    conditions = [events.c[name] == value for name, value in wanted.items() if value is not None]
    searched = events.c.message + " " + events.c.kind + " " + events.c.actor
    conditions += [_contains(searched, _WORD_ENDING.sub("", word)) for word in text.split()[:_MAX_WORDS]]
    conditions += [_contains(events.c.actor, actor_part)] if actor_part else []
    rows = tx.execute(events.select().where(*conditions).order_by(events.c.id.desc()).limit(limit).offset(offset))
    found = [Event(*row) for row in rows]
    return found, tx.execute(sa.select(sa.func.count()).select_from(events).where(*conditions)).scalar_one()


def after(tx: Transaction, cursor: EventCursor, limit: int) -> tuple[EventCursor, list[Event]]:
    """The next events, and the cursor past them. It first steps back over any that a restore has lost."""
    seen = sa.select(events.c.id, events.c.at).where(events.c.id <= cursor.id)
    if cursor.at is not None:
        seen = seen.where(events.c.at <= cursor.at)
    cursor = EventCursor(*tx.execute(seen.order_by(events.c.id.desc()).limit(1)).first() or (0,))
    rows = tx.execute(events.select().where(events.c.id > cursor.id).order_by(events.c.id).limit(limit))
    batch = [Event(*row) for row in rows]
    return EventCursor(batch[-1].id, batch[-1].at) if batch else cursor, batch


def last_id(tx: Transaction) -> int:
    return tx.execute(sa.select(sa.func.max(events.c.id))).scalar_one() or 0


def count_after(tx: Transaction, event_id: int) -> dict[str, int]:
    """By kind."""
    query = sa.select(events.c.kind, sa.func.count()).where(events.c.id > event_id).group_by(events.c.kind)
    return {row[0]: row[1] for row in tx.execute(query)}


def prune(tx: Transaction, before: float, limit: int) -> int:
    """An event that a receiver has yet to get is kept, however old it is."""
    is_undelivered = sa.exists().where(notifications.c.event_id < events.c.id)
    old = sa.select(events.c.id).where(events.c.at < before, ~is_undelivered).limit(limit)
    return tx.execute(events.delete().where(events.c.id.in_(old))).rowcount


def _contains(column: sa.ColumnElement[str], word: str) -> sa.ColumnElement[bool]:
    # SQLite ignores the case of ASCII letters only.
    spellings = [word] if word.isascii() else {word, word.lower(), word.title()}
    return sa.or_(*(column.icontains(spelling, autoescape=True) for spelling in spellings))
