"""Workers that are still draining after their job has failed or was cancelled."""

import sqlalchemy as sa

from corral.store.database import Database, Transaction
from corral.store.tables import jobs, workers
from corral.telemetry.metrics import Metric, gauge

_has_open_job = sa.exists().where(jobs.c.subject_id == workers.c.id, jobs.c.finished_at.is_(None))
_STUCK = sa.select(workers.c.spec).where(workers.c.lifecycle == "draining", ~_has_open_job)


class StuckDrains:
    """Read from the database, so that neither a restart nor the pruning of the job ends the alert."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._series: dict[tuple[str, ...], float] = {}

    async def refresh(self) -> None:
        self._series = await self._database.read(_read)

    def metrics(self) -> list[Metric]:
        help = "1 while the worker is draining and has no open job."
        return [gauge("corral_worker_drain_stuck", help, ("worker", "role", "pool"), self._series)]


def _read(tx: Transaction) -> dict[tuple[str, ...], float]:
    return {(spec.url, spec.worker_type, spec.pool): 1 for spec in tx.execute(_STUCK).scalars()}
