"""What the control plane counts, and who may read it."""

import json
import sqlite3
from contextlib import closing

import grpc

from tests.support.corral import HELLO, MODEL, NO_PROBES, bearer, error
from tests.support.http_engine import DONE, WORDS, answering, chunk
from tests.support.waiting import wait_for
from tests.telemetry.signals import scrape

USAGE = {"prompt_tokens": 20, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 16}}


def after(corral, requests):
    """A request is counted just after its answer."""
    wait_for(lambda: scrape(corral)("corral_requests_total") == requests, lambda: scrape(corral).text)
    return scrape(corral)


def tokens(metrics, model):
    return [metrics(f"corral_{kind}_tokens_total", model=model) for kind in ("prompt", "cached", "output")]


def test_tokens_and_their_times_are_counted_over_both_protocols(corral, http_engine, grpc_engine):
    over_http, over_grpc = http_engine(), grpc_engine("other")
    corral.add(over_http.url)
    corral.add(over_grpc.url)

    over_http.gate.clear()
    stream = corral.open_stream()
    metrics = scrape(corral)
    assert metrics("corral_requests_open") == metrics("corral_time_to_first_token_seconds_count", model=MODEL) == 1
    assert metrics.by("worker", "corral_legs_in_flight") == {over_http.url: 1, over_grpc.url: 0}
    assert metrics("corral_token_gap_seconds_count", model=MODEL) == 0
    over_http.gate.set()
    stream.finish()
    metrics = after(corral, 1)
    assert metrics("corral_requests_open") == metrics("corral_legs_in_flight") == 0
    assert 1 <= metrics("corral_token_gap_seconds_count", model=MODEL) < len(WORDS)
    assert tokens(metrics, MODEL) == [0, 0, len(WORDS)]

    last = f"data: {json.dumps({'choices': [], 'usage': USAGE})}\n\n".encode()
    events = chunk("One") + chunk(" two", "stop") + last + DONE
    over_http.on_chat(answering(200, events.decode(), content_type="text/event-stream"))
    corral.open_stream().finish()
    over_http.on_chat(answering(200, json.dumps({"usage": USAGE})))
    corral.chat()
    assert tokens(after(corral, 3), MODEL) == [40, 32, len(WORDS) + 4]

    over_grpc.cached_tokens, over_grpc.answer = 3, [50, 51, 52, 53, 54, 55]
    usage = corral.chat("other", max_tokens=5).json()["usage"]
    assert corral.chat("other", max_tokens=5, n=2).ok
    metrics = after(corral, 5)
    assert tokens(metrics, "other") == [2 * usage["prompt_tokens"], 6, 15]
    assert metrics("corral_time_to_first_token_seconds_count", model="other") == 2
    assert metrics("corral_token_gap_seconds_count", model="other") == 4  # none from the two choices
    assert metrics.by("model", "corral_request_duration_seconds_bucket", le="+Inf") == {MODEL: 3, "other": 2}
    assert metrics.by("status", "corral_requests_total", route="/v1/chat/completions") == {"200": 5}
    assert metrics.by("worker", "corral_legs_total") == {over_http.url: 3, over_grpc.url: 2}

    over_grpc.ending = grpc.StatusCode.INTERNAL
    assert corral.open_stream(model="other", max_tokens=99).finish().error
    assert after(corral, 6).by("status", "corral_requests_total", model="other") == {"200": 2, "500": 1}


