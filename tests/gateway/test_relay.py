import asyncio

import openai
import pytest

from tests.support.corral import HELLO, MODEL, content
from tests.support.http_engine import DONE, answering, begin_stream, chunk
from tests.support.waiting import wait_for

ERROR_EVENT = 'data: {"error": {"message": "out of memory", "code": 500}}\n\n'
ODD_FIELDS = '"seed": 123456789012345678901234567890, "t": 1.10, "x_new": {"model": "inner", "e": "\\u00e9"}'


@pytest.fixture
def engine(corral, http_engine):
    engine = http_engine()
    engine.id = corral.add(engine.url)
    return engine


def test_both_sides_get_each_others_bytes(corral, engine):
    body = f'{{ {ODD_FIELDS},\n "model" : "{MODEL}" }}'.encode()
    engine.routes["/v1/completions"] = answering(200, '{"x" : 1.50}', headers={"x-engine": "yes"})
    response = corral.request("POST", "/v1/completions?trace=1", data=body, headers={"X-Request-Id": "abc"})
    assert (response.text, response.headers["x-engine"]) == ('{"x" : 1.50}', "yes")
    (received,) = engine.requests
    assert (received.path, received.body, received.headers["x-request-id"]) == (
        "/v1/completions?trace=1",
        body,
        "abc",
    )


def test_an_alias_changes_the_model_and_nothing_else(corral, engine):
    corral.ok("PUT", f"/models/{MODEL}", {"aliases": ["default"]})
    assert corral.request("POST", "/v1/chat/completions", data=f'{{"model": "default", {ODD_FIELDS}}}').ok
    assert engine.requests[0].body.decode() == (
        f'{{"model":"{MODEL}","seed":123456789012345678901234567890,"t":1.10,'
        '"x_new":{"model": "inner", "e": "\\u00e9"}}'
    )


def test_a_clients_key_never_reaches_a_worker(corral, engine, http_engine, grpc_engine):
    keyed, over_grpc = http_engine(models=["keyed"], api_key="engine-key"), grpc_engine("grpc")
    corral.add(keyed.url, api_key="engine-key")
    corral.add(over_grpc.url)
    secrets = {"Authorization": "Bearer mine", "X-Api-Key": "mine", "Api-Key": "mine", "Cookie": "s=mine"}
    for model in (MODEL, "keyed", "grpc"):
        assert corral.chat(model, headers=secrets).ok
    assert "mine" not in str([engine.requests, keyed.requests, over_grpc.metadata])


def test_a_stream_split_at_every_byte_arrives_unchanged(corral, engine):
    stream = chunk("東京 🐎") + b": ping\r\n\r\n" + chunk(finish_reason="stop") + DONE

    async def dribble(request):
        response = await begin_stream(request)
        for index in range(len(stream)):
            await response.write(stream[index : index + 1])
            await asyncio.sleep(0.001)
        return response

    engine.on_chat(dribble)
    assert corral.chat(stream=True).content == stream


@pytest.mark.parametrize("cleanly", [True, False])
def test_a_stream_that_ends_early_gets_an_error_event_and_no_retry(corral, engine, http_engine, cleanly):
    async def end_early(request):
        response = await begin_stream(request)
        await response.write(chunk("Half") + b'data: {"choices": [{"del')
        await engine.pass_gate()
        if not cleanly:
            request.transport.abort()
        return response

    engine.on_chat(end_early)
    spare = http_engine()
    corral.add(spare.url, priority=1)
    engine.gate.clear()
    chunks = corral.openai().chat.completions.create(model=MODEL, messages=HELLO, stream=True)
    assert next(chunks).choices[0].delta.content == "Half"
    engine.gate.set()
    with pytest.raises(openai.APIError, match="The worker failed"):
        next(chunks)
    assert spare.requests == []


@pytest.mark.parametrize(
    ("prompt", "is_whole"), [("a", True), ([1, 2], True), (["a", "b"], False), ([[1], [2]], False)]
)
def test_each_prompt_of_a_batch_must_finish(corral, engine, prompt, is_whole):
    async def finish_one(request):
        response = await begin_stream(request)
        await response.write(chunk(finish_reason="stop"))
        return response

    engine.routes["/v1/completions"] = finish_one
    response = corral.request("POST", "/v1/completions", {"model": MODEL, "prompt": prompt, "stream": True})
    assert ('"error"' not in response.text) == is_whole


def test_an_engine_that_drops_reused_connections_fails_nothing(corral, engine):
    seen = set()

    async def drop_if_reused(request):
        if request.protocol in seen:
            request.transport.abort()
        seen.add(request.protocol)
        return await engine.complete(request)

    engine.on_chat(drop_if_reused)
    assert [content(corral.chat()) for _ in range(10)] == [engine.answer] * 10
    assert len(engine.requests) > 10
    assert corral.worker(engine.id)["requests_total"] == 10


def test_a_slow_client_slows_the_engine_and_loses_nothing(corral, engine):
    event, count, stalled = chunk("x" * 100_000), 1000, []

    async def flood(request):
        response = await begin_stream(request)
        for _ in range(count):
            write = asyncio.ensure_future(response.write(event))
            if not (await asyncio.wait([write], timeout=1))[0]:
                stalled.append(True)
            await write
        await response.write(DONE)
        return response

    engine.on_chat(flood)
    response = corral.chat(stream=True)
    wait_for(lambda: stalled or not engine.running)
    assert engine.running, "the router took in all 100 MB"
    assert sum(map(len, response.iter_content(1 << 20))) == count * len(event) + len(DONE)


@pytest.mark.parametrize("failure", [answering(777), answering(200, ERROR_EVENT, content_type="text/event-stream")])
def test_a_status_that_is_none_or_a_stream_that_begins_with_an_error_moves_on(corral, engine, http_engine, failure):
    engine.on_chat(failure)
    assert corral.chat(stream=True).status_code in (500, 502)
    corral.add((spare := http_engine()).url, priority=1)
    assert corral.open_stream().worker_url == spare.url


def test_an_error_later_in_a_stream_is_passed_on_and_counts_against_the_worker(start_corral, http_engine):
    corral, engine = start_corral("--cb-failure-threshold", 1), http_engine()

    async def fail_midway(request):
        response = await begin_stream(request)
        await response.write(chunk("a"))
        await engine.pass_gate()
        await response.write(ERROR_EVENT.encode())
        return response

    engine.on_chat(fail_midway)
    engine.gate.clear()
    worker_id, response = corral.add(engine.url), corral.chat(stream=True)
    engine.gate.set()
    assert response.content == chunk("a") + ERROR_EVENT.encode() + DONE
    assert "out of memory" in corral.wait_worker(worker_id, circuit="open")["last_error"]
    wait_for(lambda: 'code="worker_error"' in corral.request("GET", "/metrics").text)
