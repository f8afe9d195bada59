"""The depths of the routers' queues, from their reports."""

import sqlalchemy as sa
from msgspec.structs import astuple

from corral.domain.routers import QueueDepth
from corral.store.database import Transaction
from corral.store.tables import routers


def totals(tx: Transaction, without_router: str = "") -> dict[str, QueueDepth]:
    """By model, summed over the routers that are reporting."""
    query = sa.select(routers.c.queues).where(routers.c.lease_until >= tx.now, routers.c.id != without_router)
    found: dict[str, QueueDepth] = {}
    for queues in tx.execute(query).scalars():
        for model, depth in queues.items():
            pairs = zip(astuple(found.get(model, QueueDepth())), astuple(depth), strict=True)
            found[model] = QueueDepth(*map(sum, pairs))
    return found
