import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.corral import FAST_PROBES, MODEL, content, error, routed_to
from tests.support.http_engine import answering
from tests.support.waiting import wait_for


def event_kinds(corral):
    return [event["kind"] for event in reversed(corral.get("/events")["events"])]


def wait_for_probes(engine, count):
    goal = len(engine.probes) + count
    wait_for(lambda: len(engine.probes) >= goal)


def test_with_default_settings_a_worker_that_dies_idle_goes_out_with_the_reason(corral, http_engine):
    engine = http_engine()
    worker_id = corral.add(engine.url)
    engine.stop()
    corral.wait_worker(worker_id, status="not_ready", last_error="cannot connect: connection refused")


def test_a_worker_that_comes_back_serves_at_once(start_corral, any_engine):
    corral, engine = start_corral(*FAST_PROBES), any_engine()
    worker_id = corral.add(engine.url)
    assert corral.chat().ok
    engine.stop()
    corral.wait_worker(worker_id, status="not_ready", is_healthy=False)
    assert "1 not_ready" in error(corral.chat(), 503)["message"]
    assert corral.request("GET", "/readiness").status_code == 503
    engine.start()
    corral.wait_worker(worker_id, status="ready", last_error=None)
    assert content(corral.chat()) == engine.answer
    assert event_kinds(corral) == ["worker.added", "job.succeeded", "worker.not_ready", "worker.ready"]


def test_two_misses_are_forgiven_and_write_nothing(start_corral, http_engine):
    corral, engine = start_corral(*FAST_PROBES), http_engine()
    corral.add(engine.url)
    statuses = [500, 500, 200, 500, 500]

    async def flaky(request):
        return await answering(statuses.pop(0) if statuses else 200)(request)

    engine.routes["/health"] = flaky
    wait_for(lambda: not statuses)
    wait_for_probes(engine, 5)
    assert event_kinds(corral) == ["worker.added", "job.succeeded"]


def test_a_worker_that_hangs_goes_out_by_its_own_health_settings(corral, http_engine):
    engine = http_engine()
    worker_id = corral.add(engine.url)
    engine.routes["/health"] = lambda request: asyncio.Event().wait()
    health = {"timeout_secs": 0.1, "check_interval_secs": 0.1}
    corral.accept("PATCH", f"/workers/{worker_id}", {"health": health})
    corral.wait_worker(worker_id, status="not_ready", last_error="no answer within 0.1 s")
    corral.accept("PATCH", f"/workers/{worker_id}", {"health": {"disable_health_check": True}})
    corral.wait_worker(worker_id, status="ready")


def test_another_model_behind_the_url_replaces_the_old_name(start_corral, http_engine):
    corral, engine = start_corral("--health-check-interval-secs", 0.1), http_engine()
    worker_id = corral.add(engine.url)
    wait_for_probes(engine, 5)
    engine.stop()
    corral.wait_worker(worker_id, status="not_ready")
    engine.models = ["successor"]
    engine.start()
    assert corral.wait_worker(worker_id, status="ready")["model_id"] == "successor"
    assert corral.chat("successor").ok
    assert error(corral.chat(MODEL), 404)["code"] == "model_not_found"


def test_a_model_loaded_later_is_routed_too(start_corral, http_engine):
    corral, engine = start_corral(*FAST_PROBES), http_engine()
    corral.add(engine.url)
    engine.models = [MODEL, "adapter"]
    wait_for(lambda: corral.chat(MODEL).raise_for_status() or corral.chat("adapter").ok)


def test_a_model_whose_tokenizer_cannot_be_had_is_not_served_with_the_old_one(start_corral, grpc_engine):
    corral, engine = start_corral(*FAST_PROBES), grpc_engine()
    worker_id = corral.add(engine.url)
    engine.serves_tokenizer, engine.model = False, "successor"
    wait_for(lambda: "no usable tokenizer for successor" in (corral.worker(worker_id)["last_error"] or ""))
    assert corral.model_names() == []
    engine.serves_tokenizer = True
    wait_for(lambda: corral.model_names() == ["successor"])
    corral.wait_worker(worker_id, status="ready", last_error=None)