def test_failures_queues_and_the_fleet_are_counted(start_corral, http_engine):
    limits = ("--cb-failure-threshold", 1, "--cb-timeout-duration-secs", 600, "--max-concurrent-requests", 1)
    corral, bad, good = start_corral(*NO_PROBES, *limits), http_engine(), http_engine()
    assert scrape(corral)("corral_jobs_total", state="failed") == 0
    bad.on_chat(answering(500))
    ids = [corral.add(bad.url, priority=99), corral.add(good.url)]
    assert corral.chat().ok
    metrics = after(corral, 1)
    assert metrics("corral_failovers_total", model=MODEL) == 1
    assert metrics.by("worker", "corral_leg_faults_total") == {bad.url: 1, good.url: 0}
    assert metrics.by("worker", "corral_circuit_state") == {bad.url: 2, good.url: 0}
    assert metrics("corral_request_errors_total") is None

    good.gate.clear()
    with corral.unanswered_chat(), corral.unanswered_chat():
        wait_for(lambda: scrape(corral)("corral_requests_queued") == 1)
    after(corral, 3)
    good.on_chat(answering(400))
    corral.chat()
    metrics = after(corral, 4)
    assert metrics.by("status", "corral_requests_total", model=MODEL) == {"200": 1, "499": 2, "400": 1}
    assert metrics.by("code", "corral_request_errors_total") == {"worker_error": 1}

    corral.finish(corral.post_worker(http_engine(api_key="right").url, api_key="wrong"), "failed")
    wait_for(lambda: scrape(corral).by("state", "corral_jobs_total") == {"succeeded": 2, "failed": 1})
    metrics = scrape(corral)
    assert metrics("corral_steps_total", step="activate", outcome="succeeded") == 2
    assert metrics("corral_steps_total", outcome="failed") >= 1
    assert metrics("corral_job_duration_seconds_count") == 3
    assert metrics("corral_model_ready", model=MODEL) == 1

    for worker_id in ids:
        corral.finish(corral.drain(worker_id))
        corral.wait_worker(worker_id, status="drained")
    metrics = scrape(corral)
    by_status = metrics.by("status", "corral_workers", role="regular")
    assert {status: count for status, count in by_status.items() if count} == {"drained": 2, "failed": 1}
    assert metrics("corral_model_ready", model=MODEL) == 0

    for worker_id in ids:
        corral.finish(corral.accept("DELETE", f"/workers/{worker_id}"))
    wait_for(lambda: not any(f'"{gone}"' in scrape(corral).text for gone in (bad.url, good.url, MODEL)))


def test_no_client_can_add_a_series_or_read_without_a_key(guarded, http_engine):
    guarded.add(http_engine().url)
    guarded.ok("PUT", f"/models/{MODEL}", {"aliases": ["nickname"]})
    viewer, user = (guarded.make_key(role, role)["key"] for role in ("viewer", "inference"))

    def misbehave(word):
        guarded.chat(word, {"x-request-id": word})
        guarded.chat(headers=bearer(word))
        guarded.chat("nickname")
        guarded.request("POST", f"/v1/{word}?{word}", {"model": MODEL, "messages": HELLO})
        guarded.request("GET", f"/v1/models/{word}")
        guarded.request("PUT", "/v1/completions", data=word)
        guarded.request("GET", f"/{word}")

    def series(metrics):
        return {(one.name, *one.labels.items()) for one in metrics.samples}

    misbehave("made-up")
    before = after(guarded, 6)
    misbehave("another")
    assert series(after(guarded, 12)) == series(before)
    assert before.by("model", "corral_requests_total") == {MODEL: 2, "": 4}
    assert before.by("route", "corral_requests_total") == {"/v1/chat/completions": 3, "/v1/completions": 1, "other": 2}
    assert before("corral_request_errors_total", code="invalid_api_key") == 1

    assert error(guarded.request("POST", "/metrics"), 405)["code"] == "method_not_allowed"
    guarded.headers = {}
    keys = [{}, bearer("wrong"), bearer(user), bearer(viewer)]
    assert [guarded.request("GET", "/metrics", headers=key).status_code for key in keys] == [401, 401, 403, 200]


def test_the_snapshots_age_grows_while_the_database_cannot_be_read(start_corral):
    corral = start_corral("--only", "router")
    assert error(corral.request("GET", "/metrics", headers={"host": "evil.example"}), 403)["code"] == "foreign_host"
    assert scrape(corral)("corral_jobs_running") is None
    with closing(sqlite3.connect(corral.data_dir / "corral.db", timeout=30, isolation_level=None)) as database:
        database.execute("ALTER TABLE registry RENAME TO hidden")
        wait_for(lambda: scrape(corral)("corral_snapshot_age_seconds") > 1.5)
        database.execute("ALTER TABLE hidden RENAME TO registry")
    wait_for(lambda: scrape(corral)("corral_snapshot_age_seconds") < 1.5)
