"""The step `verify`: a worker is ready only once it has generated."""

import json

import grpc
import pytest
from aiohttp import web

from corral.domain.decoding import convert
from corral.domain.errors import InvalidRequest
from corral.domain.specs import ModelSettings
from tests.support.corral import MODEL, error, steps
from tests.support.http_engine import answering
from tests.support.waiting import wait_for


def set_checks(corral, *checks, **settings):
    """A model may be configured by a file before it has a worker."""
    corral.finish(corral.apply(json.dumps({"models": {MODEL: {"checks": checks, **settings}}})))


def outcomes(corral, accepted):
    return {one["name"]: one["outcome"] for one in steps(corral.finish(accepted))["verify"]["output"]["checks"]}


def test_the_builtin_check_is_short_greedy_marked_and_not_counted(corral, http_engine, grpc_engine):
    over_http, over_grpc = http_engine(), grpc_engine("other")
    over_grpc.passes_checks = False
    for engine in (over_http, over_grpc):
        accepted = corral.post_worker(engine.url)
        assert outcomes(corral, accepted) == {"generates": "passed"}
        assert corral.worker(accepted["worker_id"])["requests_total"] == 0
    [sent], [seen] = over_http.checks, over_grpc.seen
    assert (sent.headers["x-corral-check"], over_grpc.checks) == ("generates", ["generates"])
    assert {"max_tokens": 4, "temperature": 0}.items() <= json.loads(sent.body).items()
    assert seen["max_tokens"] == 4
    assert "corral_requests_total{" not in corral.request("GET", "/metrics").text


def test_a_client_cannot_pass_for_a_check(corral, http_engine):
    corral.add((engine := http_engine()).url)
    assert corral.chat(headers={"X-Corral-Check": "mine"}).status_code == 200
    assert (len(engine.checks), len(engine.requests)) == (1, 1)


def test_an_engine_that_fails_every_request_never_becomes_ready(corral, http_engine, grpc_engine):
    over_http, over_grpc = http_engine(), grpc_engine()
    over_http.on_chat(answering(500, "CUDA error"))
    over_grpc.refusal = grpc.StatusCode.INTERNAL
    over_http.passes_checks = over_grpc.passes_checks = False
    accepted = [corral.post_worker(engine.url) for engine in (over_http, over_grpc)]
    for one, said in zip(accepted, ("CUDA error", "scripted refusal"), strict=True):
        assert corral.finish(one, "failed")["error_code"] == "check_failed"
        assert said in corral.wait_worker(one["worker_id"], status="failed")["last_error"]
    over_http.routes.clear()
    corral.finish(corral.accept("POST", f"/jobs/{accepted[0]['job_id']}/retry"))
    assert corral.worker(accepted[0]["worker_id"])["status"] == "ready"


@pytest.mark.parametrize("status", [429, 503])
def test_an_engine_that_is_full_or_starting_is_waited_for(corral, http_engine, status):
    engine = http_engine()
    engine.passes_checks = False
    engine.on_chat(answering(status))
    accepted = corral.post_worker(engine.url)
    wait_for(lambda: len(engine.checks) > 3)
    assert corral.worker(accepted["worker_id"])["status"] == "pending"
    engine.routes.clear()
    corral.finish(accepted)


def test_the_check_is_of_a_kind_that_the_model_serves(corral, http_engine, grpc_engine):
    async def embedding(request):
        return web.json_response({"data": [{"embedding": [0.5, 0.25]}]})

    embedder, reranker, over_grpc = http_engine(), http_engine(models=["reranker"]), grpc_engine(kind="sglang")
    for engine in (embedder, reranker):
        engine.passes_checks = False
        engine.routes = {f"/v1/{route}": answering(400) for route in ("chat/completions", "completions", "embeddings")}
    embedder.routes["/v1/embeddings"] = embedding
    over_grpc.is_generation = over_grpc.passes_checks = False
    assert outcomes(corral, corral.post_worker(embedder.url)) == {"generates": "passed"}
    assert outcomes(corral, corral.post_worker(reranker.url)) == {"generates": "skipped"}
    assert outcomes(corral, corral.post_worker(over_grpc.url)) == {"generates": "passed"}
    assert (len(over_grpc.embedded), over_grpc.requests) == (1, [])


