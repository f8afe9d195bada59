"""A worker, and a router that reports only when a test tells it to."""

from types import SimpleNamespace

import pytest

from corral.domain.routers import RouterReport
from corral.domain.snapshot import Snapshot
from corral.domain.specs import DrainOptions, WorkerRequest
from corral.domain.workers import Traffic
from corral.fleet import commands
from corral.fleet.reporter import Reporter
from corral.store import routers, snapshots, workers


class Router:
    """With one worker."""

    def __init__(self, database, name, worker_id):
        self.database, self.worker_id = database, worker_id
        self.snapshot, self.in_flight, self.sent = Snapshot(), 0, 0
        self.reporter = Reporter(database, self, name, name)

    def report(self):
        traffic = {self.worker_id: Traffic(self.in_flight), "gone": Traffic(requests_total=self.sent)}
        return RouterReport(self.snapshot.revision, traffic)

    async def load(self):
        self.snapshot = await self.database.read(snapshots.load, self.snapshot)

    async def send(self):
        self.sent += 1  # or an idle router would not report yet
        await self.reporter.report()

    async def sync(self):
        await self.load()
        await self.send()


@pytest.fixture
async def fleet(database, monkeypatch):
    monkeypatch.setattr(routers, "LEASE_SECS", 1000)
    worker_id = (await database.write(commands.add, WorkerRequest("http://gpu:1"), "test", "test")).worker.id
    router = Router(database, "a", worker_id)
    await router.reporter.join()
    await router.sync()

    async def status():
        return (await database.read(workers.require, worker_id)).status

    def drain(command=commands.drain, timeout_secs=60):
        return database.write(command, worker_id, DrainOptions(), timeout_secs, "test")

    return SimpleNamespace(worker_id=worker_id, router=router, status=status, drain=drain)
