"""Goes past the limits in docs/limits.md that no feature's own tests go past, as a client of real processes."""

import random
import shutil
import socket
import sqlite3
import time
from collections import Counter
from contextlib import closing, suppress
from http.client import HTTPConnection

import grpc
import pytest
import tokenizers
from aiohttp import web
from smg_grpc_proto.generated import tokenspeed_scheduler_pb2 as pb
from smg_grpc_proto.generated.tokenspeed_scheduler_pb2_grpc import TokenSpeedSchedulerStub

from tests.routing.ranks import Placer
from tests.support.corral import ADMIN_KEY, MODEL, NO_PROBES, error
from tests.support.grpc_engine import GrpcEngine
from tests.support.http_engine import answering
from tests.support.pictures import about
from tests.support.ports import HeldPort
from tests.support.processes import WorkerProcess
from tests.support.visitor import Visitor
from tests.support.waiting import wait_for
from tests.telemetry.signals import TRACED, Collector

DAY = 86_400


def refusal(response, status=400):
    found = error(response, status)
    return found["code"], found["param"]


@pytest.fixture
def unused_url(cleanup):
    return f"http://{cleanup.enter_context(closing(HeldPort())).authority}"


def test_an_idle_connection_is_closed(corral, cleanup):
    connection = cleanup.enter_context(closing(HTTPConnection("127.0.0.1", corral.port, timeout=120)))
    asked_at = time.monotonic()
    connection.request("GET", "/health")
    assert connection.getresponse().read() == b"OK"
    assert connection.sock.recv(1) == b""
    assert time.monotonic() - asked_at > 74


def test_checks_workflows_and_notifications(start_corral, unused_url):
    corral = start_corral("--only", "api")
    corral.post_worker(unused_url, models=[{"id": MODEL}])

    def steps(count, **fields):
        return {"steps": [{"name": str(n), "approval": {}, **fields} for n in range(count)]}

    def checks(count, **fields):
        return {"checks": [{"name": str(n), "prompt": "a", **fields} for n in range(count)]}

    for path, body, limit, param in [
        (f"/models/{MODEL}", checks, 20, "checks"),
        (f"/models/{MODEL}", lambda n: checks(1, prompt="a" * n), 100_000, "checks[0].prompt"),
        (f"/models/{MODEL}", lambda n: checks(1, expect="a" * n), 2000, "checks[0].expect"),
        (f"/models/{MODEL}", lambda n: checks(1, max_tokens=n), 8192, "checks[0].max_tokens"),
        ("/workflows/0", steps, 100, "steps"),
        ("/workflows/0", lambda n: steps(1, name="a" * n), 64, "steps[0].name"),
        ("/workflows/0", lambda n: steps(1, retries=n), 1000, "steps[0].retries"),
        ("/workflows/0", lambda n: steps(1, timeout_secs=n), 30 * DAY, "steps[0].timeout_secs"),
        ("/workflows/0", lambda n: steps(1, params={"a": "a" * (n - 8)}), 64 << 10, "steps[0].params"),
    ]:
        corral.ok("PUT", path, body(limit))
        assert refusal(corral.request("PUT", path, body(limit + 1))) == ("invalid_value", param)
    for kind, body, limit in [("workflows", steps(1), 200), ("notifications", {"url": unused_url}, 100)]:
        for number in range(limit):
            corral.ok("PUT", f"/{kind}/{number}", body)
        assert f"at most {limit}" in error(corral.request("PUT", f"/{kind}/more", body), 400)["message"]