def test_a_worker_that_refuses_what_its_peers_take_is_not_admitted(corral, http_engine):
    corral.add(http_engine().url)
    engine = http_engine()
    engine.passes_checks = False
    engine.routes = {f"/v1/{route}": answering(403) for route in ("chat/completions", "completions", "embeddings")}
    assert "its peers take the request" in corral.finish(corral.post_worker(engine.url), "failed")["error"]


def test_no_check_is_sent_where_they_are_turned_off(start_corral, http_engine):
    paid, other = http_engine(), http_engine()
    corral = start_corral()
    set_checks(corral)
    corral.add(paid.url)
    start_corral("--disable-builtin-check", folder="other").add(other.url)
    assert paid.checks == other.checks == []
    assert corral.get("/fleet")["models"] == {MODEL: {"checks": []}}


def test_declared_checks_gate_a_registration_and_a_resume(corral, http_engine):
    set_checks(corral, {"name": "sum", "prompt": "What is 2 + 2?", "expect": "4|[Ff]our"})
    engine = http_engine()
    worker_id = corral.add(engine.url)
    corral.finish(corral.drain(worker_id))
    engine.answer = "<b>five</b>"
    job = corral.finish(corral.accept("POST", f"/workers/{worker_id}/resume"), "failed")
    assert "expected a match for '4|[Ff]our', and got '<b>five</b>'" in job["error"]
    assert corral.worker(worker_id)["status"] == "failed"
    assert {check.headers["x-corral-check"] for check in engine.checks} == {"sum"}


def test_a_worker_that_disagrees_with_its_peers_is_not_admitted(corral, any_engine):
    set_checks(corral, {"name": "same", "compare": "peers"})
    first, second, damaged = engines = [any_engine() for _ in range(3)]
    for engine in engines:
        engine.passes_checks = False
    damaged.answer = "zzzz qqqq zzzz"
    assert outcomes(corral, corral.post_worker(first.url)) == {"same": "skipped"}
    assert outcomes(corral, corral.post_worker(second.url)) == {"same": "passed"}
    assert "and its peers" in corral.finish(corral.post_worker(damaged.url), "failed")["error"]


def test_a_key_that_only_generation_refuses_is_not_put_in_force(corral, http_engine):
    engine = http_engine()
    worker_id = corral.add(engine.url)
    engine.passes_checks = False
    engine.on_chat(answering(401, "bad key: typo-key"))
    job = corral.finish(corral.accept("PATCH", f"/workers/{worker_id}", {"api_key": "typo-key"}), "failed")
    assert job["error_code"] == "api_key_refused"
    assert "typo-key" not in json.dumps(job)
    assert not corral.worker(worker_id)["has_api_key"]


@pytest.mark.parametrize(
    ("check", "param"),
    [
        ({"name": "a", "prompt": "x", "expect": "(unclosed"}, "checks[1].expect"),
        ({"name": "a", "prompt": "x", "expect": r"(a)\1"}, "checks[1].expect"),
        ({"name": "a", "prompt": "x", "messages": [{"role": "user", "content": "x"}]}, "checks[1].messages"),
        ({"name": "a\r\nX-Evil: 1"}, "checks[1].name"),
        ({"name": "first"}, "checks[1].name"),
        ({"name": "a", "every": 3}, "checks[1].every"),
    ],
)
def test_a_bad_check_is_refused_by_its_field(check, param):
    with pytest.raises(InvalidRequest) as caught:
        convert({"checks": [{"name": "first"}, check]}, ModelSettings)
    assert caught.value.param == param


def test_a_pattern_that_would_backtrack_for_ever_just_fails(corral, http_engine):
    set_checks(corral, {"name": "slow", "prompt": "x", "expect": "^(a+)+$"})
    engine = http_engine()
    engine.answer = "a" * 5000 + "!"
    assert corral.finish(corral.post_worker(engine.url), "failed")["error_code"] == "check_failed"
    assert error(corral.request("PUT", f"/models/{MODEL}", {"checks": [{}]}), 400)["param"] == "checks[0].name"
