"""Replica rows, and the ends of their logs."""

from collections.abc import Mapping

import sqlalchemy as sa

from corral.domain.deployments import Replica
from corral.domain.errors import NotFound
from corral.store.database import Transaction
from corral.store.tables import replicas

#: Of each deployment.
KEPT_ENDED = 10

_OF_DEPLOYMENT = sa.select(replicas.c.replica).where(replicas.c.deployment == sa.bindparam("deployment"))
_CURRENT = _OF_DEPLOYMENT.where(replicas.c.ended_at.is_(None))
_ENDED = _OF_DEPLOYMENT.where(replicas.c.ended_at.is_not(None)).order_by(replicas.c.ended_at.desc())


def current(tx: Transaction, deployment: str) -> list[Replica]:
    """Oldest first."""
    return sorted(
        tx.execute(_CURRENT, {"deployment": deployment}).scalars(), key=lambda one: (one.created_at, one.name)
    )


def ended(tx: Transaction, deployment: str) -> list[Replica]:
    """Newest first."""
    return list(tx.execute(_ENDED, {"deployment": deployment}).scalars())


def insert(tx: Transaction, replica: Replica) -> None:
    tx.execute(
        replicas.insert().values(name=replica.name, deployment=replica.deployment, replica=replica, wants_log=False)
    )


def update(tx: Transaction, replica: Replica) -> None:
    tx.execute(
        replicas.update().where(replicas.c.name == replica.name).values(replica=replica, ended_at=replica.ended_at)
    )
    if replica.ended_at is not None:
        old = [one.name for one in ended(tx, replica.deployment)[KEPT_ENDED:]]
        tx.execute(replicas.delete().where(replicas.c.name.in_(old)))


def read_log(tx: Transaction, deployment: str, name: str) -> tuple[str, bool]:
    """The copy, and whether a fresher one has been asked for."""
    is_own = (replicas.c.deployment == deployment) & (replicas.c.name == name.replace("\0", " "))
    if (row := tx.execute(replicas.select().where(is_own)).first()) is None:
        raise NotFound(f"The deployment {deployment} has no replica {name[:100]!r}", code="replica_not_found")
    return row.log or "", row.wants_log and row.ended_at is None


def ask_for_log(tx: Transaction, name: str) -> None:
    tx.execute(replicas.update().where(replicas.c.name == name, replicas.c.ended_at.is_(None)).values(wants_log=True))


def wanted_logs(tx: Transaction) -> set[str]:
    return set(tx.execute(sa.select(replicas.c.name).where(replicas.c.wants_log)).scalars())


def put_logs(tx: Transaction, logs: Mapping[str, str | None]) -> None:
    """None keeps the last copy."""
    for name, log in logs.items():
        # PostgreSQL's text cannot hold NUL.
        copy = {} if log is None else {"log": log.replace("\0", "\N{REPLACEMENT CHARACTER}")}
        tx.execute(replicas.update().where(replicas.c.name == name).values(wants_log=False, **copy))
