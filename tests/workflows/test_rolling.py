"""Running a declared workflow over many workers."""

import pytest

from tests.support.corral import MODEL, error, steps
from tests.support.http_engine import ANSWER, answering
from tests.support.traffic import traffic
from tests.support.waiting import wait_for

OUT, BACK = {"name": "out", "drain": {}}, {"name": "back", "resume": {}}
ASK = {"name": "ask", "approval": {}}


@pytest.fixture
def engines(corral, http_engine):
    started = [http_engine() for _ in range(4)]
    for engine in started:
        engine.id = corral.add(engine.url, pool="chat")
    corral.ok("PUT", f"/models/{MODEL}", {"policy": "round_robin"})
    return started


def statuses(corral):
    return [worker["status"] for worker in corral.get("/workers")["workers"]]


def asked(corral, count):
    wait_for(lambda: len(corral.events("job.awaiting_approval")) >= count)
    return corral.events("job.awaiting_approval")


def test_a_roll_keeps_to_max_unavailable_and_loses_no_request(corral, engines, receiver):
    corral.declare("upgrade", OUT, {"name": "install", "http": {"url": receiver.hook}}, ASK, BACK)
    with traffic(corral, ANSWER):
        accepted = corral.run("upgrade", pool="chat", max_unavailable=2)
        for count, expected in [
            (2, ["drained", "drained", "ready", "ready"]),
            (4, ["ready", "ready", "drained", "drained"]),
        ]:
            assert len(asked(corral, count)) == count
            assert statuses(corral) == expected
            corral.accept("POST", f"/jobs/{accepted['job_id']}/approve")
        assert steps(corral.finish(accepted))["roll"]["output"] == {"workers": 4, "skipped": []}
    assert statuses(corral) == ["ready"] * 4
    assert [body["worker"]["status"] for body in receiver.bodies] == ["drained"] * 4
    assert len(set(receiver.keys)) == 4


def test_a_roll_stops_at_the_first_failure_and_a_retry_goes_on_from_there(corral, engines, receiver, start_receiver):
    pager = start_receiver()
    page = {"name": "page", "http": {"url": pager.hook}}
    corral.declare("upgrade", OUT, {"name": "install", "http": {"url": receiver.hook}}, BACK, on_failure=[page])
    receiver.replies = [{"status": 200}, {"status": 400, "text": "no such version"}]
    result = corral.cli("run", "upgrade", "--pool", "chat", "--param", "version=2", "--wait")
    assert result.returncode == 1
    assert f"1 worker(s) done and 2 not reached, at {engines[1].url}" in result.stderr
    assert statuses(corral) == ["ready", "drained", "ready", "ready"]
    assert [(body["worker"]["id"], body["params"]) for body in pager.bodies] == [(engines[1].id, {"version": "2"})]

    # Its hook counts on a drained worker, so the retry drains it again.
    corral.finish(corral.accept("POST", f"/workers/{engines[1].id}/resume"))
    [parent] = [job for job in corral.get("/jobs?workflow=upgrade")["jobs"] if not job["worker_id"]]
    corral.finish(corral.accept("POST", f"/jobs/{parent['id']}/retry"))
    assert [body["worker"]["id"] for body in receiver.bodies] == [engines[n].id for n in (0, 1, 1, 2, 3)]
    assert {body["worker"]["status"] for body in receiver.bodies} == {"drained"}
    assert (statuses(corral), len(pager.requests)) == (["ready"] * 4, 1)


def test_a_roll_leaves_alone_what_someone_else_drained(corral, engines):
    corral.declare("upgrade", OUT, ASK, BACK)
    corral.finish(corral.drain(engines[0].id, reason="do not resume"))
    accepted = corral.run("upgrade", pool="chat")
    assert [one["worker_id"] for one in accepted["skipped"]] == [engines[0].id]
    assert asked(corral, 1)[0]["worker_id"] == engines[1].id
    assert error(corral.request("POST", "/jobs", {"workflow": "upgrade"}), 409)["code"] == "run_in_progress"
    corral.finish(corral.drain(engines[1].id, reason="bad fan"))
    corral.accept("POST", f"/jobs/{accepted['job_id']}/approve")
    assert "bad fan" in corral.finish(accepted, "failed")["error"]
    assert statuses(corral) == ["drained", "drained", "ready", "ready"]

    named = corral.run("upgrade", worker_ids=[engines[0].id])
    asked(corral, 2)
    corral.accept("POST", f"/jobs/{named['job_id']}/approve")
    corral.finish(named)
    assert statuses(corral) == ["ready", "drained", "ready", "ready"]


