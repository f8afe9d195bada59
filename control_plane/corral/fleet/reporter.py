"""A router's lease, and the reports from which drains are proven."""

import asyncio
import time
from contextlib import suppress
from typing import NoReturn, Protocol

from corral.domain.routers import RouterReport
from corral.jobs.periodic import repeat
from corral.store import routers, usage
from corral.store.database import Database, StoreUnavailable
from corral.telemetry.meter import Meter

_REPORT_SECS = 1.0
_IDLE_REPORT_SECS = 3.0


class Reporting(Protocol):
    #: Set when a drain may be waiting for this router's next report.
    drain_news: asyncio.Event
    meter: Meter

    def report(self) -> RouterReport: ...


class Reporter:
    def __init__(self, database: Database, router: Reporting, router_id: str, address: str) -> None:
        self._database = database
        self._router = router
        self._router_id = router_id
        self._address = address
        self._sent: RouterReport | None = None
        self._sent_at = 0.0

    async def join(self) -> None:
        await self._database.write(routers.join, self._router_id, self._address)

    async def report(self) -> None:
        report = self._router.report()
        if report == self._sent and time.monotonic() - self._sent_at < _IDLE_REPORT_SECS:
            return
        known = self._sent.traffic if self._sent else {}
        changed = {worker_id: now for worker_id, now in report.traffic.items() if now != known.get(worker_id)}
        # If the outcome stays unknown, the next report is sent whole.
        self._sent = None
        if await self._database.write(routers.report, self._router_id, RouterReport(report.revision, changed)):
            self._sent, self._sent_at = report, time.monotonic()
        else:
            # It was dismissed for dead. Its traffic went with its lease, so it reports whole, at once.
            await self.join()
            self._router.drain_news.set()

    async def report_usage(self) -> None:
        """What cannot be written is dropped: a gap in a chart is better than counting twice."""
        if slots := self._router.meter.take():
            await self._database.write(usage.add, slots)

    async def send_last_report(self) -> None:
        """For the sake of the request counts, which are not worth failing a shutdown over."""
        with suppress(StoreUnavailable):
            await self.report()
            await self.report_usage()

    async def run(self) -> NoReturn:
        await repeat(self.report, _REPORT_SECS, self._router.drain_news)
