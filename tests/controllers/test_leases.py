"""A controller that has lost its lease stops, and writes nothing."""

import asyncio
from types import SimpleNamespace

import pytest

from corral.controllers import base
from corral.controllers.base import Controller, LeaseLost
from corral.controllers.discovery import controller
from corral.controllers.discovery.controller import Discoverer, View
from corral.controllers.discovery.pods import Selection
from corral.domain.snapshot import Snapshot
from corral.jobs.periodic import stop
from corral.store import leases, snapshots
from tests.controllers.discovery.documents import SELECTORS, pod


@pytest.fixture
def hand_to(database):
    def move(tx, lease, holder):
        leases.release_all(tx, "self")
        leases.release_all(tx, "other")
        assert leases.acquire(tx, lease, holder, 1000)

    return lambda lease, holder: database.write(move, lease, holder)


async def test_leading_ends_with_the_lease_and_starts_afresh_with_the_next(database, hand_to, monkeypatch):
    monkeypatch.setattr(base, "_RENEW_SECS", 0.01)
    history = asyncio.Queue()

    class Idle(Controller):
        lease = "idle"

        async def lead(self):
            history.put_nowait("began")
            try:
                await asyncio.Event().wait()
            finally:
                history.put_nowait("ended")

    running = asyncio.create_task(Idle(database, "self").run())
    assert await history.get() == "began"
    await hand_to("idle", "other")
    assert await history.get() == "ended"
    await database.write(leases.release_all, "other")
    assert await history.get() == "began"
    await stop([running])


async def test_discovery_adds_no_worker_once_another_process_has_its_lease(database, hand_to, monkeypatch):
    watch = SimpleNamespace(view=View({"uid-a": pod("a")}), run=asyncio.Event().wait)
    monkeypatch.setattr(controller, "PodWatch", lambda *_: watch)
    fleet = SimpleNamespace(database=database, feed=SimpleNamespace(snapshot=Snapshot()), drain_timeout_secs=60)
    await hand_to(Discoverer.lease, "self")
    leading = asyncio.create_task(Discoverer(fleet, Selection(SELECTORS, None, 8000, None), "self").lead())
    while not (before := await database.read(snapshots.load, Snapshot())).workers:
        await asyncio.sleep(0.01)

    await hand_to(Discoverer.lease, "other")
    watch.view = View({"uid-b": pod("b", ip="127.0.0.2")})
    with pytest.raises(LeaseLost):
        await leading
    assert (await database.read(snapshots.load, Snapshot())).workers == before.workers
