"""Reading the registry as a snapshot.

A restore, or a failover that lost commits, gives out revision numbers again. So each revision also has a random stamp.
"""

import sqlalchemy as sa

from corral.domain.snapshot import Snapshot
from corral.store import deployments, keys, models, routes, workers
from corral.store.calls import StoreUnavailable
from corral.store.database import Transaction
from corral.store.tables import registry, revisions
from corral.store.tables import workers as table

_KEPT_REVISIONS = 100_000
_FIND = sa.select(revisions.c.revision).where(revisions.c.stamp == sa.bindparam("stamp"))
_REVISION = sa.select(registry.c.revision, registry.c.stamp)
_CHANGED = table.select().where(table.c.revision > sa.bindparam("since")).order_by(table.c.created_at)
_COUNT = sa.select(sa.func.count()).select_from(table)


def load(tx: Transaction, known: Snapshot) -> Snapshot:
    """The current snapshot, reading only the workers that changed since the known one."""
    if (head := tx.execute(_REVISION).first()) is None:
        raise StoreUnavailable.because("its registry is empty, as during a restore")
    revision, stamp = head
    if (revision, stamp) == (known.revision, known.stamp):
        return known
    if known.stamp and (revision < known.revision or not is_in_history(tx, known.stamp)):
        known = Snapshot(rollbacks=known.rollbacks + 1)
    current = dict(known.workers)
    for row in tx.execute(_CHANGED, {"since": known.revision}):
        current[row.id] = workers.from_row(tx, row)
    if len(current) != tx.execute(_COUNT).scalar_one():
        remaining = set(tx.execute(sa.select(table.c.id)).scalars())
        current = {worker_id: worker for worker_id, worker in current.items() if worker_id in remaining}
    changed_keys = {key.hash: key for key in keys.changed_since(tx, known.revision)}
    all_keys = {**known.keys, **changed_keys}
    settings = models.all_settings(tx)
    declared = routes.every(tx), deployments.routings(tx)
    return Snapshot(revision, current, settings, all_keys, known.failing, stamp, known.rollbacks, *declared)


def is_in_history(tx: Transaction, stamp: str) -> bool:
    return tx.execute(_FIND, {"stamp": stamp}).first() is not None


def prune(tx: Transaction) -> None:
    """A process that is further behind than this reads the registry whole, as after a restore."""
    oldest = sa.select(registry.c.revision - _KEPT_REVISIONS).scalar_subquery()
    tx.execute(revisions.delete().where(revisions.c.revision < oldest))