@pytest.mark.parametrize("name", [MODEL, "renamed"])
def test_no_other_model_answers_to_a_name_in_the_spec(start_corral, http_engine, name):
    corral, engine = start_corral(*FAST_PROBES), http_engine()
    worker_id = corral.add(engine.url, models=[{"id": name}])
    assert corral.chat(name).ok
    engine.models = ["successor"]
    wait_for(lambda: f"no longer lists {MODEL}" in (corral.worker(worker_id)["last_error"] or ""))
    error(corral.chat(name), 503)
    engine.models = [MODEL]
    corral.wait_worker(worker_id, status="ready")
    assert corral.chat(name).json()["model"] == MODEL


def test_the_base_model_does_not_answer_for_an_unloaded_adapter(start_corral, http_engine):
    corral, engine = start_corral(*FAST_PROBES), http_engine(models=[MODEL, "adapter"])
    corral.add(engine.url, models=[{"id": MODEL}, {"id": "adapter"}])
    engine.models = [MODEL]
    wait_for(lambda: corral.model_names() == [MODEL])
    wait_for_probes(engine, 20)
    assert (corral.model_names(), corral.get("/jobs?workflow=refresh")["total"]) == ([MODEL], 1)


def test_a_spec_whose_update_failed_takes_effect_once_it_can(start_corral, http_engine):
    corral, engine = start_corral(*FAST_PROBES), http_engine()
    worker_id = corral.add(engine.url)
    engine.routes["/v1/models"] = answering(200, "<html>")
    spec = {"url": engine.url, "models": [{"id": "renamed"}]}
    corral.finish(corral.accept("PUT", f"/workers/{worker_id}", spec), "failed")
    engine.routes.clear()
    wait_for(lambda: corral.model_names() == ["renamed"])


def test_a_request_stuck_on_a_worker_that_goes_down_moves_once_another_is_ready(start_corral, http_engine):
    corral, stuck, other = start_corral(*FAST_PROBES), http_engine(), http_engine()
    worker_id = corral.add(stuck.url)
    stuck.gate.clear()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(corral.chat)
        wait_for(lambda: stuck.running)
        stuck.routes["/health"] = answering(500)
        corral.wait_worker(worker_id, status="not_ready", load=1)
        corral.add(other.url)
        assert routed_to(waiting.result()) == other.url


def test_a_probe_in_flight_cannot_undo_a_drain(start_corral, http_engine):
    corral, engine, witness = start_corral(*FAST_PROBES), http_engine(), http_engine(models=["witness"])
    worker_id = corral.add(engine.url)
    asked = []

    async def changed_models(request):
        asked.append(True)
        await engine.pass_gate()
        return await answering(200, '{"data": [{"id": "successor"}]}')(request)

    engine.gate.clear()
    engine.routes["/v1/models"] = changed_models
    wait_for(lambda: asked)
    corral.drain(worker_id)
    engine.gate.set()
    corral.add(witness.url)
    wait_for_probes(witness, 5)
    assert corral.worker(worker_id)["status"] == "drained"


def test_when_the_prober_sees_a_whole_model_down_lately_answering_workers_are_tried(start_corral, http_engine):
    corral, used, unused = start_corral(*FAST_PROBES), http_engine(), http_engine()
    used_id = corral.add(used.url)
    assert corral.chat().ok
    unused_id = corral.add(unused.url)
    for engine, worker_id in [(used, used_id), (unused, unused_id)]:
        engine.routes["/health"] = answering(500)
        corral.wait_worker(worker_id, status="not_ready")
    assert {routed_to(corral.chat()) for _ in range(4)} == {used.url}

    unused.routes.clear()
    corral.wait_worker(unused_id, status="ready")
    assert {routed_to(corral.chat()) for _ in range(4)} == {unused.url}


def test_another_process_takes_over_probing(start_corral, http_engine):
    first, engine = start_corral(*FAST_PROBES), http_engine()
    worker_id = first.add(engine.url)
    wait_for_probes(engine, 3)
    second = start_corral(*FAST_PROBES)
    first.kill()
    engine.stop()
    second.wait_worker(worker_id, status="not_ready")


def test_past_the_set_rate_only_a_worker_with_its_own_interval_keeps_its_pace(start_corral, http_engine):
    corral, slowed, exempt = start_corral(*FAST_PROBES, "--health-checks-per-sec", 0.0001), http_engine(), http_engine()
    corral.add(slowed.url)
    corral.add(exempt.url, health={"check_interval_secs": 0.1})
    before = len(slowed.probes)
    wait_for_probes(exempt, 20)
    assert len(slowed.probes) == before
