"""The depths of the routers' queues, from their reports."""

import sqlalchemy as sa

from corral.domain.routers import ModelDemand, add_up
from corral.store.database import Transaction
from corral.store.tables import routers


def by_router(tx: Transaction, without_router: str = "") -> dict[str, dict[str, ModelDemand]]:
    """Of those that are reporting."""
    query = sa.select(routers.c.id, routers.c.queues)
    query = query.where(routers.c.lease_until >= tx.now, routers.c.id != without_router)
    return {row.id: row.queues for row in tx.execute(query)}


def totals(tx: Transaction) -> dict[str, ModelDemand]:
    """By model."""
    return add_up(by_router(tx).values())
