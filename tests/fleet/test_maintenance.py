import pytest

from tests.support.corral import MODEL, error, steps
from tests.support.traffic import traffic
from tests.support.waiting import wait_for


@pytest.fixture
def engines(corral, http_engine):
    """Four in the pool `chat`, in the zones a, b, a and b; then one in another pool."""
    made = [http_engine() for _ in range(4)] + [http_engine(models=["other"])]
    for engine, pool, zone in zip(made, ["chat"] * 4 + ["other"], "ababa", strict=True):
        engine.id = corral.add(engine.url, pool=pool, labels={"zone": zone})
    return made


def statuses(corral):
    return [worker["status"] for worker in corral.get("/workers")["workers"]]


def wait_until_blocked(corral, accepted, left):
    wait_for(
        lambda: (steps(corral.job(accepted))["take_turns"]["waiting_for"] or "").startswith(f"{left} worker(s) wait")
    )


def test_a_rolling_drain_moves_on_as_workers_come_back(corral, engines):
    with traffic(corral, engines[0].answer):
        rolling = corral.accept("POST", "/maintenance", {"action": "drain", "pool": "chat", "max_unavailable": 1})
        assert (rolling["worker_ids"], rolling["warning"]) == ([engine.id for engine in engines[:4]], None)
        for turn, engine in enumerate(engines[:4]):
            corral.wait_worker(engine.id, status="drained")
            if turn < 3:
                wait_until_blocked(corral, rolling, 3 - turn)
            assert statuses(corral) == ["drained" if other is engine else "ready" for other in engines]
            corral.accept("POST", f"/workers/{engine.id}/resume")
        corral.finish(rolling)


def test_a_worker_that_is_already_down_counts_and_cancel_stops_the_rest(corral, engines):
    corral.finish(corral.drain(engines[3].id))
    request = {"action": "drain", "pool": "chat", "max_unavailable": 2}
    rolling = corral.accept("POST", "/maintenance", request)
    wait_until_blocked(corral, rolling, 2)
    assert error(corral.request("POST", "/maintenance", request), 409)["code"] == "maintenance_in_progress"
    corral.accept("POST", f"/jobs/{rolling['job_id']}/cancel")
    corral.wait_worker(engines[0].id, status="drained")
    assert statuses(corral) == ["drained", "ready", "ready", "drained", "ready"]

    corral.finish(corral.accept("POST", "/maintenance", {"action": "resume", "pool": "chat"}))
    assert statuses(corral) == ["ready"] * 5


def test_a_rolling_resume_waits_for_each_engine(corral, engines):
    drain = corral.accept("POST", "/maintenance", {"action": "drain", "pool": "chat"})
    assert MODEL in drain["warning"]
    corral.finish(drain)
    engines[0].stop()
    rolling = corral.accept("POST", "/maintenance", {"action": "resume", "pool": "chat", "max_unavailable": 1})
    wait_until_blocked(corral, rolling, 3)
    assert statuses(corral) == ["pending", "drained", "drained", "drained", "ready"]
    engines[0].start()
    corral.finish(rolling)
    assert statuses(corral) == ["ready"] * 5


def test_a_drain_that_fails_halts_the_roll_until_it_is_retried(corral, http_engine):
    busy, idle = http_engine(), http_engine()
    busy_id = corral.add(busy.url)
    busy.gate.clear()
    stream = corral.open_stream()
    idle_id = corral.add(idle.url)
    request = {"action": "drain", "pool": "default", "max_unavailable": 1, "timeout_secs": 0}
    rolling = corral.accept("POST", "/maintenance", request)
    assert "deadline" in corral.finish(rolling, "failed")["error"]
    busy.gate.set()
    stream.finish()
    corral.wait_worker(busy_id, status="drained")
    corral.accept("POST", f"/jobs/{rolling['job_id']}/retry")
    wait_for(lambda: corral.get(f"/jobs?parent_id={rolling['job_id']}&state=succeeded")["total"])
    assert corral.worker(idle_id)["status"] == "ready"
    corral.accept("POST", f"/workers/{busy_id}/resume")
    corral.finish(rolling)
    assert statuses(corral) == ["ready", "drained"]


def test_from_the_shell_by_pool_and_label(corral, engines):
    assert corral.cli("workers", "drain", "--pool", "chat", "--selector", "zone=a", "--wait").returncode == 0
    assert statuses(corral) == ["drained", "ready", "drained", "ready", "ready"]
    assert corral.cli("workers", "resume", "--selector", "zone=a", "--max-unavailable", 1, "--wait").returncode == 0
    assert statuses(corral) == ["ready"] * 5
    assert "Name one WORKER" in corral.cli("workers", "drain").stderr


def test_a_selector_must_select_something(corral, engines):
    for request, cause in [
        ({"action": "drain"}, "by pool, labels or worker_ids"),
        ({"action": "drain", "pool": "caht"}, "No worker matches"),
        ({"action": "resume", "pool": "chat", "force": True}, "for a drain"),
        ({"action": "drain", "pool": "chat", "max_unavailable": 0}, "max_unavailable"),
    ]:
        assert cause in error(corral.request("POST", "/maintenance", request), 400)["message"]
    assert len(corral.ok("POST", "/maintenance?dry_run=true", {"action": "drain", "pool": "chat"})["worker_ids"]) == 4
    assert statuses(corral) == ["ready"] * 5
