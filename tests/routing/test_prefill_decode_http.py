"""Requests split over scripted SGLang and vLLM servers."""

import json

import pytest
from aiohttp import web

from tests.support.corral import HELLO, MODEL, content, error, routed_to
from tests.support.http_engine import ANSWER, DONE, answering, begin_stream, chunk
from tests.support.waiting import wait_for

each_engine = pytest.mark.parametrize("kind", ["sglang", "vllm"])


@pytest.fixture
def add_pair(corral, http_engine):
    def add(kind, **spec):
        prefill, decode = http_engine(kind), http_engine(kind)
        prefill.id = corral.add(prefill.url, worker_type="prefill", **spec)
        decode.id = corral.add(decode.url, worker_type="decode")
        return prefill, decode

    return add


def sent(engine):
    return json.loads(engine.requests[-1].body)


def reply(cached, **fields):
    details = cached and {"cached_tokens": cached}
    message = {"role": "assistant", "content": '"cached_tokens": 1'}
    return {"choices": [{"message": message}], "usage": {"prompt_tokens_details": details}, **fields}


def test_sglangs_legs_get_one_body_with_a_room_for_each_choice(corral, add_pair):
    prefill, decode = add_pair("sglang", bootstrap_port=7001)
    decode.gate.clear()
    stream = corral.open_stream(unheard_of={"a": [1]})
    wait_for(lambda: prefill.requests and corral.worker(prefill.id)["load"] == 0)
    decode.gate.set()
    assert (stream.finish().text, stream.worker_url) == (ANSWER, decode.url)
    first, second = sent(prefill), sent(decode)
    assert second.pop("disagg_prefill_dp_rank") == first["routed_dp_rank"] == first["bootstrap_room"] % 2
    assert first == second
    assert (first["bootstrap_host"], first["bootstrap_port"], first["unheard_of"]) == ("127.0.0.1", 7001, {"a": [1]})
    for path, body in [
        ("/v1/chat/completions", {"messages": HELLO, "n": 4}),
        ("/generate", {"text": ["a", "b"], "sampling_params": {"n": 2}}),
    ]:
        corral.ok("POST", path, {"model": MODEL, **body})
        assert len(set(sent(decode)["bootstrap_room"])) == 4
        assert sent(decode)["bootstrap_port"] == [7001] * 4


def test_vllm_prefills_one_token_first_and_decode_gets_its_parameters(corral, add_pair):
    prefill, decode = add_pair("vllm")
    prefill.on_chat(answering(200, json.dumps(reply(0, kv_transfer_params={"remote_block_ids": [4]}))))
    asked = {"max_completion_tokens": 50, "stream_options": {"include_usage": True}, "min_tokens": 3, "unheard_of": 1}
    assert corral.open_stream(**asked).finish().text == ANSWER
    common = {"model": MODEL, "messages": HELLO, "unheard_of": 1}
    assert sent(prefill) == common | {
        "max_tokens": 1,
        "max_completion_tokens": 1,
        "stream": False,
        "ignore_eos": True,
        "kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False},
    }
    assert sent(decode) == common | asked | {"stream": True, "kv_transfer_params": {"remote_block_ids": [4]}}
    assert corral.ok("POST", "/v1/messages", {**common, "max_tokens": 9})["content"][0]["text"] == ANSWER
    assert "kv_transfer_params" in sent(decode)
    assert content(corral.chat(n=2)) == ANSWER
    assert len(prefill.requests) == 2
    assert "kv_transfer_params" not in sent(decode)


def test_mooncake_over_http_is_named_in_the_spec(corral, add_pair):
    spec = {"url": "http://127.0.0.1:1", "worker_type": "prefill", "kv_connector": "MooncakeConnector"}
    assert error(corral.request("POST", "/workers", spec), 400)["param"] == "kv_engine_id"
    prefill, decode = add_pair("vllm", kv_connector="MooncakeConnector", kv_engine_id="p")
    assert content(corral.chat()) == ANSWER
    told = sent(decode)["kv_transfer_params"]
    assert told["transfer_id"] == sent(prefill)["kv_transfer_params"]["transfer_id"]
    assert (told["remote_engine_id"], told["remote_bootstrap_addr"]) == ("p", "http://127.0.0.1:8998")


@each_engine
def test_cached_tokens_are_prefills(corral, add_pair, kind):
    prefill, decode = add_pair(kind)
    for of_prefill, of_decode in [(3, 90), (None, 90), (3, None)]:
        prefill.on_chat(answering(200, json.dumps(reply(of_prefill))))
        decode.on_chat(answering(200, json.dumps(reply(of_decode))))
        response = corral.chat()
        assert response.json()["usage"]["prompt_tokens_details"] == {"cached_tokens": of_prefill or 0}
        assert content(response) == '"cached_tokens": 1'

    async def stream(request):
        response = await begin_stream(request)
        await response.write(chunk("a", "stop") + b"data: %b\n\n" % json.dumps(reply(90)).encode() + DONE)
        return response

    decode.on_chat(stream)
    assert '{"cached_tokens": 3}' in corral.chat(stream=True).text


@each_engine
def test_a_failed_prefill_ends_decode_and_another_is_tried(corral, add_pair, http_engine, kind):
    prefill, decode = add_pair(kind)
    decode.gate.clear()
    prefill.on_chat(answering(400, '{"error": {"message": "too long"}}'))
    assert corral.chat().json() == {"error": {"message": "too long"}}
    prefill.on_chat(answering(200, 'data: {"error": {"message": "no room"}}\n\n'))
    assert "no room" in error(corral.chat(), 502)["message"]
    wait_for(lambda: not decode.running)
    prefill.stop()
    spare = http_engine(kind)
    corral.add(spare.url, worker_type="prefill", priority=1)

    async def after_prefill(request):
        while not spare.requests:
            await decode.pass_gate()
        return web.json_response(reply(None))

    decode.on_chat(after_prefill)
    spare.on_chat(lambda request: (decode.gate.set(), spare.complete(request))[1])
    assert routed_to(corral.chat()) == decode.url
    assert len(spare.requests) == 1


def test_a_failed_decode_ends_prefill(corral, add_pair):
    prefill, decode = add_pair("sglang")
    prefill.gate.clear()

    async def fail_late(request):
        await decode.pass_gate()
        return web.Response(status=500, text="out of memory")

    decode.gate.clear()
    decode.on_chat(fail_late)
    prefill.on_chat(lambda request: (decode.gate.set(), prefill.complete(request))[1])
    assert corral.chat().text == "out of memory"
    wait_for(lambda: prefill.cancelled == 1)