def test_a_hook_does_not_run_on_a_worker_that_was_put_back(corral, engines, receiver):
    corral.declare("upgrade", OUT, ASK, {"name": "install", "http": {"url": receiver.hook}}, BACK)
    accepted = corral.run("upgrade")
    asked(corral, 1)
    corral.finish(corral.accept("POST", f"/workers/{engines[0].id}/resume"))
    corral.accept("POST", f"/jobs/{accepted['job_id']}/approve")
    corral.finish(accepted, "failed")
    assert ([child["error_code"] for child in corral.children(accepted)], receiver.requests) == (["not_drained"], [])


def test_cancelling_a_roll_lets_its_current_worker_finish(corral, engines):
    corral.declare("upgrade", OUT, ASK, BACK)
    accepted = corral.run("upgrade")
    [event] = asked(corral, 1)
    corral.accept("POST", f"/jobs/{accepted['job_id']}/cancel")
    corral.finish(corral.accept("POST", f"/jobs/{event['job_id']}/approve"))
    assert (statuses(corral), len(corral.children(accepted))) == (["ready"] * 4, 1)


def test_a_workflow_removes_its_workers_and_goes_on(corral, engines, receiver):
    tell = {"name": "tell", "http": {"url": receiver.hook}, "when": {"params": {"tell": True}}}
    corral.declare("retire", {"name": "go", "remove": {}}, {"name": "rest", "wait": {"secs": 0.1}}, tell)
    assert "select them" in error(corral.request("POST", "/jobs", {"workflow": "retire"}), 400)["message"]
    corral.finish(corral.run("retire", worker_ids=[engines[0].id]))
    accepted = corral.run("retire", pool="chat", params={"tell": "true"})
    assert MODEL in accepted["warning"]
    corral.finish(accepted)
    assert (statuses(corral), [body["worker"]["url"] for body in receiver.bodies]) == ([], [e.url for e in engines[1:]])


def test_a_watch_holds_real_errors_against_those_of_the_peers(start_corral, http_engine):
    corral = start_corral("--disable-circuit-breaker", "--policy", "round_robin", "--retry-budget-ratio", 1)
    flaky, sound = http_engine(), http_engine()
    flaky_id, sound_id = corral.add(flaky.url), corral.add(sound.url)
    corral.declare("soak", {"name": "soak", "watch": {"secs": 3, "min_requests": 2}})
    with traffic(corral, ANSWER, clients=1):
        accepted = corral.run("soak", worker_ids=[sound_id])
        corral.finish(accepted)
        assert steps(corral.children(accepted)[0])["soak"]["output"]["worker"]["errors"] == 0
        flaky.on_chat(answering(500))  # it still passes its checks
        assert "and its peers 0 of" in corral.finish(corral.run("soak", worker_ids=[flaky_id]), "failed")["error"]


def test_with_too_little_traffic_checks_stand_in(corral, engines):
    corral.declare("soak", {"name": "soak", "watch": {"secs": 0.1}}, {"name": "again", "check": {}})
    one = {"worker_ids": [engines[0].id]}
    corral.finish(corral.run("soak", **one))
    assert len(engines[0].checks) == 3
    corral.ok("PUT", f"/models/{MODEL}", {"checks": []})
    accepted = corral.run("soak", **one)
    corral.finish(accepted, "failed")
    assert corral.children(accepted)[0]["error_code"] == "too_little_traffic"


def test_a_run_that_cannot_start_says_why(corral):
    corral.declare("upgrade", OUT, BACK)
    for body, code in [
        ({"workflow": "upgrad"}, "workflow_not_found"),
        ({"workflow": "drain"}, "builtin_workflow"),
        ({"workflow": "upgrade", "pool": "none"}, "no_workers_selected"),
        ({"workflow": "upgrade", "worker_ids": ["nobody"]}, "worker_not_found"),
        ({"workflow": "upgrade", "params": {"big": "x" * 100_000}}, "invalid_value"),
    ]:
        assert error(corral.request("POST", "/jobs", body), 400)["code"] == code
    assert corral.get("/jobs")["total"] == 0


def retry(corral, accepted, status=202):
    return corral.ok("POST", f"/jobs/{accepted['job_id']}/retry", status=status)