def test_admin_fields(start_corral, unused_url):
    corral = start_corral("--only", "api")
    worker = f"/workers/{corral.post_worker(unused_url)['worker_id']}"
    key = {"name": "key", "role": "inference"}
    for method, path, body, limit, param in [
        ("POST", "/workers", lambda n: {"url": f"{unused_url}/".ljust(n, "a")}, 2000, "url"),
        ("POST", "/workers", lambda n: {"url": f"{unused_url}/b", "pool": "a" * n}, 512, "pool"),
        ("POST", "/workers", lambda n: {"url": f"{unused_url}/c", "models": [{"id": "a" * n}]}, 512, "models[0].id"),
        ("PATCH", worker, lambda n: {"labels": {"note": "a" * n}}, 4096, "labels[...]"),
        ("PATCH", worker, lambda n: {"labels": {"a" * n: "b"}}, 512, "labels"),
        ("PATCH", worker, lambda n: {"api_key": "a" * n}, 4096, "api_key"),
        ("PATCH", worker, lambda n: {"priority": n}, 1_000_000, "priority"),
        ("PATCH", worker, lambda n: {"cost": n}, 1_000_000, "cost"),
        ("PATCH", worker, lambda n: {"health": {"timeout_secs": n}}, DAY, "health.timeout_secs"),
        ("PATCH", worker, lambda n: {"health": {"failure_threshold": n}}, 1000, "health.failure_threshold"),
        ("POST", f"{worker}/drain", lambda n: {"timeout_secs": n}, 7 * DAY, "timeout_secs"),
        ("POST", f"{worker}/drain", lambda n: {"reason": "a" * n}, 4096, "reason"),
        ("POST", "/keys", lambda n: key | {"name": "a" * n}, 64, "name"),
        ("POST", "/keys", lambda n: key | {"expires_in_secs": n}, 100 * 365 * DAY, "expires_in_secs"),
    ]:
        assert error(corral.request(method, path, body(limit + 1)), 400)["param"] == param
        assert corral.request(method, path, body(limit)).ok, param
    for path in ("/jobs", "/events"):
        assert [corral.request("GET", f"{path}?limit={n}").status_code for n in (1000, 1001)] == [200, 400]


def test_ui_form_sizes(corral):
    form = {"content-type": "application/x-www-form-urlencoded"}
    for path, limit in [("/ui/keys", 2 << 20), ("/ui/fleet", 15_000_000), ("/ui/playground/chat", 65 << 20)]:
        assert corral.request("POST", path, headers=form, data=b"a" * (limit + 1)).status_code == 413, path


def test_a_url_is_measured_in_bytes_so_that_postgresql_can_index_it(start_corral, postgres, unused_url):
    corral = start_corral("--only", "api", "--database-url", postgres.new_database())
    # Random, since an index entry is compressed. Each character takes 3 bytes.
    path = "".join(map(chr, random.Random(0).choices(range(0x4E00, 0x9F00), k=1500)))
    fitting = (2000 - len(f"{unused_url}/")) // 3
    for length in (fitting + 1, len(path)):
        assert (
            error(corral.request("POST", "/workers", {"url": f"{unused_url}/{path[:length]}"}), 400)["param"] == "url"
        )
    corral.post_worker(f"{unused_url}/{path[:fitting]}")


def test_policy_parameters(corral, http_engine):
    for _ in range(2):
        corral.add(http_engine().url)

    def configure(value):
        parameters = {"regular": {"prefix_hash_balance_abs_threshold": value}}
        return corral.request("PUT", f"/models/{MODEL}", {"policy": "prefix_hash", "parameters": parameters})

    assert configure(10**15).ok
    assert corral.chat().ok
    for too_much in (10**15 + 1, 10**400):
        response = configure(too_much)
        assert corral.chat().ok
        assert error(response, 400)["param"] == "parameters.regular.prefix_hash_balance_abs_threshold"
    for value, status in [("1", 200), ("inf", 400)]:
        fleet = f"models: {{m: {{parameters: {{decode_weight: {value}}}}}}}"
        assert corral.request("PUT", "/fleet?dry_run=true", data=fleet).status_code == status


def test_a_ui_session_expires(guarded):
    visitor = Visitor(guarded).sign_in(ADMIN_KEY)
    with closing(sqlite3.connect(guarded.data_dir / "corral.db", timeout=30, isolation_level=None)) as database:
        for secs_passed, status in [(12 * 3600 - 600, 200), (601, 401)]:
            database.execute("UPDATE sessions SET expires_at = expires_at - ?", [secs_passed])
            assert visitor.get("/ui/workers").status_code == status


