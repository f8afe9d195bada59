"""A router's lease, and the reports from which drains are proven."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn, Protocol

from corral.domain.routers import RouterReport
from corral.domain.snapshot import Snapshot
from corral.domain.workers import Traffic
from corral.jobs.periodic import repeat
from corral.store import routers, usage
from corral.store.calls import StoreUnavailable
from corral.store.database import Database, Transaction
from corral.telemetry.meter import Meter

_REPORT_SECS = 1.0
_IDLE_REPORT_SECS = 3.0


class Reporting(Protocol):
    #: Set when a drain may be waiting for this router's next report.
    drain_news: asyncio.Event
    meter: Meter
    snapshot: Snapshot

    def report(self) -> RouterReport: ...


class Reporter:
    def __init__(self, database: Database, router: Reporting, router_id: str, address: str) -> None:
        self._database = database
        self._router = router
        self._router_id = router_id
        self._address = address
        self._sent: RouterReport | None = None
        self._sent_at = 0.0
        self._number = 0

    async def join(self) -> None:
        await self._database.write(routers.join, self._router_id, self._address)

    async def report(self) -> None:
        report = replace(self._router.report(), stamp=self._router.snapshot.stamp)
        if report == self._sent and time.monotonic() - self._sent_at < _IDLE_REPORT_SECS:
            return
        # If the outcome stays unknown, the next report is sent whole.
        sent, self._sent = self._sent, None
        self._number += 1
        known = sent.traffic if sent else {}
        changed = {worker_id: now for worker_id, now in report.traffic.items() if now != known.get(worker_id)}
        await self._database.write(self._store, report, changed if sent else None, self._number)
        self._sent, self._sent_at = report, time.monotonic()

    def _store(self, tx: Transaction, whole: RouterReport, changed: dict[str, Traffic] | None, number: int) -> None:
        news = whole if changed is None else replace(whole, traffic=changed)
        if not routers.report(tx, self._router_id, news, number, is_difference=changed is not None):
            routers.rejoin(tx, self._router_id, self._address, whole, number)

    async def report_usage(self) -> None:
        """What cannot be written is dropped: a gap in a chart is better than counting twice."""
        if slots := self._router.meter.take():
            await self._database.write(usage.add, slots)

    async def send_last_report(self) -> None:
        """Best effort: this report only saves the request counts, so its failure must not fail the shutdown."""
        with suppress(StoreUnavailable):
            await self.report()
            await self.report_usage()

    async def run(self) -> NoReturn:
        await repeat(self.report, _REPORT_SECS, self._router.drain_news)