def test_a_roll_stops_while_the_failed_workers_on_failure_steps_run(corral, engines, receiver):
    install = {"name": "install", "http": {"url": receiver.hook}}
    corral.declare("upgrade", install, {"name": "rest", "wait": {"secs": 1}}, on_failure=[ASK])
    receiver.replies = [{"status": 400}]
    accepted = corral.run("upgrade", max_unavailable=2)
    wait_for(lambda: "1 of 4 workers are done" in (steps(corral.job(accepted))["roll"]["waiting_for"] or ""))
    corral.accept("POST", f"/jobs/{accepted['job_id']}/approve")
    assert "2 not reached" in corral.finish(accepted, "failed")["error"]


def test_a_retry_does_not_go_back_to_a_step_that_the_job_went_on_from(corral, engines, receiver):
    hook = {"http": {"url": receiver.hook}}
    corral.declare("own", OUT, {"name": "reboot", "on_failure": "continue", **hook}, BACK, {"name": "tell", **hook})
    receiver.replies = [{"status": 400}] * 2
    corral.finish(accepted := corral.run("own", worker_ids=[engines[0].id]), "failed")
    corral.finish(retry(corral, accepted))
    assert [body["step"] for body in receiver.bodies] == ["reboot", "tell", "tell"]


def test_a_retry_waits_for_its_slot_and_never_overlaps_another_run(corral, engines, receiver):
    corral.declare("upgrade", OUT, {"name": "install", "http": {"url": receiver.hook}}, BACK)
    receiver.replies = [{"status": 400}]
    corral.finish(accepted := corral.run("upgrade", max_unavailable=1), "failed")
    corral.finish(corral.accept("POST", f"/workers/{engines[0].id}/resume"))
    corral.finish(corral.drain(engines[3].id, reason="bad fan"))

    other = corral.run("upgrade", max_unavailable=1)
    assert retry(corral, accepted, 409)["error"]["code"] == "run_in_progress"
    corral.accept("POST", f"/jobs/{other['job_id']}/cancel")
    retry(corral, accepted)
    wait_for(lambda: "wait for one of these" in (steps(corral.job(accepted))["roll"]["waiting_for"] or ""))
    assert statuses(corral) == ["ready", "ready", "ready", "drained"]
    corral.finish(corral.accept("POST", f"/workers/{engines[3].id}/resume"))
    assert steps(corral.finish(accepted))["roll"]["output"]["workers"] == 3


def test_a_retry_goes_past_a_worker_that_someone_has_taken_over(corral, engines, receiver):
    corral.declare("upgrade", OUT, {"name": "install", "http": {"url": receiver.hook}}, BACK)
    receiver.replies = [{"status": 400}]
    corral.finish(accepted := corral.run("upgrade"), "failed")
    corral.finish(corral.drain(engines[0].id, reason="dead GPU"))
    [skipped] = steps(corral.finish(retry(corral, accepted)))["roll"]["output"]["skipped"]
    assert (skipped["worker_id"], len(receiver.requests)) == (engines[0].id, 4)


def test_a_retry_starts_afresh_once_on_failure_steps_have_drained_the_worker(corral, engines, receiver):
    corral.declare(
        "own", OUT, BACK, {"name": "smoke", "http": {"url": receiver.hook}}, on_failure=[OUT | {"name": "away"}]
    )
    receiver.replies = [{"status": 400}]
    corral.finish(accepted := corral.run("own"), "failed")
    corral.finish(retry(corral, accepted))
    assert (statuses(corral), len(set(receiver.keys))) == (["ready"] * 4, 5)


def test_one_workflow_does_not_undo_the_reasoned_drain_of_another(corral, engines):
    corral.declare("park", {"name": "out", "drain": {"reason": "do not resume"}})
    corral.declare("upgrade", OUT, BACK)
    corral.finish(corral.run("park", worker_ids=[engines[0].id]))
    corral.finish(corral.run("upgrade"))
    assert statuses(corral) == ["drained", "ready", "ready", "ready"]


def test_a_run_keeps_its_secrets_when_its_workflow_is_edited(start_corral, http_engine, receiver):
    corral = start_corral(env={"HOOK_URL": receiver.hook})
    _, held = (corral.add(http_engine().url) for _ in range(2))
    corral.finish(corral.drain(held))
    corral.declare("upgrade", OUT, {"name": "install", "http": {"url_env": "HOOK_URL"}}, BACK)
    accepted = corral.run("upgrade", max_unavailable=1)
    wait_for(lambda: corral.events("worker.skipped"))
    corral.declare("upgrade", OUT, BACK)
    corral.accept("POST", f"/workers/{held}/resume")
    corral.finish(accepted)
    assert len(receiver.requests) == 1