def test_jobs_past_the_concurrency_limit_wait(start_corral, http_engine):
    corral, engine = start_corral("--job-queue-concurrency", 2, *NO_PROBES), http_engine()

    async def held(request):
        await engine.pass_gate()
        return web.Response()

    engine.gate.clear()
    engine.routes["/health"] = held
    jobs = [corral.post_worker(f"{engine.url}/shard{n}", health={"timeout_secs": 120}) for n in range(3)]
    wait_for(lambda: len({probe.path for probe in engine.probes}) >= 2)
    assert Counter(corral.job(job)["state"] for job in jobs) == {"running": 2, "queued": 1}
    engine.gate.set()
    for job in jobs:
        corral.finish(job)


def test_a_multipart_boundary(corral, http_engine):
    engine = http_engine()
    engine.routes["/v1/audio/transcriptions"] = answering(200)
    corral.add(engine.url)

    def post(boundary):
        body = f'--{boundary}\r\nContent-Disposition: form-data; name="model"\r\n\r\n{MODEL}\r\n--{boundary}--\r\n'
        headers = {"content-type": f"multipart/form-data; boundary={boundary}"}
        return corral.request("POST", "/v1/audio/transcriptions", headers=headers, data=body)

    assert post("a".ljust(256, "b")).status_code == 200
    assert error(post("a".ljust(257, "b")), 404)["code"] == "unknown_url"
    assert len(engine.requests) == 1


def test_a_long_request_id_or_tracestate_is_not_passed_on(start_corral, grpc_engine, cleanup):
    collector = cleanup.enter_context(closing(Collector()))
    corral, engine = start_corral(*collector.flags), grpc_engine()
    corral.add(engine.url)
    for excess in (0, 1):
        sent = {
            "x-request-id": "a" * (128 + excess),
            "tracestate": f"a={'x' * 250},b={'x' * 250},c=".ljust(512 + excess, "x"),
        }
        response = corral.chat(headers=TRACED | sent)
        received = engine.metadata[-1]
        assert (response.status_code, response.headers["x-request-id"]) == (200, received["x-request-id"])
        assert [received.get(name) == value for name, value in sent.items()] == [not excess] * 2


def test_an_http_workers_unstreamed_response(start_corral, http_engine):
    async def too_large(request):
        response = web.StreamResponse()
        await response.prepare(request)
        for _ in range(257):
            await response.write(bytes(1 << 20))
        return response

    corral, engine = start_corral(*NO_PROBES), http_engine()
    corral.add(engine.url)
    engine.on_chat(too_large)
    assert error(corral.chat(), 502)["code"] == "worker_error"


def test_choices_of_a_request_disaggregated_over_http(corral, http_engine):
    for role in ("prefill", "decode"):
        corral.add(http_engine("sglang").url, worker_type=role)
    assert refusal(corral.chat(n=4097)) == ("bad_request", "n")
    assert corral.chat(n=4096).ok


def test_data_parallel_ranks(start_corral, http_engine):
    corral, engine = start_corral("--policy", "consistent_hashing"), http_engine("sglang")
    engine.routes["/server_info"] = answering(200, '{"model_path": "/weights", "version": "0.5.4", "dp_size": 1025}')
    assert corral.worker(corral.add(engine.url))["dp_size"] == 1025
    assert corral.chat(headers={"x-smg-target-worker": "1023"}).ok
    assert error(corral.chat(headers={"x-smg-target-worker": "1024"}), 503)["code"] == "no_available_workers"


def test_fields_of_a_request_to_a_grpc_worker(corral, grpc_engine):
    corral.add(grpc_engine().url)
    for path, fields, limit, param in [
        ("/v1/completions", lambda n: {"prompt": "a", "stop": ["#"] * n}, 64, "stop"),
        ("/v1/completions", lambda n: {"prompt": "a", "stop": "#" * n}, 1024, "stop"),
        ("/v1/completions", lambda n: {"prompt": ["a"] * n, "max_tokens": 1}, 256, "n"),
        ("/v1/tokenize", lambda n: {"prompt": ["a"] * n}, 2048, "prompt"),
    ]:
        assert error(corral.request("POST", path, {"model": MODEL, **fields(limit + 1)}), 400)["param"] == param
        assert corral.request("POST", path, {"model": MODEL, **fields(limit)}).ok, param
    for fields, param in [({"prompt": ["a"] * 2049}, "prompt"), ({"prompt": ["a"] * 3, "n": 86}, "n")]:
        assert refusal(corral.request("POST", "/v1/completions", {"model": MODEL, **fields})) == ("bad_request", param)
    assert error(corral.chat(logprobs=True, top_logprobs=21), 400)["param"] == "top_logprobs"
    assert corral.chat(logprobs=True, top_logprobs=20).ok
    assert error(corral.chat(user="[" * 500_000), 400)["code"] == "invalid_json"


