"""The discovery loop. One process holds the lease, and watches the cluster for all."""

import asyncio
import logging
import time
from contextlib import suppress
from typing import NoReturn

from corral.domain.snapshot import Snapshot
from corral.fleet.discovery.reconciling import RETRY_SECS, reconcile
from corral.fleet.discovery.selection import Selection
from corral.fleet.discovery.watching import PodWatch, View
from corral.fleet.service import Fleet
from corral.jobs.periodic import repeat, stop
from corral.store import discovery, leases
from corral.store.database import Transaction
from corral.store.discovery import LEASE, Problem

log = logging.getLogger(__name__)

_LEASE_SECS = 10.0
_RENEW_SECS = 3.0
_POLL_SECS = 0.5
# A round costs time in proportion to the fleet, so a burst of changes shares one.
_PAUSE_SECS = 0.1


class _LeaseLost(Exception):
    pass


class Discoverer:
    def __init__(self, fleet: Fleet, selection: Selection, holder: str) -> None:
        self._fleet = fleet
        self._selection = selection
        self._holder = holder

    async def run(self) -> NoReturn:
        # A process whose other flags are refused must not have changed the fleet.
        await self._fleet.started.wait()
        await repeat(self._take_a_turn, _RENEW_SECS)

    async def _take_a_turn(self) -> None:
        """Each turn lists afresh: what this process saw before another had the lease may be older than the registry."""
        if not await self._fleet.database.write(leases.acquire, LEASE, self._holder, _LEASE_SECS):
            return
        news = asyncio.Event()
        watch = PodWatch(self._selection, news.set)
        watching = asyncio.create_task(watch.run())
        try:
            await self._lead(watch, news)
        except _LeaseLost:
            log.warning("Another process has taken over discovery")
        finally:
            await stop([watching])

    async def _lead(self, watch: PodWatch, news: asyncio.Event) -> NoReturn:
        database, settled, renewed_at = self._fleet.database, None, time.monotonic()
        while True:
            news.clear()
            view, snapshot = watch.view, self._fleet.feed.snapshot
            # Time alone brings a round too, for registrations that have failed.
            state = view, snapshot.revision, time.monotonic() // RETRY_SECS
            if settled != state:
                for problem in await database.write(self._settle, snapshot, view):
                    log.warning("%s. %s", problem.title, problem.detail)
                settled, renewed_at = state, time.monotonic()
            elif time.monotonic() - renewed_at >= _RENEW_SECS:
                await database.write(self._renew)
                renewed_at = time.monotonic()
            await asyncio.sleep(_PAUSE_SECS)
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECS):
                    await news.wait()

    def _renew(self, tx: Transaction) -> None:
        if not leases.renew(tx, LEASE, self._holder, _LEASE_SECS):
            raise _LeaseLost

    def _settle(self, tx: Transaction, known: Snapshot, view: View) -> list[Problem]:
        """Gives the problems that are new."""
        self._renew(tx)
        if view == View():
            return []  # the last holder's problems stand until the cluster has been asked
        problems = []
        if view.failure:
            problems.append(Problem("cluster", "Discovery cannot follow the cluster's pods", view.failure))
        elif not view.pods:
            detail = f"Discovery looks in {self._selection.place}, with {self._selection.as_flags()}"
            problems.append(Problem("selection", "No pod matches a selector", detail))
        if view.pods is not None:
            problems += reconcile(tx, known, view.pods, self._fleet.drain_timeout_secs, self._selection.api_key)
        return discovery.set_problems(tx, problems)
