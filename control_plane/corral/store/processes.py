"""Where each running process is, so that another can prove that it has stopped."""

import sqlalchemy as sa

from corral.domain.processes import ProcessRecord
from corral.store.database import Transaction
from corral.store.tables import processes, routers


def put(tx: Transaction, process_id: str, record: ProcessRecord) -> None:
    delete(tx, process_id)
    tx.execute(processes.insert().values(id=process_id, record=record, recorded_at=tx.now))


def every(tx: Transaction) -> dict[str, ProcessRecord]:
    return {row.id: row.record for row in tx.execute(processes.select())}


def delete(tx: Transaction, process_id: str) -> None:
    tx.execute(processes.delete().where(processes.c.id == process_id))


def prune(tx: Transaction, before: float) -> None:
    """Keep those that still have a router's lease. A process that is still running records itself again."""
    is_router = processes.c.id.in_(sa.select(routers.c.id))
    tx.execute(processes.delete().where(processes.c.recorded_at < before, ~is_router))
