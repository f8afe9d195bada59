"""The depths of the routers' queues, from their reports."""

import sqlalchemy as sa

from corral.domain.routers import ModelDemand
from corral.store.database import Transaction
from corral.store.tables import routers


def totals(tx: Transaction, without_router: str = "") -> dict[str, ModelDemand]:
    """By model, summed over the routers that are reporting."""
    query = sa.select(routers.c.queues).where(routers.c.lease_until >= tx.now, routers.c.id != without_router)
    found: dict[str, ModelDemand] = {}
    for queues in tx.execute(query).scalars():
        for model, depth in queues.items():
            found[model] = found.get(model, ModelDemand()) + depth
    return found
