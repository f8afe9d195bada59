"""The recent load of each deployment's roles, for charts."""

from collections.abc import Sequence
from typing import NamedTuple

from corral.domain.specs import Role
from corral.store.database import Transaction
from corral.store.tables import deployment_load, deployments

SLOT_SECS, KEPT_SECS = 15, 6 * 3600


class LoadPoint(NamedTuple):
    deployment: str
    slot: int
    role: Role
    #: In replicas that are fully used.
    work: float
    waiting: int
    wanted: int
    ready: int


def add(tx: Transaction, slot: int, points: Sequence[LoadPoint]) -> None:
    names = set(tx.execute(deployments.select().with_only_columns(deployments.c.name)).scalars())
    is_old = deployment_load.c.slot < slot - KEPT_SECS // SLOT_SECS
    tx.execute(deployment_load.delete().where(deployment_load.c.deployment.in_(names), is_old))
    tx.execute(deployment_load.delete().where(deployment_load.c.deployment.in_(names), deployment_load.c.slot == slot))
    if rows := [point._asdict() for point in points if point.deployment in names]:
        tx.execute(deployment_load.insert(), rows)


def since(tx: Transaction, deployment: str, secs: float) -> list[LoadPoint]:
    """Oldest first."""
    is_recent = deployment_load.c.slot >= int(tx.now - secs) // SLOT_SECS
    query = deployment_load.select().where(deployment_load.c.deployment == deployment, is_recent)
    return [LoadPoint(*row) for row in tx.execute(query.order_by(deployment_load.c.slot, deployment_load.c.role))]
