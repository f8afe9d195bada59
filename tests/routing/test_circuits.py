"""Whose fault an error is, and what open circuits may and may not do."""

import grpc
import pytest
from aiohttp import web

from tests.support.corral import NO_PROBES, routed_to
from tests.support.http_engine import BODY, answering
from tests.support.waiting import wait_for

BAD = [{"role": "user", "content": "bad"}]


def circuits(corral):
    return [worker["circuit"] for worker in corral.get("/workers")["workers"]]


def kinds(corral):
    return [event["kind"] for event in corral.get("/events")["events"][::-1] if "circuit" in event["kind"]]


def test_requests_that_fail_everywhere_open_no_circuit(corral, http_engine, in_background):
    for engine in [http_engine() for _ in range(4)]:

        async def handler(request, engine=engine):
            return await (answering(500) if b"bad" in request[BODY] else engine.complete)(request)

        engine.on_chat(handler)
        corral.add(engine.url)
    # Enough to use up the retry budget too.
    sent = [in_background(corral.chat, messages=BAD, seed=number) for number in range(100)]
    assert {reply.result().status_code for reply in sent} == {500}
    assert circuits(corral) == ["closed"] * 4
    assert corral.chat().ok


def test_the_same_holds_when_every_engine_hangs_up(start_corral, http_engine):
    async def hang_up(request):
        request.transport.abort()
        return web.Response()

    corral = start_corral(*NO_PROBES, "--cb-failure-threshold", 1)
    for engine in [http_engine() for _ in range(2)]:
        engine.on_chat(hang_up)
        corral.add(engine.url)
    assert corral.chat().status_code == 502
    assert circuits(corral) == ["closed"] * 2


def test_the_same_holds_over_grpc(start_corral, grpc_engine):
    corral, engines = start_corral("--cb-failure-threshold", 1), [grpc_engine() for _ in range(2)]
    for engine in engines:
        engine.refusal = grpc.StatusCode.INTERNAL
        corral.add(engine.url)
    assert corral.chat().status_code == 500
    assert [len(engine.requests) for engine in engines] == [1, 1]
    assert circuits(corral) == ["closed"] * 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_worker_that_fails_what_others_serve_is_shut_out_and_that_is_told(start_corral, http_engine, stream):
    flags = ("--cb-failure-threshold", 2, "--cb-success-threshold", 1, "--cb-timeout-duration-secs", 2)
    corral, broken, good = start_corral(*NO_PROBES, *flags), http_engine(), http_engine()
    broken.on_chat(answering(500, "a secret prompt"))
    corral.add(broken.url, priority=60)
    corral.add(good.url)
    if stream:
        good.gate.clear()  # the blame does not wait for a stream's end
    replies = [corral.chat(stream=stream) for _ in range(2)]
    assert list(map(routed_to, replies)) == [good.url] * 2
    wait_for(lambda: kinds(corral) == ["worker.circuit_opened"])

    good.gate.set()
    broken.routes.clear()
    wait_for(lambda: routed_to(corral.chat()) == broken.url)
    wait_for(lambda: kinds(corral) == ["worker.circuit_opened", "worker.circuit_closed"])
    assert [corral.output.count(f'circuit {verb} worker="{broken.url}"') for verb in ("opened", "closed")] == [1, 1]
    assert "secret" not in corral.output + str(corral.get("/events"))


def test_open_circuits_never_leave_a_model_without_workers(start_corral, any_engine):
    corral = start_corral(*NO_PROBES, "--cb-failure-threshold", 1, "--cb-timeout-duration-secs", 9999)
    engines = [any_engine() for _ in range(2)]
    for engine in engines:
        corral.add(engine.url)
        engine.stop()
    assert corral.chat().status_code == 502
    assert circuits(corral) == ["open"] * 2
    engines[1].start()
    assert [routed_to(corral.chat()) for _ in range(4)] == [engines[1].url] * 4


def test_nor_a_role_of_a_split_model(start_corral, add_leg):
    corral = start_corral(*NO_PROBES, "--cb-failure-threshold", 1, "--cb-timeout-duration-secs", 9999)
    prefill, _ = add_leg("prefill", to=corral), add_leg("decode", to=corral)
    prefill.refusal = grpc.StatusCode.INTERNAL
    assert corral.chat().status_code == 500
    assert circuits(corral) == ["open", "closed"]
    prefill.refusal = None
    assert corral.chat().ok
