"""Keeps this process's snapshot current."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from itertools import product
from typing import NoReturn, get_args

from corral.domain.snapshot import Snapshot
from corral.domain.specs import ROLES
from corral.domain.workers import Status
from corral.jobs.periodic import repeat
from corral.store import routers, snapshots
from corral.store.calls import StoreUnavailable
from corral.store.database import Changes, Database
from corral.telemetry.metrics import Metric, gauge, single
from corral.telemetry.workers import worker_metrics

log = logging.getLogger(__name__)

_POLL_SECS = 0.5
_PAUSE_PER_CHANGE_SECS = 0.02


class SnapshotFeed:
    def __init__(self, database: Database, deliver: Callable[[Snapshot], Awaitable[None]] | None) -> None:
        self.snapshot = Snapshot()
        self._confirmed_at = self._failed_at = time.monotonic()
        self._failure: str | None = None
        self._rollbacks_held_for = 0
        self._database = database
        self._deliver = deliver
        self._lock = asyncio.Lock()
        self._nudge, self._rolled_back = asyncio.Event(), asyncio.Event()
        database.on_commit(self._on_commit)

    async def current(self) -> Snapshot:
        """A snapshot no older than this call, which this process's router already uses."""
        called_at = time.monotonic()
        async with self._lock:
            # Callers that queued up share one read, and one failure, so that their timeouts do not add up.
            if self._failure and self._failed_at > called_at:
                raise StoreUnavailable(self._failure)
            if self._confirmed_at <= called_at:
                try:
                    await self._load()
                except StoreUnavailable as error:
                    self._failure, self._failed_at = error.message, time.monotonic()
                    raise
            return self.snapshot

    def fleet_metrics(self) -> Iterator[Metric]:
        snapshot = self.snapshot
        workers: dict[tuple[str, ...], int] = dict.fromkeys(product(ROLES, get_args(Status)), 0)
        for worker in snapshot.workers.values():
            workers[worker.spec.worker_type, worker.status] += 1
        yield gauge("corral_workers", "Registered workers.", ("role", "status"), workers)
        yield from worker_metrics(snapshot.workers.values())
        served = (model for model in snapshot.models.values() if model.workers or model.deployments)
        ready: dict[tuple[str, ...], float] = {(model.id,): model.is_available for model in served}
        yield gauge("corral_model_ready", "1 if the model's ready workers can serve it whole.", ("model",), ready)
        failing: dict[tuple[str, ...], float] = {}
        quarantined: dict[tuple[str, ...], float] = {}
        for model in snapshot.models.values():
            quarantined[model.id,] = sum(bool(worker.quarantine) for worker in model.workers)
            failing[model.id,] = sum(bool(worker.failing_check) for worker in model.workers) - quarantined[model.id,]
        yield gauge("corral_workers_quarantined", "Workers that a check has taken out.", ("model",), quarantined)
        yield gauge("corral_workers_failing_checks", "Workers that fail a check, and stay in.", ("model",), failing)

    def metrics(self) -> Iterator[Metric]:
        revision, is_up = self.snapshot.revision, self._database.is_available
        age_secs = time.monotonic() - self._confirmed_at
        yield single("corral_snapshot_revision", "The revision of the fleet that this process acts on.", revision)
        yield single("corral_snapshot_age_seconds", "Since the database last confirmed that revision.", age_secs)
        yield single("corral_database_up", "1 unless this process's last read or last write failed.", is_up)

    def nudge(self) -> None:
        self._nudge.set()

    async def run(self) -> NoReturn:
        await repeat(self._catch_up, _POLL_SECS, self._nudge)

    async def _load(self) -> None:
        began_at = time.monotonic()
        snapshot = await self._database.read(snapshots.load, self.snapshot)
        if snapshot is not self.snapshot:
            if self._deliver:
                await self._deliver(snapshot)
            if snapshot.rollbacks > self.snapshot.rollbacks:
                log.warning("The database no longer has revision %d, so it was read whole", self.snapshot.revision)
                self._rolled_back.set()
            self.snapshot = snapshot
        self._confirmed_at, self._failure = began_at, None

    async def _catch_up(self) -> None:
        known = self.snapshot
        changes = (await self.current()).revision - known.revision
        # A snapshot costs time in proportion to the fleet, so pause to let a burst of changes share one.
        await asyncio.sleep(min(changes * _PAUSE_PER_CHANGE_SECS, _POLL_SECS))

    async def hold_drains_after_rollbacks(self) -> NoReturn:
        """The rows of routers may have been lost too. A loop of its own, so that a locked database stalls no read."""
        await repeat(self._hold_drains, _POLL_SECS, self._rolled_back)

    async def _hold_drains(self) -> None:
        if (rollbacks := self.snapshot.rollbacks) > self._rollbacks_held_for:
            await self._database.write(routers.hold_drains, "the database has lost revisions")
            self._rollbacks_held_for = rollbacks

    def _on_commit(self, changes: Changes) -> None:
        if changes.revision is not None:
            self.nudge()
