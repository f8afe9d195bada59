import pytest

from tests.support.corral import MODEL, bearer, error, steps
from tests.support.traffic import traffic
from tests.support.visitor import Visitor, text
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


def bulk(corral, action, **selector):
    """The ids of the workers that the job left alone."""
    accepted = corral.accept("POST", "/maintenance", {"action": action, **(selector or {"pool": "chat"})})
    skipped = steps(corral.finish(accepted))["take_turns"]["output"]["skipped"]
    assert accepted["skipped"] == skipped
    return [worker["worker_id"] for worker in skipped]


@pytest.mark.parametrize("reason", ["do not resume", None])
def test_a_bulk_job_leaves_alone_what_was_drained_separately(corral, engines, reason):
    held = engines[1]
    corral.finish(corral.drain(held.id, reason=reason))
    assert bulk(corral, "drain", pool="chat", reason="upgrade") == [held.id]
    assert bulk(corral, "resume") == bulk(corral, "resume", worker_ids=[e.id for e in engines]) == [held.id]
    assert held.url in corral.cli("workers", "resume", "--pool", "chat", "--wait").stderr
    assert statuses(corral) == ["ready", "drained", "ready", "ready", "ready"]
    assert corral.worker(held.id)["drain_reason"] == reason
    assert {event["worker_id"] for event in corral.get("/events?kind=worker.skipped")["events"]} == {held.id}
    corral.finish(corral.accept("POST", f"/workers/{held.id}/resume"))


def test_a_bulk_resume_undoes_the_drains_of_its_own_or_a_wider_selection(corral, engines):
    zone_b, ids = {"pool": "chat", "labels": {"zone": "b"}}, [engine.id for engine in engines]
    bulk(corral, "drain", **zone_b, reason="bad switch")
    assert bulk(corral, "resume") == bulk(corral, "drain", pool="chat", reason="upgrade") == [ids[1], ids[3]]
    corral.finish(corral.drain(ids[2], reason="bad disk"))
    assert bulk(corral, "resume", pool="chat", labels={"zone": "a"}) == [ids[2]]
    assert bulk(corral, "resume", **zone_b) == []
    assert statuses(corral) == ["ready", "ready", "drained", "ready", "ready"]
    assert bulk(corral, "resume", worker_ids=[ids[2]]) == []
    assert statuses(corral) == ["ready"] * 5


def test_a_bulk_resume_leaves_another_callers_drain(guarded, http_engine):
    worker_id = guarded.add(http_engine().url, pool="chat")
    colleague = bearer(guarded.make_key("colleague", "admin")["key"])
    guarded.finish(guarded.request("POST", f"/workers/{worker_id}/drain", {}, colleague).json())
    assert bulk(guarded, "resume") == [worker_id]


def test_a_forced_bulk_drain_waits_for_a_separate_drain_and_cuts_nothing_there(corral, http_engine):
    engine = http_engine()
    worker_id = corral.add(engine.url)
    engine.gate.clear()
    stream = corral.open_stream()
    own = corral.drain(worker_id)
    rolling = corral.accept("POST", "/maintenance", {"action": "drain", "pool": "default", "force": True})
    wait_for(lambda: steps(corral.job(rolling))["take_turns"]["waiting_for"])
    engine.gate.set()
    assert stream.finish().text == engine.answer
    corral.finish(own)
    corral.finish(rolling)


def test_a_colleague_may_finish_a_bulk_drain_but_not_take_it_over(guarded, http_engine):
    worker_id = guarded.add(http_engine().url, pool="chat")
    own, colleague = guarded.headers, bearer(guarded.make_key("colleague", "admin")["key"])
    for repeats_the_drain in (False, True):
        guarded.headers = own
        bulk(guarded, "drain", pool="chat", reason="do not resume")
        guarded.headers = colleague
        if repeats_the_drain:
            assert bulk(guarded, "drain", pool="chat", reason="upgrade") == [worker_id]
        assert bulk(guarded, "resume") == [worker_id] * repeats_the_drain
    guarded.wait_worker(worker_id, status="drained", drain_reason="do not resume")


def test_resuming_a_whole_table_in_the_ui_leaves_a_worker_with_a_reason(corral, engines):
    corral.finish(corral.drain(engines[0].id, reason="do not resume"))
    corral.finish(corral.drain(engines[1].id))
    assert engines[0].url in text(Visitor(corral).post("/ui/workers/bulk", verb="resume", all="true"))
    corral.wait_worker(engines[1].id, status="ready")
    assert corral.worker(engines[0].id)["status"] == "drained"
