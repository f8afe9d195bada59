"""A request's id and its trace, over every kind of leg."""

import re

import grpc

from tests.support import team
from tests.support.corral import ADMIN_KEY, MODEL, NO_CHECKS, NO_PROBES, bearer, content
from tests.support.http_engine import answering
from tests.support.pictures import about
from tests.support.ports import HeldPort
from tests.telemetry.signals import JSON_LOG, PARENT_ID, TRACE_ID, TRACED, ended, records, scrape_worker

PROMPT = "My secret is swordfish"
SECRET_CHAT = [{"role": "user", "content": PROMPT}]


def traced(request_id):
    return {"x-request-id": request_id, **TRACED}


def test_each_leg_and_try_gets_the_id_and_a_span_of_its_own(start_corral, collector, http_engine, grpc_engine):
    corral = start_corral(*NO_PROBES, *JSON_LOG, *collector.flags)
    dead, failing, plain = http_engine(), http_engine(), grpc_engine()
    failing.on_chat(answering(500))
    for engine, priority in ((dead, 99), (failing, 98), (plain, 1)):
        corral.add(engine.url, priority=priority)
    dead.stop()
    pair = {role: http_engine("vllm", ["split"]) for role in ("prefill", "decode")}
    for role, engine in pair.items():
        corral.add(engine.url, worker_type=role)

    longest = "x" * 128  # which takes two bytes to say in HPACK
    moved = corral.chat(headers=traced(longest))
    assert (moved.status_code, moved.headers["x-request-id"]) == (200, longest)
    corral.open_stream(model="split", headers=traced("split")).finish()
    made = corral.chat("split", {"x-request-id": 'a "bad" id', "traceparent": "nonsense"}).headers["x-request-id"]
    assert re.fullmatch("[0-9a-f]{32}", made)
    pair["decode"].on_chat(answering(500))
    corral.chat("split", traced("failed"))
    assert corral.terminate() == 0  # which sends the last spans

    record = ended(corral, longest)
    assert [record[name] for name in ("trace_id", "status", "tries", "workers")] == [TRACE_ID, 200, 3, [plain.url]]
    tries = records(corral, message="try failed", request_id=longest)
    assert [(one["attempt"], one["worker"], one["error"], "reason" in one) for one in tries] == [
        (1, dead.url, "worker_unreachable", True),
        (2, failing.url, "worker_error", False),
    ]
    request, legs = collector.trace(longest)
    assert (request.name, request.trace_id, request.parent_id) == ("/v1/chat/completions", TRACE_ID, PARENT_ID)
    assert request.attributes["gen_ai.usage.output_tokens"] == moved.json()["usage"]["completion_tokens"]
    assert [leg.attributes["corral.outcome"] for leg in legs.values()] == ["failed", "failed", "succeeded"]
    assert [span.is_error for span in (*legs.values(), request)] == [True, True, False, False]
    for engine, got in ((failing, failing.requests[0].headers), (plain, plain.metadata[0])):
        assert (traced(longest) | {"traceparent": legs[engine.url].traceparent}).items() <= got.items()

    for index, request_id in enumerate(("split", made)):
        request, legs = collector.trace(request_id)
        record = ended(corral, request_id)
        assert (record["trace_id"], record["workers"]) == (request.trace_id, [engine.url for engine in pair.values()])
        for role, engine in pair.items():
            leg, got = legs[engine.url], engine.requests[index].headers
            assert (leg.name, leg.attributes["corral.outcome"]) == (f"{role} leg", "succeeded")
            assert (got["x-request-id"], got["traceparent"].split("-")[1:3]) == (request_id, [leg.trace_id, leg.id])
    assert request.parent_id == ""

    request, legs = collector.trace("failed")
    assert request.is_error
    assert {leg.name: leg.is_error for leg in legs.values()} == {"prefill leg": False, "decode leg": True}


