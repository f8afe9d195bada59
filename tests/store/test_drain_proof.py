import pytest

from corral.domain.routers import BlockingRouter, RouterReport
from corral.domain.specs import DrainOptions, WorkerRequest
from corral.domain.workers import Traffic
from corral.fleet import commands
from corral.store import routers, workers


@pytest.fixture
async def draining(database):
    for router in "ab":
        await database.write(routers.join, router, router)
    added = await database.write(commands.add, WorkerRequest("http://gpu:1"), "test", "test")
    return (await database.write(commands.drain, added.worker.id, DrainOptions(), 60, "test")).worker


@pytest.fixture
def status_after_report(database, draining):
    async def report(router, revision, in_flight):
        news = RouterReport(revision, {draining.id: Traffic(in_flight)})
        await database.write(routers.report, router, news)
        return (await database.read(workers.require, draining.id)).status

    return report


async def test_every_router_must_know_of_the_drain_and_be_idle(draining, status_after_report):
    revision = draining.drain_revision
    assert await status_after_report("a", revision, 0) == "draining"
    assert await status_after_report("b", revision - 1, 0) == "draining"
    assert await status_after_report("b", revision, 1) == "draining"
    assert await status_after_report("b", revision, 0) == "drained"


async def test_a_silent_router_is_no_proof(database, draining, status_after_report, monkeypatch):
    monkeypatch.setattr(routers, "LEASE_SECS", -1)
    await status_after_report("b", 0, 0)
    assert await status_after_report("a", draining.drain_revision, 0) == "draining"
    assert await database.read(routers.blocking, draining) == [BlockingRouter("b", 0, silent=True)]

    await database.write(routers.remove, "b")
    assert (await database.read(workers.require, draining.id)).status == "drained"


async def test_the_proof_of_an_earlier_drain_does_not_count(database, draining, status_after_report):
    await status_after_report("a", draining.drain_revision, 0)
    await database.write(commands.resume, draining.id, "test")
    again = (await database.write(commands.drain, draining.id, DrainOptions(), 60, "test")).worker
    assert await status_after_report("b", again.drain_revision, 0) == "draining"
    assert await status_after_report("a", again.drain_revision, 0) == "drained"


@pytest.mark.parametrize(
    ("reported_ago", "outage_ago", "expected"), [(1, 99, True), (5, 99, False), (20, 99, True), (20, 5, False)]
)
async def test_a_step_waits_for_new_reports_from_routers_that_may_be_alive(
    database, reported_ago, outage_ago, expected
):
    def ask(tx):
        now = tx.now
        tx.now = now - reported_ago
        routers.join(tx, "a", "a")
        tx.now, tx.secs_since_outage = now, outage_ago
        return routers.have_reported_since(tx, now - 2)

    assert await database.write(ask) == expected
