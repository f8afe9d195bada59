from tests.support.corral import MODEL, Corral, content, error, steps
from tests.support.http_engine import answering
from tests.support.waiting import wait_for


def test_a_worker_that_is_ready_is_already_routed(corral, any_engine):
    engine = any_engine()
    worker_id = corral.post_worker(engine.url)["worker_id"]
    corral.wait_worker(worker_id, status="ready")
    assert content(corral.chat()) == engine.answer


def test_a_dead_url_is_pending_then_failed_and_retry_works(start_corral, any_engine):
    corral, engine = start_corral("--worker-startup-timeout-secs", 2), any_engine(started=False)
    accepted = corral.post_worker(engine.url)
    worker_id = accepted["worker_id"]
    assert [(w["id"], w["status"]) for w in corral.get("/workers")["workers"]] == [(worker_id, "pending")]

    job = corral.finish(accepted, "failed")
    assert job["error_code"] == "startup_timeout" and "refused" in job["error"]
    worker = corral.worker(worker_id)
    assert worker["status"] == worker["job_status"]["status"] == "failed"
    assert "connection refused" in worker["last_error"]

    engine.start()
    corral.finish(corral.accept("POST", f"/jobs/{job['id']}/retry"))
    assert corral.worker(worker_id)["last_error"] is None
    assert content(corral.chat()) == engine.answer


def test_dead_urls_hold_up_no_one_and_join_when_they_come_up(start_corral, http_engine):
    corral = start_corral("--job-queue-concurrency", 1)
    late = [http_engine(started=False) for _ in range(3)]
    ids = [corral.post_worker(engine.url)["worker_id"] for engine in late]
    corral.add(http_engine().url)
    assert corral.chat().ok
    corral.wait_worker(ids[1], status="pending", last_error="cannot connect: connection refused")
    late[1].start()
    corral.wait_worker(ids[1], status="ready")


def test_an_engine_that_is_loading_is_waited_for(corral, http_engine, grpc_engine):
    over_http, over_grpc = http_engine(), grpc_engine()
    over_http.routes["/health"] = answering(503, "Loading model")
    over_grpc.healthy = False
    ids = [corral.post_worker(engine.url)["worker_id"] for engine in (over_http, over_grpc)]
    corral.wait_worker(ids[0], status="pending", last_error="GET /health answered 503: Loading model")
    corral.wait_worker(ids[1], status="pending", last_error="still warming up")
    over_http.routes.clear()
    over_grpc.healthy = True
    for worker_id in ids:
        corral.wait_worker(worker_id, status="ready", last_error=None)


def test_an_engine_that_is_healthy_before_it_has_models_is_waited_for(corral, http_engine):
    engine = http_engine(models=[])
    engine.routes["/v1/models"] = answering(503, "loading")
    accepted = corral.post_worker(engine.url)
    wait_for(lambda: steps(corral.job(accepted))["detect_backend"]["attempts"] > 3)
    engine.routes.clear()
    wait_for(lambda: steps(corral.job(accepted))["probe_model_info"]["attempts"] > 3)
    assert "lists no models" in corral.worker(accepted["worker_id"])["last_error"]
    engine.models = [MODEL]
    corral.finish(accepted)


def test_corral_cannot_be_its_own_worker_but_can_be_anothers(corral, http_engine, cleanup, tmp_path):
    corral.add(http_engine().url)
    assert "leads back to Corral itself" in corral.finish(corral.post_worker(f"{corral.url}/v1"), "failed")["error"]

    outer = Corral(tmp_path / "outer")
    cleanup.callback(outer.kill)
    outer.add(corral.url)
    assert outer.chat().ok
    looping = corral.post_worker(outer.url, priority=99)
    assert corral.finish(looping, "failed")["error_code"] == "check_failed"
    corral.ok("PUT", f"/models/{MODEL}", {"checks": []})
    corral.finish(corral.accept("POST", f"/jobs/{looping['job_id']}/retry"))
    assert error(outer.chat(), 508)["code"] == "routing_loop"


def test_a_pending_worker_that_is_deleted_never_serves(corral, http_engine):
    engine = http_engine()
    engine.gate.clear()

    async def slow_health(request):
        await engine.pass_gate()
        return await answering(200)(request)

    engine.routes["/health"] = slow_health
    registration = corral.post_worker(engine.url)
    wait_for(lambda: engine.probes)
    corral.finish(corral.accept("DELETE", registration["location"]))
    engine.gate.set()

    corral.add(http_engine(models=["other"]).url)
    assert corral.finish(registration, "cancelled")["error_code"] == "superseded"
    assert corral.model_names() == ["other"]
    error(corral.request("POST", f"/jobs/{registration['job_id']}/retry"), 409)
    assert corral.add(engine.url) != registration["worker_id"]


def test_cancelling_a_registration_fails_the_worker_and_resume_mends_it(corral, http_engine):
    engine = http_engine(started=False)
    accepted = corral.post_worker(engine.url)
    assert corral.accept("POST", f"/jobs/{accepted['job_id']}/cancel")["state"] == "cancelled"
    worker = corral.worker(accepted["worker_id"])
    assert (worker["status"], worker["last_error"]) == (
        "failed",
        "register cancelled: asked for by anonymous",
    )
    error(corral.request("POST", f"/jobs/{accepted['job_id']}/cancel"), 409)
    engine.start()
    corral.finish(corral.accept("POST", f"{accepted['location']}/resume"))
    assert corral.chat().ok


def test_a_step_that_may_fail_does_not_fail_the_registration(corral, http_engine):
    engine = http_engine("sglang")

    async def answer_once(request):
        engine.routes["/server_info"] = drop
        return await answering(200, '{"model_path": "m", "version": "1"}')(request)

    async def drop(request):
        request.transport.abort()
        return await answering(200)(request)

    engine.routes["/server_info"] = answer_once
    accepted = corral.post_worker(engine.url, health={"disable_health_check": True})
    assert steps(corral.finish(accepted))["expand_ranks"]["state"] == "failed"
    assert corral.chat().ok


def test_the_first_policy_label_chooses_the_models_policy(corral, http_engine):
    corral.add(http_engine().url, labels={"policy": "consistent_hashing"})
    corral.add(http_engine().url, labels={"policy": "round_robin"})
    assert corral.get(f"/models/{MODEL}")["policy"] == {"regular": "consistent_hashing"}
