"""A quiet stream carries keep-alives, and can still move to another worker."""

import pytest

from tests.support.corral import HELLO, MODEL, NO_PROBES, content
from tests.support.http_engine import ANSWER, DONE, answering, begin_stream, chunk
from tests.support.waiting import wait_for

OFTEN = ("--sse-keepalive-secs", 0.05, *NO_PROBES)
#: By path, a request's fields, the keep-alive's first line, and a line's start that only a whole answer has.
APIS = {
    "/v1/chat/completions": ({"messages": HELLO}, b": keep-alive", b"data: [DONE]"),
    "/v1/responses": ({"input": "Hello"}, b": keep-alive", b"event: response.completed"),
    "/v1/messages": ({"messages": HELLO, "max_tokens": 99}, b"event: ping", b"event: message_stop"),
}
CHAT = "/v1/chat/completions"


def lines_after_keep_alives(corral, path):
    fields, keep_alive, _ = APIS[path]
    response = corral.request("POST", path, {"model": MODEL, "stream": True, **fields}, stream=True)
    assert (response.status_code, response.headers["x-accel-buffering"]) == (200, "no")
    assert response.headers["content-type"].startswith("text/event-stream")
    lines = response.iter_lines(chunk_size=None)
    assert keep_alive in lines and keep_alive in lines
    return lines


def after_gate(engine, handler):
    async def waiting(request):
        await engine.pass_gate()
        return await handler(request)

    engine.gate.clear()
    return waiting


@pytest.mark.parametrize("tokens_before", [0, 3])
def test_each_api_has_its_keep_alive(start_corral, grpc_engine, tokens_before):
    corral, engine = start_corral(*OFTEN), grpc_engine()
    corral.add(engine.url)
    engine.gate_after = tokens_before
    for path, (*_, ending) in APIS.items():
        engine.gate.clear()
        lines = lines_after_keep_alives(corral, path)
        engine.gate.set()
        assert ending in list(lines)


def test_a_request_moves_after_keep_alives(start_corral, http_engine):
    corral, first, second = start_corral(*OFTEN), http_engine(), http_engine()
    corral.add(first.url)
    first.on_chat(after_gate(first, first.crash))
    lines = lines_after_keep_alives(corral, CHAT)
    corral.add(second.url)
    first.gate.set()
    rest = b"\n".join(lines)
    assert all(word.encode() in rest for word in ANSWER.split()) and b"error" not in rest


@pytest.mark.parametrize(("status", "said"), [(400, b'"message":"no such thing"'), (200, b"in one piece")])
def test_an_error_after_keep_alives_is_an_event(start_corral, http_engine, status, said):
    corral, engine = start_corral(*OFTEN), http_engine()
    corral.add(engine.url)
    engine.on_chat(after_gate(engine, answering(status, '{"error": {"message": "no such thing"}}')))
    lines = lines_after_keep_alives(corral, CHAT)
    engine.gate.set()
    error, end = [line for line in lines if line.startswith(b"data:")]
    assert error.startswith(b'data: {"error"') and said in error and end == b"data: [DONE]"


def test_a_keep_alive_never_lands_inside_a_workers_event(start_corral, http_engine):
    corral, engine, whole = start_corral(*OFTEN), http_engine(), chunk("two")

    async def pausing(request):
        response = await begin_stream(request)
        await response.write(chunk("One") + whole[:20])
        await engine.pass_gate()
        await response.write(whole[20:] + chunk(finish_reason="stop") + DONE)
        return response

    corral.add(engine.url)
    engine.on_chat(pausing)
    engine.gate.clear()
    lines = lines_after_keep_alives(corral, CHAT)
    engine.gate.set()
    assert whole.strip() in list(lines)


def test_a_response_that_is_not_streamed_gets_none(start_corral, http_engine, in_background):
    corral, engine = start_corral(*OFTEN), http_engine()
    corral.add(engine.url)
    engine.gate.clear()
    waiting = in_background(corral.chat)
    wait_for(lambda: engine.running)
    lines_after_keep_alives(corral, CHAT)
    engine.gate.set()
    assert content(waiting.result()) == ANSWER


def test_a_response_that_fails_after_keep_alives_says_so(start_corral, http_engine):
    corral, engine = start_corral(*OFTEN), http_engine()
    corral.add(engine.url)
    engine.routes["/v1/responses"] = after_gate(engine, answering(400))
    lines = lines_after_keep_alives(corral, "/v1/responses")
    engine.gate.set()
    assert [line for line in lines if line.startswith(b"event")] == [b"event: error", b"event: response.failed"]
