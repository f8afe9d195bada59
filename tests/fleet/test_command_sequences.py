"""Random commands against the store, with the real runner and routers stepped by hand, in any order."""

import asyncio
from contextlib import closing, suppress
from unittest.mock import Mock

import pytest
import sqlalchemy as sa
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from corral.checks.checker import Checker
from corral.domain.check_policy import CheckPolicy
from corral.domain.errors import Conflict, NotFound, Unavailable
from corral.domain.policies import Parameters
from corral.domain.snapshot import Snapshot
from corral.domain.specs import ROLES, DrainOptions, WorkerPatch, WorkerRequest
from corral.engines.http import HttpPool
from corral.fleet import commands, job_commands, processes
from corral.fleet.feed import SnapshotFeed
from corral.jobs.runner import Runner
from corral.routing.breaker import BreakerSettings
from corral.routing.request import RouteRequest
from corral.routing.table import RoutingTable
from corral.routing.target import Shared
from corral.store import jobs, routers, snapshots, tables, workers
from corral.store.backends import open_url
from corral.store.database import Database
from corral.store.sealing import Sealer
from corral.workflows.steps import CATALOG
from corral.workflows.steps.base import Services
from tests.support.corral import MODEL

MOVES = ["add", "drain", "remove", "resume", "put", "patch", "cancel", "retry", "crash", "end_request"]
MOVES += ["run_job", "sync", "report", "request"] * 2


def new_shared():
    return Shared(BreakerSettings(1, 1, 1), Mock(), Mock(), Mock())


class World:
    def __init__(self, database, http, urls):
        self.database, self.urls = database, urls
        policies = dict.fromkeys(ROLES, "round_robin")
        feed = SnapshotFeed(database, None)
        checker = Checker(Mock(), Mock(), CheckPolicy(has_builtin_check=False), lambda: feed.snapshot)
        services = Services(http, 600, 2, 60, 600, policies, database, feed, checker, Mock())
        self.runner = Runner(database, CATALOG, services, "runner")
        self.routers = [
            RoutingTable(policies, Parameters(), Shared(BreakerSettings(1, 1, 1), Mock(), Mock(), Mock()))
            for _ in range(2)
        ]
        self.requests, self.accepted = [], []

    async def begin(self):
        for n in range(2):
            await self.database.write(routers.join, str(n), str(n))
            await self.move("add", n)
            await self.move("run_job", 0)
        for n in range(2):
            await self.move("sync", n)
            await self.move("request", n)

    async def move(self, name, n):
        with suppress(Conflict, NotFound, Unavailable):
            await (getattr(self, name)(n) if hasattr(self, name) else self.command(name, n))

    async def command(self, name, n):
        request = WorkerRequest(self.urls[n % 2])
        worker = await self.database.read(workers.find_by_url, request.url)
        worker_id = worker.id if worker else "gone"
        call = {
            "add": (commands.add, request, "api"),
            "drain": (commands.drain, worker_id, DrainOptions(), 600),
            "remove": (commands.remove, worker_id, DrainOptions(), 600),
            "resume": (commands.resume, worker_id),
            "put": (commands.put, worker_id, request),
            "patch": (commands.patch, worker_id, WorkerPatch(cost=n + 1)),
        }[name]
        self.accepted.append((await self.database.write(*call, "test")).job.id)

    async def cancel(self, n):
        await self.database.write(job_commands.cancel, self.accepted[-1 - n % len(self.accepted)], "test")

    async def retry(self, n):
        await self.database.write(job_commands.retry, self.accepted[-1 - n % len(self.accepted)], "test")

    async def run_job(self, n):
        if due := await self.database.read(jobs.due):
            await self.runner.run(due[n % len(due)])

    async def crash(self, n):
        """A runner claims a job and dies with it."""
        if due := await self.database.read(jobs.due):
            await self.database.write(jobs.claim, due[n % len(due)], "doomed")

    async def sync(self, n):
        self.routers[n % 2].apply(await self.snapshot(), {})

    async def report(self, n):
        await self.database.write(routers.report, str(n % 2), self.routers[n % 2].report())

    async def request(self, n):
        self.requests.append(self.routers[n % 2].select(RouteRequest(MODEL, {})).answering)

    async def end_request(self, n):
        if self.requests:
            leg = self.requests.pop(n % len(self.requests))
            leg.release()

    async def snapshot(self):
        return await self.database.read(snapshots.load, Snapshot())

    async def check(self):
        fleet = (await self.snapshot()).workers
        for leg in self.requests:
            worker = fleet.get(leg.target.worker.id)
            assert worker and worker.status != "drained", "a request is on a worker that was called safe to stop"
        for worker in fleet.values():
            has_job = await self.database.read(jobs.open_for_worker, worker.id)
            assert worker.status != "pending" or has_job, "nothing will ever register it"
            assert worker.status != "failed" or worker.last_error

    async def settle(self):
        """With the requests ended and the dead runner's leases over, every job ends."""
        while self.requests:
            await self.end_request(0)
        await self.database.write(processes.retire, "doomed")
        for _ in range(len(self.accepted) + 2):
            for n in range(2):
                await self.sync(n)
                await self.report(n)
            if not await self.database.read(jobs.due):
                break
            await self.run_job(0)
        assert not [job for job in [await self.database.read(jobs.require, id) for id in self.accepted] if job.is_open]
        assert {worker.status for worker in (await self.snapshot()).workers.values()} <= {"ready", "failed", "drained"}


async def play(backend, urls, moves):
    with backend.engine.begin() as connection:
        for table in (tables.workers, tables.jobs, tables.routers):
            connection.execute(sa.delete(table))
    http = HttpPool()
    try:
        with closing(Database(backend, Sealer("secret"))) as database:
            world = World(database, http, urls)
            await world.begin()
            for name, n in moves:
                await world.move(name, n)
                await world.check()
            await world.settle()
    finally:
        await http.close()


@pytest.fixture
def setting(database_url, http_engine):
    return open_url(database_url), [http_engine().url for _ in range(2)]


@settings(derandomize=True, max_examples=25, deadline=None, suppress_health_check=list(HealthCheck))
@given(moves=st.lists(st.tuples(st.sampled_from(MOVES), st.integers(0, 3)), min_size=15, max_size=40))
def test_no_order_of_commands_cuts_a_request_or_strands_a_job(setting, moves):
    asyncio.run(play(*setting, moves))


async def test_requests_on_a_worker_that_a_restore_lost_hold_up_its_successors_drain(database, http_engine):
    http = HttpPool()
    world = World(database, http, [http_engine().url] * 2)
    await world.begin()
    await database.write(workers.delete, world.requests[0].target.worker.id)
    for move in ("add", "run_job", "drain"):
        await world.move(move, 0)
    for expected in ("draining", "drained"):
        for n in range(2):
            await world.sync(n)
            await world.report(n)
        assert [worker.status for worker in (await world.snapshot()).workers.values()] == [expected]
        while world.requests:
            await world.end_request(0)
    await http.close()
