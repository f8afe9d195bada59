import asyncio

import grpc
import pytest

from tests.support.corral import NO_PROBES, content, error, routed_to
from tests.support.http_engine import DONE, answering, begin_stream
from tests.support.waiting import wait_for


@pytest.fixture
def corral(start_corral):
    return start_corral(*NO_PROBES)


async def drop_after_headers(request):
    response = await begin_stream(request)
    await response.write(b'data: {"choi')
    request.transport.abort()
    return response


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_moves_on_until_a_worker_answers(corral, http_engine, grpc_engine, stream):
    over_http, over_grpc = [http_engine() for _ in range(3)], [grpc_engine() for _ in range(2)]
    bad = [corral.add(engine.url, priority=60) for engine in over_http + over_grpc]
    good = http_engine()
    corral.add(good.url)
    over_http[0].stop()
    over_http[1].on_chat(answering(500))
    over_http[2].on_chat(drop_after_headers)
    over_grpc[0].stop()
    over_grpc[1].refusal = grpc.StatusCode.INTERNAL

    assert (corral.open_stream().finish().text if stream else content(corral.chat())) == good.answer
    assert [(w["load"], w["requests_total"]) for w in map(corral.worker, bad)] == [(0, 1)] * 5


def test_an_unstreamed_answer_that_breaks_off_starts_afresh_elsewhere(corral, grpc_engine):
    broken, good = grpc_engine(), grpc_engine()
    broken.ending = "silently"
    corral.add(broken.url, priority=60)
    corral.add(good.url)
    assert content(corral.chat()) == good.answer


@pytest.mark.parametrize(("flags", "tried"), [(("--retry-max-retries", 1), 2), (("--disable-retries",), 1), ((), 3)])
def test_the_last_workers_own_error_is_relayed(start_corral, http_engine, flags, tried):
    corral, engines = start_corral(*flags), [http_engine() for _ in range(3)]
    for engine in engines:
        engine.on_chat(answering(500, "out of memory"))
        corral.add(engine.url)
    response = corral.chat()
    assert (response.status_code, response.text) == (500, "out of memory")
    assert sum(len(engine.requests) for engine in engines) == tried


def test_a_lone_dead_worker_is_a_502_with_the_cause(corral, any_engine):
    engine = any_engine()
    corral.add(engine.url)
    engine.stop()
    assert "connection refused" in error(corral.chat(), 502)["message"]


def test_a_400_is_relayed_not_retried_and_the_worker_stays_in(corral, http_engine, grpc_engine):
    over_http, over_grpc = http_engine(), grpc_engine()
    over_http.on_chat(answering(400, "scripted refusal"))
    over_grpc.refusal = grpc.StatusCode.INVALID_ARGUMENT
    ids = [corral.add(engine.url) for engine in (over_http, over_grpc)]
    for _ in range(30):
        response = corral.chat()
        assert response.status_code == 400 and "scripted refusal" in response.text
    assert (len(over_http.requests), len(over_grpc.requests)) == (6, 24), "each of four ranks has a turn of its own"
    assert [(w["status"], w["circuit"], w["load"]) for w in map(corral.worker, ids)] == [("ready", "closed", 0)] * 2


def test_back_pressure_moves_the_request_and_opens_no_circuit(start_corral, http_engine, grpc_engine):
    corral = start_corral("--cb-failure-threshold", 1)
    full = [http_engine(), http_engine(), grpc_engine(), grpc_engine()]
    full[0].on_chat(answering(429))
    full[1].on_chat(answering(503))
    full[2].refusal, full[3].refusal = grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.UNAVAILABLE
    ids = [corral.add(engine.url, priority=60) for engine in full]
    spare = http_engine()
    corral.add(spare.url)
    assert routed_to(corral.chat()) == spare.url
    assert [(w["circuit"], w["requests_total"]) for w in map(corral.worker, ids)] == [("closed", 1)] * 4


def test_faults_open_the_circuit_and_the_worker_is_left_alone(start_corral, any_engine):
    corral = start_corral(*NO_PROBES, "--cb-failure-threshold", 3, "--cb-timeout-duration-secs", 9999)
    engine = any_engine()
    worker_id = corral.add(engine.url)
    engine.stop()
    assert [corral.chat().status_code for _ in range(3)] == [502] * 3
    spare = any_engine()
    corral.add(spare.url, priority=40)
    assert [routed_to(corral.chat()) for _ in range(2)] == [spare.url] * 2
    worker = corral.worker(worker_id)
    assert (worker["circuit"], worker["requests_total"]) == ("open", 3)
    assert "connection refused" in worker["last_error"]

    engine.start()
    corral.finish(corral.accept("POST", f"/workers/{worker_id}/resume"))
    assert routed_to(corral.chat()) == engine.url


def test_trials_close_the_circuit(start_corral, http_engine):
    corral, engine = (
        start_corral("--cb-failure-threshold", 1, "--cb-timeout-duration-secs", 0.1),
        http_engine(),
    )
    worker_id = corral.add(engine.url)
    engine.on_chat(answering(500))
    corral.chat()
    engine.routes.clear()
    corral.wait_worker(worker_id, circuit="half_open")
    assert corral.chat().ok and corral.chat().ok
    corral.wait_worker(worker_id, circuit="closed", last_error=None)


def test_a_client_that_leaves_at_the_last_event_has_still_made_a_trial(start_corral, http_engine):
    flags = ("--cb-failure-threshold", 1, "--cb-success-threshold", 1, "--cb-timeout-duration-secs", 0.1)
    corral, engine = start_corral(*flags), http_engine()
    worker_id = corral.add(engine.url)
    engine.on_chat(answering(500))
    corral.chat()
    corral.wait_worker(worker_id, circuit="half_open")

    async def linger(request):
        await (await begin_stream(request)).write(DONE)
        await asyncio.Event().wait()

    engine.on_chat(linger)
    corral.open_stream().response.close()
    corral.wait_worker(worker_id, circuit="closed", load=0)


def test_a_worker_that_refuses_its_key_is_not_the_clients_fault(corral, any_engine):
    changed = any_engine()
    corral.add(changed.url, priority=60)
    changed.api_key = "rotated"
    assert "refused its api_key" in error(corral.chat(), 502)["message"]
    corral.add(any_engine().url)
    assert corral.chat().ok


def test_a_request_that_outlives_the_timeout_is_ended(start_corral, any_engine):
    corral, engine = start_corral("--request-timeout-secs", 1), any_engine()
    worker_id = corral.add(engine.url)
    engine.gate.clear()
    assert error(corral.chat(), 504)["code"] == "request_timeout"
    wait_for(lambda: engine.running == 0)
    assert corral.worker(worker_id)["load"] == 0
