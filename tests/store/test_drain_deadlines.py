"""A drain's deadline is judged by what routers report after they have seen the drain."""

import pytest

from corral.jobs.runner import Runner
from corral.store import jobs, routers
from corral.workflows.steps import CATALOG, draining


async def run(database, job):
    await database.write(jobs.wake_for_worker, job.subject.id)
    await Runner(database, CATALOG, None, "runner").run(job.id)
    job = await database.read(jobs.require, job.id)
    return job.state, job.error_code


@pytest.mark.parametrize("before", [0, 1])
@pytest.mark.parametrize(("after", "ending"), [(0, ("succeeded", None)), (1, ("failed", "drain_deadline_passed"))])
async def test_a_count_from_before_the_drain_decides_nothing(database, fleet, before, after, ending):
    fleet.router.in_flight = before
    await fleet.router.send()
    job = (await fleet.drain(timeout_secs=0)).job
    assert await run(database, job) == ("waiting", None)
    fleet.router.in_flight = after
    await fleet.router.sync()
    assert await run(database, job) == ending


async def test_a_router_that_seems_silent_at_the_deadline_gets_a_second_look(database, fleet, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(routers, "LEASE_SECS", -1)
        await fleet.router.send()
    job = (await fleet.drain(timeout_secs=0)).job
    assert await run(database, job) == ("waiting", None)
    await fleet.router.sync()
    assert await run(database, job) == ("succeeded", None)


async def test_a_router_that_reports_but_never_sees_the_drain_fails_it(database, fleet, monkeypatch):
    job = (await fleet.drain(timeout_secs=0)).job
    assert await run(database, job) == ("waiting", None)
    # The router's lease stays as long as it was, and the time that it is given to confirm is over.
    monkeypatch.setattr(routers, "LEASE_SECS", 0)
    monkeypatch.setattr(draining, "_SECOND_LOOK_SECS", 0)
    assert await run(database, job) == ("failed", "drain_unconfirmed")
