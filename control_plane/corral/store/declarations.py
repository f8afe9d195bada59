"""Declared workflows and notifications, and the values of the variables that they name."""

from collections.abc import Collection
from dataclasses import dataclass

import sqlalchemy as sa

from corral.domain.declarations import DeclaredWorkflow, Notification
from corral.store import events
from corral.store.database import Transaction
from corral.store.events import EventCursor
from corral.store.tables import jobs, notifications, secrets, workflows

_NAMED = workflows.select().where(workflows.c.name == sa.bindparam("name"))


@dataclass(frozen=True)
class StoredWorkflow:
    declared: DeclaredWorkflow
    source: str


@dataclass(frozen=True)
class Receiver:
    declared: Notification
    source: str
    #: The last event that it was sent, or did not want.
    cursor: EventCursor
    #: Why the next one has not been delivered.
    error: str | None


def all_workflows(tx: Transaction) -> dict[str, StoredWorkflow]:
    rows = tx.execute(workflows.select().order_by(workflows.c.name))
    return {row.name: StoredWorkflow(row.declared, row.source) for row in rows}


def find_workflow(tx: Transaction, name: str) -> DeclaredWorkflow | None:
    row = tx.execute(_NAMED, {"name": name}).first()
    return row.declared if row else None


def put_workflow(tx: Transaction, name: str, declared: DeclaredWorkflow | None, source: str) -> None:
    """None removes it."""
    tx.execute(workflows.delete().where(workflows.c.name == name))
    if declared is not None:
        tx.execute(workflows.insert().values(name=name, declared=declared, source=source))


def receivers(tx: Transaction) -> dict[str, Receiver]:
    rows = tx.execute(notifications.select().order_by(notifications.c.id))
    return {r.id: Receiver(r.declared, r.source, EventCursor(r.event_id, r.event_at), r.error) for r in rows}


def put_notification(tx: Transaction, receiver_id: str, declared: Notification | None, source: str) -> None:
    """None removes it. A new one gets the events from now on, and a changed one keeps its backlog."""
    own = notifications.c.id == receiver_id
    if declared is None:
        tx.execute(notifications.delete().where(own))
    elif not tx.execute(notifications.update().where(own).values(declared=declared, source=source)).rowcount:
        values = {"id": receiver_id, "declared": declared, "source": source, "event_id": events.last_id(tx)}
        tx.execute(notifications.insert().values(values))


def record_delivery(tx: Transaction, receiver_id: str, cursor: EventCursor, error: str | None) -> None:
    own = notifications.update().where(notifications.c.id == receiver_id)
    tx.execute(own.values(event_id=cursor.id, event_at=cursor.at, error=error))


def backlog(tx: Transaction, receiver: Receiver) -> int:
    return sum(
        count for kind, count in events.count_after(tx, receiver.cursor.id).items() if receiver.declared.wants(kind)
    )


def all_secrets(tx: Transaction) -> dict[str, str]:
    """By variable. Those that were sealed under another secret key are left out."""
    unsealed = {row.name: tx.sealer.unseal(row.sealed) for row in tx.execute(secrets.select())}
    return {name: value for name, value in unsealed.items() if value is not None}


def put_secret(tx: Transaction, name: str, value: str) -> None:
    tx.execute(secrets.delete().where(secrets.c.name == name))
    tx.execute(secrets.insert().values(name=name, sealed=tx.sealer.seal(value)))


def drop_secrets(tx: Transaction, kept: Collection[str]) -> None:
    """Those that a stored job names stay too, since it may yet be retried."""
    for name in tx.execute(sa.select(secrets.c.name).where(secrets.c.name.not_in(kept))).scalars().all():
        names_it = sa.type_coerce(jobs.c.definition, sa.Text).contains(f'"{name}"', autoescape=True)
        if not tx.execute(sa.select(jobs.c.id).where(names_it, jobs.c.state != "succeeded").limit(1)).first():
            tx.execute(secrets.delete().where(secrets.c.name == name))