def test_no_prompt_or_key_is_logged_or_traced(start_corral, collector, http_engine, grpc_engine):
    keys = {"CORRAL_ADMIN_KEY": ADMIN_KEY, "CORRAL_API_KEY": "swordfish-client"}
    corral = start_corral(*NO_PROBES, *JSON_LOG, *collector.flags, env=keys)
    corral.headers = bearer(ADMIN_KEY)
    over_http, over_grpc = http_engine(api_key="swordfish-http"), grpc_engine("other", api_key="swordfish-grpc")
    for engine in (over_http, over_grpc):
        corral.add(engine.url, api_key=engine.api_key)
    corral.finish(corral.post_worker(f"{over_http.url}/shard1", api_key="swordfish-wrong"), "failed")
    made = corral.make_key("made", "viewer")["key"]
    corral.headers = bearer(keys["CORRAL_API_KEY"])

    def ask(model=MODEL, **fields):
        return corral.chat(model, messages=SECRET_CHAT, **fields).status_code

    over_grpc.answer = PROMPT
    statuses = [ask(), ask("other"), ask(headers={"tracestate": PROMPT, "traceparent": TRACED["traceparent"]})]
    statuses += [ask(headers=bearer("swordfish-unknown")), ask(PROMPT), ask("other", temperature=PROMPT)]
    statuses += [corral.request("POST", "/v1/swordfish?swordfish", data=PROMPT).status_code]
    for status, code in ((400, grpc.StatusCode.INVALID_ARGUMENT), (500, grpc.StatusCode.INTERNAL)):
        over_http.on_chat(answering(status, PROMPT))
        over_grpc._admit = lambda context, checks, code=code: context.abort(code, PROMPT)
        statuses += [ask(), ask("other")]
    over_http.api_key = "changed"  # so it quotes the key that it gets
    statuses += [ask()]
    assert corral.terminate() == 0

    assert statuses == [200, 200, 200, 401, 404, 400, 400, 400, 400, 500, 500, 502]
    assert sorted(record["status"] for record in records(corral, message="request")) == sorted(statuses)
    assert {"worker.added", "job.succeeded"} <= {record["kind"] for record in records(corral, message="event")}
    assert len(collector.spans) > len(statuses)
    for secret in ("swordfish", ADMIN_KEY, made):
        assert secret not in corral.output
        assert secret.encode() not in collector.raw


def test_a_dead_collector_costs_no_request_and_the_text_log_has_the_same_fields(start_corral, http_engine, cleanup):
    port = HeldPort()
    cleanup.callback(port.close)
    corral = start_corral("--log-level", "info", "--enable-trace", "--otlp-traces-endpoint", port.authority)
    corral.add(http_engine().url)
    assert corral.chat(headers=traced("mine")).ok
    corral.expect(f'INFO corral.requests: request request_id="mine" trace_id="{TRACE_ID}" .* status=200 ')
    assert corral.terminate() == 0


def test_the_id_and_the_trace_reach_our_own_workers_of_each_role(start_corral, collector, tiny_vision_model):
    corral = start_corral(*NO_PROBES, *NO_CHECKS, *JSON_LOG, *collector.flags)
    flags = ("--served-model-name", MODEL, "--metrics-port", 0, *JSON_LOG)
    with team.workers(tiny_vision_model, *flags, encode=1, prefill=1, decode=1) as by_role:
        workers = {role: worker for role, [worker] in by_role.items()}
        team.register(corral, *workers.values())
        messages = about("red", question=PROMPT)
        response = corral.chat(headers=traced("whole"), messages=messages, max_tokens=3, ignore_eos=True)
        content(response)
        said = {role: ended(worker, "whole") for role, worker in workers.items()}
        encode, prefill, decode = map(scrape_worker, workers.values())
    assert corral.terminate() == 0

    _, legs = collector.trace("whole")
    assert sorted(ended(corral, "whole")["workers"]) == sorted(legs)
    for role, worker in workers.items():
        assert [said[role][name] for name in ("role", "trace_id", "outcome")] == [role, TRACE_ID, "completed"]
        assert (legs[worker.url].name, legs[worker.url].attributes["corral.outcome"]) == (f"{role} leg", "succeeded")
        assert "swordfish" not in worker.output
    assert [one["output_tokens"] for one in said.values()] == [0, 0, 3]
    assert encode("corral_worker_images_encoded_total") == encode("corral_worker_serving", role="encode") == 1
    assert encode("corral_worker_bytes_sent_total") == prefill("corral_worker_bytes_received_total") > 0
    assert prefill("corral_worker_bytes_sent_total") == decode("corral_worker_bytes_received_total") > 0
    assert prefill("corral_worker_computed_prompt_tokens_total") == response.json()["usage"]["prompt_tokens"]
    assert decode("corral_worker_computed_prompt_tokens_total") == 0
