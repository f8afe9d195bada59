"""Engines that answer probes with nonsense, or not at all."""

import asyncio
import threading
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import grpc
from aiohttp import web
from smg_grpc_proto.generated import common_pb2

from corral.admin import engines
from corral.domain.address import parse_address
from corral.domain.workers import Endpoint
from corral.engines.http import HttpPool
from tests.support.corral import NO_PROBES
from tests.support.http_engine import answering


async def endless(request):
    response = web.StreamResponse()
    await response.prepare(request)
    while True:
        await response.write(b" " * 65536)
        await asyncio.sleep(0)


async def silent(request):
    await asyncio.Future()


async def silent_after_the_head(request):
    await web.StreamResponse().prepare(request)
    await asyncio.Future()


def sending(data):
    async def handler(request):
        request.transport.write(data)
        request.transport.close()
        await asyncio.Future()

    return handler


def with_method(engine, name, handler):
    """Starts a gRPC engine, one of whose methods takes and gives bytes."""
    add_service = engine.add_service

    def add_changed(server):
        def register(service, handlers):
            server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers | {name: handler})])

        add_service(SimpleNamespace(add_generic_rpc_handlers=lambda _: None, add_registered_method_handlers=register))

    engine.add_service = add_changed
    return engine.start()


def failed_step(corral, accepted):
    """The name and error of the only one. The worker must tell the same."""
    (step,) = (step for step in corral.finish(accepted, "failed")["steps"] if step["state"] == "failed")
    worker = corral.worker(accepted["worker_id"])
    assert worker["status"] == "failed"
    assert step["error"] in worker["last_error"]
    return step["name"], step["error"]


def test_nonsense_fails_one_step_without_waiting_for_the_engine(corral, http_engine, grpc_engine):
    elsewhere, cases = http_engine(), []
    redirect = answering(307, headers={"location": f"{elsewhere.url}/health"})
    for path, handler, step, cause in [
        ("/health", endless, "detect_connection", "larger than 4194304 bytes"),
        ("/health", redirect, "detect_connection", f"answered 307: {elsewhere.url}"),
        ("/v1/models", answering(200, "<html>"), "detect_backend", "not an OpenAI model list"),
        ("/v1/models", answering(200, '{"data": [{"id": 5}]}'), "detect_backend", "not an OpenAI model list"),
        ("/v1/models", answering(200, '{"x":' + "[" * 100_000), "detect_backend", "not an OpenAI model list"),
        ("/v1/models", endless, "detect_backend", "larger than 4194304 bytes"),
        ("/v1/models", redirect, "detect_backend", "answered 307"),
        ("/v1/models", answering(418, "\0" + "x" * 100_000), "detect_backend", "answered 418: " + "x" * 499),
    ]:
        engine = http_engine()
        engine.routes[path] = handler
        cases.append((corral.post_worker(engine.url), step, cause))

    piece = common_pb2.GetTokenizerChunk(data=bytes(1 << 20)).SerializeToString()
    garbage = grpc.unary_unary_rpc_method_handler(lambda *_: b"\xff\xff\xff")
    for method, handler, step, cause in [
        ("HealthCheck", garbage, "detect_connection", "HealthCheck"),
        ("GetModelInfo", garbage, "probe_model_info", "GetModelInfo"),
        ("GetTokenizer", garbage, "load_tokenizer", "no usable tokenizer"),
        ("GetTokenizer", grpc.unary_stream_rpc_method_handler(lambda *_: iter([piece] * 129)), "load_tokenizer", "128"),
    ]:
        engine = with_method(grpc_engine(started=False), method, handler)
        cases.append((corral.post_worker(engine.url), step, cause))

    for accepted, step, cause in cases:
        name, error = failed_step(corral, accepted)
        assert name == step and cause in error, (name, error)
        assert len(error) < 600
    assert elsewhere.probes == []
    corral.add(elsewhere.url)
    assert corral.chat().ok


def test_what_may_pass_fails_one_step_when_the_wait_is_over(start_corral, http_engine, grpc_engine):
    corral = start_corral("--worker-startup-timeout-secs", 0.1, "--health-check-timeout-secs", 0.2, *NO_PROBES)
    cases, brief = [], {"health": {}}
    for path, handler, spec, step, cause in [
        ("/health", silent, brief, "detect_connection", "no answer within 0.2 s"),
        ("/health", silent_after_the_head, brief, "detect_connection", "no answer within 0.2 s"),
        ("/health", sending(bytes(range(256))), {}, "detect_connection", "is the URL's scheme right"),
        ("/v1/models", silent, {}, "detect_backend", "no answer within 10 s"),
    ]:
        engine = http_engine()
        engine.routes[path] = handler
        cases.append((corral.post_worker(engine.url, **{"health": {"timeout_secs": 60}} | spec), step, cause))
    for method, timeout, step, cause in [
        ("HealthCheck", 0.2, "detect_connection", "no answer within 0.2 s"),
        ("GetModelInfo", 60, "probe_model_info", "no answer within 10 s"),
    ]:
        engine = grpc_engine(started=False)
        with_method(engine, method, grpc.unary_unary_rpc_method_handler(until_cancelled))
        cases.append((corral.post_worker(engine.url, health={"timeout_secs": timeout}), step, cause))

    # Meanwhile another worker serves, though it too is silent about its load.
    sound = http_engine("vllm")
    sound.routes["/metrics"] = silent
    corral.add(sound.url, health={"timeout_secs": 60})
    assert corral.chat().ok
    assert corral.get("/get_loads")["failed"] == [{"worker": sound.url, "error": "no answer within 5 s"}]

    for accepted, step, cause in cases:
        name, error = failed_step(corral, accepted)
        assert name == step and cause in error, (name, error)


async def test_a_flush_that_is_not_answered_is_listed_as_failed(http_engine, monkeypatch):
    monkeypatch.setattr(engines, "_FLUSH_SECS", 0.05)
    engine, fleet, pool = http_engine("sglang"), AsyncMock(), HttpPool("/health")
    engine.routes["/flush_cache"] = silent
    worker = Mock(status="ready", endpoint=Endpoint(parse_address(engine.url), None), facts=Mock(runtime_type="sglang"))
    fleet.feed.current.return_value = Mock(workers={"id": worker})
    response = await engines.flush_cache.fn(fleet, pool, Mock())
    await pool.close()
    assert response.status_code == 206
    assert [failure.error for failure in response.content.failed] == ["no answer within 0.05 s"]


def until_cancelled(request, context):
    ended = threading.Event()
    if context.add_callback(ended.set):
        ended.wait()
    return b""
