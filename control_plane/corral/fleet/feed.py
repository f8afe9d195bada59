"""Keeps this process's snapshot current."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import NoReturn

from corral.domain.snapshot import Snapshot
from corral.jobs.periodic import repeat
from corral.store import snapshots
from corral.store.database import Changes, Database
from corral.telemetry.fleet import fleet_metrics
from corral.telemetry.metrics import Metric

_POLL_SECS = 0.5
_PAUSE_PER_CHANGE_SECS = 0.02


class SnapshotFeed:
    def __init__(self, database: Database, deliver: Callable[[Snapshot], Awaitable[None]] | None) -> None:
        self.snapshot = Snapshot()
        self._confirmed_at = time.monotonic()
        self._database = database
        self._deliver = deliver
        self._lock = asyncio.Lock()
        self._nudge = asyncio.Event()
        database.on_commit(self._on_commit)

    async def current(self) -> Snapshot:
        """A snapshot no older than this call, which this process's router already uses."""
        async with self._lock:
            snapshot = await self._database.read(snapshots.load, self.snapshot)
            if snapshot is not self.snapshot:
                if self._deliver:
                    await self._deliver(snapshot)
                self.snapshot = snapshot
            self._confirmed_at = time.monotonic()
            return snapshot

    def metrics(self) -> Iterator[Metric]:
        return fleet_metrics(self.snapshot, time.monotonic() - self._confirmed_at)

    def nudge(self) -> None:
        self._nudge.set()

    async def run(self) -> NoReturn:
        await repeat(self._catch_up, _POLL_SECS, self._nudge)

    async def _catch_up(self) -> None:
        known = self.snapshot
        changes = (await self.current()).revision - known.revision
        # Each snapshot costs time in proportion to the fleet, so the heavier a burst, the more of it shares one.
        await asyncio.sleep(min(changes * _PAUSE_PER_CHANGE_SECS, _POLL_SECS))

    def _on_commit(self, changes: Changes) -> None:
        if changes.revision is not None:
            self.nudge()