def test_a_prompts_characters(corral, tiny_model, tmp_path, cleanup):
    # With one token for 100 characters, these prompts fit the context.
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["a" * 100])
    tokenizer.save(str(folder / "tokenizer.json"))
    for model, context_length, limit in [("short", 100_000, 4_000_000), ("long", 200_000, 6_400_000)]:
        engine = cleanup.enter_context(closing(GrpcEngine(folder, model)))
        engine.context_length = context_length
        corral.add(engine.start().url)
        body = {"model": model, "prompt": "a" * limit, "max_tokens": 1}
        assert corral.request("POST", "/v1/completions", body).ok
        body["prompt"] += "a"
        assert refusal(corral.request("POST", "/v1/completions", body)) == ("context_length_exceeded", "prompt")
    texts = {"model": "long", "prompt": ["a" * 2_000_001] * 2}
    assert refusal(corral.request("POST", "/v1/tokenize", texts)) == ("bad_request", "prompt")


def test_only_the_start_of_a_schemas_list_is_checked(corral, grpc_engine):
    corral.add(grpc_engine().url)
    names = [f"field{n}" for n in range(32)]
    assert error(corral.chat(json_schema={"required": [*names[:31], 5]}), 400)["param"] == "json_schema"
    assert corral.chat(json_schema={"required": [*names, 5]}).ok


def test_images_times_choices(corral, tiny_vision_model, cleanup):
    engine = cleanup.enter_context(closing(GrpcEngine(tiny_vision_model)))
    engine.supports_vision = True
    corral.add(engine.start().url)
    assert refusal(corral.chat(messages=about("red", "green", "blue"), n=86)) == ("request_too_large", "n")
    assert engine.requests == []


def test_the_oldest_pinned_routing_key_is_evicted():
    placer = Placer("manual", assignment_mode="min_load")
    placer.leave_out(1, 2)
    for key in range(100_001):
        placer.place(key=str(key))
    placer.leave_out()
    placer.ranks[0].load.in_flight = 1
    assert placer.place(key="1") == 0
    assert placer.place(key="0") != 0


def test_the_own_workers_grammars_logprobs_and_metrics_port(corral, tiny_model, cleanup):
    metrics = cleanup.enter_context(closing(HeldPort()))
    worker = WorkerProcess(tiny_model, "--metrics-port", metrics.port)
    cleanup.callback(worker.kill)
    corral.add(worker.url)  # which waits for the model to load
    silent = cleanup.enter_context(socket.create_connection(("127.0.0.1", metrics.port), timeout=60))
    stub = TokenSpeedSchedulerStub(cleanup.enter_context(grpc.insecure_channel(worker.url.removeprefix("grpc://"))))

    def generate(request_id, alternatives=0, **sampling):
        call = stub.Generate(
            pb.GenerateRequest(
                request_id=request_id,
                tokenized={"input_ids": [10, 20]},
                sampling_params={"max_new_tokens": 1, **sampling},
                return_logprob=True,
                top_logprobs_num=alternatives,
            )
        )
        with suppress(grpc.RpcError):
            list(call)
        return call.code()

    assert generate("a", alternatives=128) == grpc.StatusCode.OK
    assert generate("b", alternatives=129) == grpc.StatusCode.INVALID_ARGUMENT
    assert generate("c", json_schema="{}".ljust(500_000)) == grpc.StatusCode.OK
    assert generate("d", json_schema="{}".ljust(500_001)) == grpc.StatusCode.INVALID_ARGUMENT
    assert silent.recv(1) == b""
