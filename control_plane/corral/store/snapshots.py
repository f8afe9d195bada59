"""Reading the registry as a snapshot."""

import sqlalchemy as sa

from corral.domain.snapshot import Snapshot
from corral.store import keys, models, workers
from corral.store.database import Transaction
from corral.store.tables import registry
from corral.store.tables import workers as table

_REVISION = sa.select(registry.c.revision)
_CHANGED = table.select().where(table.c.revision > sa.bindparam("since")).order_by(table.c.created_at)
_COUNT = sa.select(sa.func.count()).select_from(table)


def load(tx: Transaction, known: Snapshot) -> Snapshot:
    """The current snapshot, reading only the workers that changed since the known one."""
    revision = tx.execute(_REVISION).scalar_one()
    if revision == known.revision:
        return known
    if revision < known.revision:
        known = Snapshot()  # the database was restored from a backup
    current = dict(known.workers)
    for row in tx.execute(_CHANGED, {"since": known.revision}):
        current[row.id] = workers.from_row(tx, row)
    if len(current) != tx.execute(_COUNT).scalar_one():
        remaining = set(tx.execute(sa.select(table.c.id)).scalars())
        current = {worker_id: worker for worker_id, worker in current.items() if worker_id in remaining}
    changed_keys = {key.hash: key for key in keys.changed_since(tx, known.revision)}
    return Snapshot(revision, current, models.all_settings(tx), {**known.keys, **changed_keys})
