"""Workers that go wrong while they serve."""

import json

import pytest

from tests.support.corral import MODEL, content, routed_to
from tests.support.http_engine import answering
from tests.support.waiting import wait_for
from tests.telemetry.signals import scrape

SUM = {"name": "sum", "prompt": "What is 2 + 2?", "expect": "four", "every_secs": 0.5}
SAME = {"name": "same", "compare": "peers", "every_secs": 0.5}
RIGHT, GARBAGE = "It is four, of course.", "!!!! <b>zzz</b> !!!! zzz"


def start_fleet(corral, make_engine, count, *checks):
    engines = [make_engine() for _ in range(count)]
    for engine in engines:
        engine.answer, engine.passes_checks = RIGHT, False
        engine.id = corral.add(engine.url)
    corral.ok("PUT", f"/models/{MODEL}", {"policy": "round_robin", "checks": checks or None})
    return engines


def statuses(corral):
    return [worker["status"] for worker in corral.get("/workers")["workers"]]


def more_checks(engine, count):
    goal = len(engine.checks) + count
    wait_for(lambda: len(engine.checks) >= goal)


@pytest.mark.parametrize("check", [SUM, SAME], ids=["expect", "peers"])
def test_one_of_three_that_answers_garbage_is_out_until_it_is_mended(corral, any_engine, check):
    bad, *good = start_fleet(corral, any_engine, 3, check)
    more_checks(bad, 1)
    bad.answer = GARBAGE
    info = corral.wait_worker(bad.id, status="not_ready")
    assert info["quarantine"]["reason"] == info["last_error"]
    assert info["quarantine"]["check"] == check["name"]
    assert GARBAGE.startswith(info["quarantine"]["got"][:10])
    assert {routed_to(corral.chat()) for _ in range(6)} == {engine.url for engine in good}
    assert scrape(corral)("corral_workers_quarantined", model=MODEL) == 1
    assert "quarantined" in corral.cli("workers").stdout

    bad.answer = RIGHT
    assert corral.wait_worker(bad.id, status="ready")["quarantine"] is None
    for kind in ("worker.quarantined", "worker.released"):
        assert [event["worker_id"] for event in corral.events(kind)] == [bad.id]


def test_it_takes_one_failed_check_and_its_repeat(corral, http_engine):
    bad, *_ = start_fleet(corral, http_engine, 3, SUM | {"every_secs": 3})
    more_checks(bad, 1)
    bad.answer, before = GARBAGE, len(bad.checks)
    corral.wait_worker(bad.id, status="not_ready")
    assert len(bad.checks) - before in (2, 3)  # the third would be a try at releasing it


def test_when_all_fail_one_check_they_stay_in_and_it_is_reported(corral, http_engine):
    engines = start_fleet(corral, http_engine, 3, SUM)
    for engine in engines:
        engine.answer = GARBAGE
    wait_for(lambda: all(worker["failing_check"] for worker in corral.get("/workers")["workers"]))
    more_checks(engines[0], 4)
    assert (statuses(corral), corral.events("worker.quarantined")) == (["ready"] * 3, [])
    assert len(corral.events("check.suspected")) == 1
    assert scrape(corral)("corral_workers_failing_checks", model=MODEL) == 3

    for engine in engines:
        engine.answer = RIGHT
    wait_for(lambda: corral.events("check.recovered"))
    wait_for(lambda: statuses(corral) == ["ready"] * 3)


def test_disagreement_never_takes_out_more_than_half(corral, http_engine):
    engines = start_fleet(corral, http_engine, 4, SAME)
    more_checks(engines[3], 2)
    for number, engine in enumerate(engines[:3]):
        engine.answer = f"{number} {GARBAGE}"
    wait_for(lambda: sum(bool(w["failing_check"] or w["quarantine"]) for w in corral.get("/workers")["workers"]) >= 3)
    more_checks(engines[3], 4)
    assert statuses(corral).count("ready") >= 2


def test_real_errors_bring_a_check_at_once(start_corral, http_engine):
    corral = start_corral("--disable-circuit-breaker")
    bad, _ = start_fleet(corral, http_engine, 2, SUM | {"every_secs": 86_400})
    wait_for(lambda: any(check.headers["x-corral-check"] == "sum" for check in bad.checks))
    bad.on_chat(answering(500, "CUDA error"))
    wait_for(lambda: content(corral.chat()) == RIGHT and corral.worker(bad.id)["quarantine"])
    assert "CUDA error" in corral.worker(bad.id)["quarantine"]["reason"]


def test_a_quarantine_outlives_a_restart_and_ends_with_its_check(start_corral, http_engine):
    corral = start_corral()
    bad, _ = start_fleet(corral, http_engine, 2, SUM)
    bad.answer = GARBAGE
    since = corral.wait_worker(bad.id, status="not_ready")["quarantine"]["since"]
    corral.kill()
    corral = start_corral()
    assert corral.worker(bad.id)["quarantine"]["since"] == since
    corral.ok("PUT", f"/models/{MODEL}", {"checks": []})
    corral.wait_worker(bad.id, status="ready", quarantine=None)


def test_a_drained_worker_gets_no_check(corral, http_engine):
    drained, other = start_fleet(corral, http_engine, 2, SUM, SAME)
    corral.finish(corral.drain(drained.id))
    more_checks(other, 2)  # one that was on its way has arrived by now
    before = len(drained.checks)
    more_checks(other, 6)
    assert len(drained.checks) == before


def test_a_worker_is_released_only_by_passing(corral, http_engine):
    bad, good = start_fleet(corral, http_engine, 2, SAME)
    more_checks(bad, 3)
    bad.answer = GARBAGE
    corral.wait_worker(bad.id, status="not_ready")
    corral.finish(corral.drain(good.id))  # so there is no peer to compare it with
    more_checks(bad, 2)
    bad.routes = {f"/v1/{route}": answering(404) for route in ("chat/completions", "completions", "embeddings")}
    more_checks(bad, 6)
    assert corral.events("worker.released") == []
    corral.finish(corral.accept("POST", f"/workers/{good.id}/resume"))
    corral.finish(corral.drain(bad.id))
    assert len(corral.events("worker.released")) == 1


def test_a_fault_that_reaches_all_of_them_a_little_apart_leaves_all_in(corral, http_engine):
    engines = start_fleet(corral, http_engine, 3, SUM)
    for engine in engines:
        engine.answer = GARBAGE
        wait_for(lambda engine=engine: corral.worker(engine.id)["last_error"])
    wait_for(lambda: statuses(corral) == ["ready"] * 3)
    assert len(corral.events("check.suspected")) == 1


def test_the_first_worker_to_be_ready_does_not_outvote_those_that_came_with_it(corral, http_engine):
    corral.finish(corral.apply(json.dumps({"models": {MODEL: {"checks": [SAME | {"every_secs": 86_400}]}}})))
    bad, *good = [http_engine() for _ in range(3)]
    bad.answer = GARBAGE
    bad_id = corral.add(bad.url)
    for accepted in [corral.post_worker(engine.url) for engine in good]:
        corral.finish(accepted)
    assert corral.wait_worker(bad_id, status="not_ready")["quarantine"]["code"] == "disagrees"
