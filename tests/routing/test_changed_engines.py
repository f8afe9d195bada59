"""An engine that comes back with another model, before any probe has noticed."""

import grpc
import pytest

from tests.support.corral import MODEL, NO_PROBES, error, routed_to
from tests.support.http_engine import BODY, answering
from tests.support.waiting import wait_for


@pytest.fixture
def corral(start_corral):
    return start_corral(*NO_PROBES)


def restart_with(engine, model):
    engine.stop()
    engine.model, engine.models = model, [model]
    engine.start()


@pytest.mark.parametrize("stream", [False, True])
def test_the_old_models_requests_move_and_the_worker_is_refreshed(corral, any_engine, stream):
    swapped, steady = any_engine(), any_engine()
    worker_id = corral.add(swapped.url, priority=60)
    corral.add(steady.url)
    assert routed_to(corral.chat()) == swapped.url
    restart_with(swapped, "successor")
    assert [routed_to(corral.chat(stream=stream)) for _ in range(3)] == [steady.url] * 3
    corral.wait_worker(worker_id, status="ready", model_id="successor", circuit="closed")
    assert routed_to(corral.chat("successor")) == swapped.url


def test_so_does_one_whose_404_comes_after_the_refresh(corral, http_engine, in_background):
    swapped, steady = http_engine("vllm"), http_engine("vllm")
    worker_id = corral.add(swapped.url, priority=60)
    corral.add(steady.url)
    restart_with(swapped, "successor")

    async def answer(request):
        if b"slow" in request[BODY]:
            await swapped.pass_gate()
        return await swapped.complete(request)

    swapped.on_chat(answer)
    swapped.gate.clear()
    slow = in_background(corral.chat, user="slow")
    wait_for(lambda: swapped.running)
    assert routed_to(corral.chat()) == steady.url
    corral.wait_worker(worker_id, status="ready", model_id="successor")
    swapped.gate.set()
    assert routed_to(slow.result()) == steady.url


def test_with_no_other_worker_it_is_a_503_until_the_model_is_known_to_be_gone(corral, any_engine):
    engine = any_engine()
    worker_id = corral.add(engine.url)
    restart_with(engine, "successor")
    error(corral.chat(), 503)
    corral.wait_worker(worker_id, status="ready", model_id="successor")
    assert error(corral.chat(), 404)["code"] == "model_not_found"


def test_a_grpc_engine_that_does_not_name_its_model_gets_no_request(corral, grpc_engine):
    swapped, steady = grpc_engine(), grpc_engine()
    corral.add(swapped.url, priority=60)
    corral.add(steady.url)
    assert routed_to(corral.chat()) == swapped.url
    swapped.GetModelInfo = lambda request, context: context.abort(grpc.StatusCode.INTERNAL, "still loading")
    restart_with(swapped, "successor")
    assert [routed_to(corral.chat()) for _ in range(3)] == [steady.url] * 3
    assert len(swapped.seen) == 1


@pytest.mark.parametrize("listed", [[MODEL], []])
def test_a_404_about_something_else_is_passed_on(corral, http_engine, listed):
    engines = [http_engine(models=listed) for _ in range(2)]
    for engine in engines:
        engine.on_chat(answering(404, "no such response"))
        corral.add(engine.url, models=[{"id": MODEL}])
    response = corral.chat()
    assert (response.status_code, response.text) == (404, "no such response")
    assert sum(len(engine.requests) for engine in engines) == 1
    assert corral.get("/jobs?workflow=refresh")["total"] == 0


def test_a_model_whose_workers_are_not_ready_is_a_503(corral, http_engine):
    error(corral.chat(), 404)
    corral.post_worker(http_engine(started=False).url)
    corral.get("/workers")
    assert error(corral.chat(), 503)["code"] == "no_available_workers", "the only worker may be this model's"

    corral.add(http_engine(models=["other"]).url)
    corral.post_worker(http_engine(started=False).url, models=[{"id": "named", "aliases": ["alias"]}])
    corral.finish(corral.accept("PUT", "/fleet", {"models": {"declared": {"policy": "random"}}}))
    for name in ("named", "alias", "declared"):
        error(corral.chat(name), 503)
        error(corral.request("GET", f"/v1/models/{name}"), 503)
    error(corral.chat("mistyped"), 404)
