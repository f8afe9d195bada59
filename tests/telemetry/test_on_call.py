"""What the log and the metrics say, at their defaults, of the worker that is in trouble."""

import asyncio
from importlib.metadata import version

from tests.support.corral import FAST_PROBES, MODEL, NO_CHECKS, bearer, error
from tests.support.waiting import wait_for
from tests.telemetry.signals import JSON_LOG, ended, records, scrape
from tests.telemetry.troubles import fail_a_check, stick_a_drain


def test_dead_workers_are_logged_and_named(start_corral, http_engine):
    corral = start_corral("--log-format", "json", *FAST_PROBES)
    engines = [http_engine() for _ in range(3)]
    first, second, _ = ids = [corral.add(engine.url, pool="chat") for engine in engines]
    assert corral.chat().ok and records(corral) == [], "routine work logs nothing"

    for engine in engines[:2]:
        engine.stop()
    wait_for(lambda: len(records(corral, level="warning", kind="worker.not_ready")) == 2, lambda: corral.output)
    for worker_id, engine in zip(ids[:2], engines, strict=False):
        assert engine.url in records(corral, worker_id=worker_id)[0]["text"]
        corral.wait_worker(worker_id, status="not_ready")
    down = scrape(corral).by("worker", "corral_worker_status", status="not_ready", pool="chat", role="regular")
    assert down == {engine.url: 1 for engine in engines[:2]}

    engines[0].start()
    wait_for(lambda: records(corral, kind="worker.ready", worker_id=first))
    corral.finish(corral.accept("DELETE", f"/workers/{second}"))
    corral.wait_worker(first, status="ready")
    assert scrape(corral).by("status", "corral_worker_status") == {"ready": 2}
    assert engines[1].url not in scrape(corral).text


def test_a_drain_is_stuck_for_as_long_as_it_is(start_corral, http_engine, cleanup):
    corral, engine = start_corral("--log-format", "json"), http_engine()
    job = stick_a_drain(corral, engine, cleanup)
    [failure] = records(corral, level="warning", kind="job.failed", job_id=job["id"])
    assert engine.url in failure["text"] and "deadline" in failure["text"]

    # A later process, which has no count of failed jobs and has pruned the job, knows it too.
    later = start_corral("--only", "jobs", "--history-days", 1e-9)
    wait_for(lambda: corral.get("/jobs")["total"] == 0)
    wait_for(lambda: scrape(later).by("worker", "corral_worker_drain_stuck") == {engine.url: 1})

    corral.drain(job["worker_id"], timeout_secs=600)
    wait_for(lambda: scrape(later)("corral_worker_drain_stuck") is None, "a drain that has time left")
    assert scrape(later).by("status", "corral_worker_status") == {"draining": 1}


def test_a_quarantined_worker_is_logged_and_named(start_corral, http_engine):
    corral, bad, good = start_corral("--log-format", "json"), http_engine(), http_engine()
    good.answer = "four"
    corral.add(good.url)
    fail_a_check(corral, bad)
    labels = {"model": MODEL, "check": "sum", "quarantined": "true"}
    wait_for(lambda: scrape(corral).by("worker", "corral_worker_failing_check", **labels) == {bad.url: 1})
    wait_for(lambda: records(corral, level="warning", kind="worker.quarantined"))


def test_a_slow_worker_shows_in_its_own_wait(start_corral, http_engine):
    corral, slow, quick = start_corral("--policy", "round_robin", *NO_CHECKS), http_engine(), http_engine()

    async def late(request):
        await asyncio.sleep(0.2)
        return await slow.complete(request)

    slow.on_chat(late)
    for engine in (slow, quick):
        corral.add(engine.url)
    assert all(corral.chat().ok for _ in range(4))
    metrics = scrape(corral)
    assert metrics.by("worker", "corral_legs_answered_total", model=MODEL) == {slow.url: 2, quick.url: 2}
    waits = metrics.by("worker", "corral_leg_wait_seconds_total", model=MODEL)
    assert waits[slow.url] >= 0.39 and waits[quick.url] > 0


def test_request_lines_name_the_caller_and_not_its_key(start_corral, http_engine):
    corral, engine = start_corral(*JSON_LOG, "--disable-retries"), http_engine()
    corral.add(engine.url)
    key = corral.make_key("search team", "inference")["key"]
    assert corral.chat(headers=bearer(key) | {"x-request-id": "served"}).ok
    error(corral.chat(headers=bearer("not-a-key") | {"x-request-id": "refused"}), 401)
    engine.stop()
    assert not corral.chat(headers=bearer(key) | {"x-request-id": "failed"}).ok
    callers = [ended(corral, name)["caller"] for name in ("served", "refused", "failed")]
    assert callers == ["search team", "anonymous", "search team"]
    assert [record["caller"] for record in records(corral, message="try failed")] == ["search team"]
    assert key not in corral.output and "not-a-key" not in corral.output


def test_every_process_tells_its_version_and_is_not_taken_for_vllm(start_corral, http_engine):
    inner = start_corral()
    inner.add(http_engine().url)
    router = start_corral("--only", "router")
    assert router.get("/version")["corral_version"] == version("corral")
    assert scrape(router).by("version", "corral_build_info") == {version("corral"): 1}

    outer = start_corral(folder="outer")
    assert outer.worker(outer.add(router.url))["runtime_type"] == "generic"
    assert outer.chat().ok
