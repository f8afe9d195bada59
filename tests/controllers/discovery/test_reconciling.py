"""Rounds of discovery on a database with no job runner, so that every job stays open until the test ends it."""

from types import SimpleNamespace

import pytest

from corral.admin.fleets import exported
from corral.controllers.discovery import reconciling
from corral.controllers.discovery.reconciling import reconcile
from corral.domain.snapshot import Snapshot
from corral.domain.specs import DrainOptions, WorkerPatch, WorkerRequest
from corral.fleet import commands
from corral.fleet.feed import SnapshotFeed
from corral.jobs import transitions
from corral.jobs.workflow import Fail
from corral.store import discovery, jobs, leases, routers, snapshots, workers
from corral.store.discovery import Problem
from corral.workflows.definitions import REGISTER, REMOVE, UPDATE
from tests.controllers.discovery.documents import pod


class Registry:
    def __init__(self, database):
        self.write = database.write

    async def follow(self, *pods, api_key=None):
        """Gives the workflows of the jobs that the round began, which a second round must not add to."""
        _, before = await self.write(jobs.page, limit=1)
        for _ in range(2):
            self.problems = await self.write(reconcile, Snapshot(), {pod.uid: pod for pod in pods}, 60, api_key)
        found, after = await self.write(jobs.page, limit=None)
        self.last_job = found[0] if found else None
        (self.worker,) = (await self.write(snapshots.load, Snapshot())).workers.values()
        return [job.workflow for job in found[: after - before]]


@pytest.fixture
def registry(database):
    return Registry(database)


async def test_a_pods_changes_keep_an_operators_edits_and_drain(registry):
    assert await registry.follow(pod("a")) == ["register"]
    worker_id = registry.worker.id
    await registry.write(commands.patch, worker_id, WorkerPatch(priority=7, labels={"smg.ai/pod-uid": None}), "op")
    await registry.write(commands.drain, worker_id, DrainOptions(reason="mine"), 60, "op")
    assert await registry.follow(pod("a", ready=False)) == []
    assert await registry.follow(pod("a", labels={"role": "prefill"})) == ["update"]
    assert await registry.follow() == [] and await registry.follow(pod("a", labels={"role": "prefill"})) == []
    worker = registry.worker
    assert (worker.id, worker.spec.worker_type, worker.spec.priority) == (worker_id, "prefill", 7)
    assert (worker.status, worker.drain_reason) == ("draining", "mine")

    await registry.write(routers.settle_drains)
    assert await registry.follow() == ["remove"]
    assert await registry.follow(pod("a", labels={"role": "prefill"})) == []


async def test_a_removal_is_called_off_by_its_pods_return_and_tried_again_once_proven(registry):
    await registry.follow(pod("a"))
    assert await registry.follow(pod("a", {"smg.ai/worker-ports": "x"})) == [], "a bad edit removes nothing"
    assert await registry.follow() == ["remove"]
    assert await registry.follow(pod("a")) == ["resume"]
    assert await registry.follow(pod("a", deletionTimestamp="now")) == ["remove"]
    await registry.write(transitions.cancel, REMOVE, registry.last_job, "as at its deadline", "op")
    assert await registry.follow() == []
    await registry.write(routers.settle_drains)
    assert await registry.follow() == ["remove"]


async def test_a_new_pod_at_an_old_address_cuts_requests_only_once_the_old_pod_is_gone(registry):
    old, new = pod("old", creationTimestamp="1"), pod("new", creationTimestamp="2")
    await registry.follow(old)
    assert await registry.follow(old, new) == ["remove"] and not registry.last_job.params["force"]
    assert "The newer pod team/new has" in registry.problems[0].detail
    assert await registry.follow(new) == ["remove"] and registry.last_job.params["force"]
    await registry.write(workers.delete, registry.worker.id)
    assert await registry.follow(new) == ["register"]


async def test_a_worker_that_another_source_takes_over_is_left_alone(registry):
    await registry.follow(pod("a"))
    await registry.follow()
    await registry.write(commands.add, WorkerRequest("http://127.0.0.1:8000"), "api", "op")
    assert await registry.follow() == [] and await registry.follow(pod("b")) == []
    assert await registry.write(discovery.set_problems, registry.problems) == registry.problems != []
    assert await registry.write(discovery.set_problems, registry.problems) == [], "it is news only once"


async def test_a_lease_that_another_has_had_cannot_be_renewed(database):
    await database.write(leases.acquire, "lease", "first", -1)
    assert await database.write(leases.renew, "lease", "first", -1)
    assert await database.write(leases.acquire, "lease", "second", -1)
    assert not await database.write(leases.renew, "lease", "first", 10)


async def test_a_failed_registration_is_tried_again_while_its_pod_is_ready(registry, monkeypatch):
    await registry.follow(pod("a"))
    await registry.write(transitions.cancel, REGISTER, registry.last_job, "as at its deadline", "op")
    assert await registry.follow(pod("a")) == [] and registry.worker.status == "failed"
    monkeypatch.setattr(reconciling, "RETRY_SECS", -1)
    assert await registry.follow(pod("a", ready=False)) == []
    assert await registry.follow(pod("a")) == ["resume"]


async def test_workers_get_the_key_and_follow_its_change(registry):
    for api_key, begun, kept in [("one", ["register"], "one"), ("two", ["update"], "two"), (None, [], "two")]:
        assert (await registry.follow(pod("a"), api_key=api_key), registry.worker.api_key) == (begun, kept)


async def test_workers_of_pods_are_not_exported_and_are_a_problem_while_nobody_discovers(registry, database):
    await registry.follow(pod("a"))
    feed = SnapshotFeed(database, None)
    assert (await exported(SimpleNamespace(database=database, feed=feed)))[0]["pools"] == {}
    [problem] = await database.read(discovery.standing_problems)
    assert "no process is discovering" in problem.title
    await database.write(leases.acquire, discovery.LEASE, "holder", 60)
    assert await database.read(discovery.standing_problems) == []


async def test_a_problem_is_news_again_when_its_cause_changes(database):
    for detail, code, is_news in [("refused", "down", True), ("reset", "down", False), ("reset", "denied", True)]:
        assert bool(await database.write(discovery.set_problems, [Problem("cluster", "Down", detail, code)])) == is_news


async def test_a_key_that_the_engine_refuses_is_tried_again_only_after_a_pause(registry, monkeypatch):
    await registry.follow(pod("a"), api_key="old")
    await registry.write(workers.transition, registry.worker.id, "activate")
    assert await registry.follow(pod("a"), api_key="typo") == ["update"]

    def refuse(tx):
        job = jobs.require(tx, registry.last_job.id)
        transitions.checkpoint(tx, UPDATE, job, UPDATE.steps[0], Fail("refused"))

    await registry.write(refuse)
    assert await registry.follow(pod("a"), api_key="typo") == []
    assert registry.worker.api_key == "old"
    monkeypatch.setattr(reconciling, "RETRY_SECS", 0)
    assert await registry.follow(pod("a"), api_key="typo") == ["update"]
