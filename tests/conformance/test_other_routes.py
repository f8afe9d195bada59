"""Embeddings, /generate, tokenizing, pass-through, ranks, loads and flushing."""

import http.client
import json
from collections import Counter

import anthropic
import openai
import pytest

from tests.support.corral import error
from tests.support.grpc_engine import ANSWER, EOS
from tests.support.grpc_engine.script import logprob
from tests.support.http_engine import answering, begin_stream


def test_embeddings_where_the_engine_has_them(scripted):
    create = scripted.corral.openai().embeddings.create
    if scripted.kind not in ("sglang", "vllm"):
        with pytest.raises(openai.BadRequestError, match="cannot give embeddings"):
            create(model=scripted.model, input="a")
        return
    for options in ({}, {"encoding_format": "float"}):
        answer = create(model=scripted.model, input=[[5, 6, 7], [8]], **options)
        assert [(entry.index, entry.embedding) for entry in answer.data] == [(0, [3, 5, 7, 0.5]), (1, [1, 8, 8, 0.5])]
        assert answer.usage.prompt_tokens == 4
    assert create(model=scripted.model, input="héllo").data[0].embedding[0] == 6
    for fields in ({"input": ""}, {"input": "x" * 3000}, {"input": "a", "dimensions": 2}):
        error(scripted.post("/v1/embeddings", **fields), 400)


def test_generate(scripted):
    ids = scripted.engine.tokenizer.encode(ANSWER).ids
    whole = scripted.corral.ok("POST", "/generate", {"text": "Once", "return_logprob": True})
    info = whole["meta_info"]
    assert (whole["text"], whole["output_ids"], info["finish_reason"]) == (
        ANSWER,
        ids,
        {"type": "stop", "matched": EOS},
    )
    assert (info["prompt_tokens"], info["completion_tokens"]) == (4, len(ids) + 1)
    assert info["output_token_logprobs"] == [[logprob(token), token, None] for token in ids]

    params = {"max_new_tokens": 2, "temperature": 0}
    *events, done = scripted.post("/generate", input_ids=[5], sampling_params=params, stream=True).text.split("data: ")[
        1:
    ]
    events = [json.loads(event) for event in events]
    assert ([event["text"] for event in events], done) == (["G", "Gr", "Gr"], "[DONE]\n\n")
    assert events[-1]["meta_info"]["finish_reason"] == {"type": "length", "length": 2}
    assert [
        result["text"] for result in scripted.post("/generate", text=["a", "b"], sampling_params=params).json()
    ] == ["Gr"] * 2


def test_a_bad_generate_request(serve):
    served = serve()
    for fields in (
        {},
        {"text": "a", "input_ids": [1]},
        {"text": "a", "sampling_params": {"max_token": 1}},
        {"text": "a", "image_data": "x"},
    ):
        error(served.post("/generate", **fields), 400)
    serve()
    assert "several" in error(served.corral.request("POST", "/generate", {"text": "a"}), 400)["message"]


def test_tokenizing_with_corrals_own_copy(serve, serve_http, tiny_model):
    over_grpc = serve()
    ids = over_grpc.engine.tokenizer.encode("hé").ids
    for served in (over_grpc, serve_http(tokenizer_path=str(tiny_model))):
        assert served.post("/v1/tokenize", prompt="hé").json() == {"tokens": ids, "count": 3, "char_count": 2}
        assert served.post("/v1/tokenize", prompt=["hé", ""]).json()["tokens"] == [ids, []]
        assert served.post("/v1/detokenize", tokens=[*ids, EOS]).json() == {"text": "hé"}
        assert served.post("/v1/detokenize", tokens=[ids, [EOS]], skip_special_tokens=False).json()["text"] == [
            "hé",
            "<|im_end|>",
        ]
        assert error(served.post("/v1/detokenize", tokens=[259]), 400)["param"] == "tokens"
        assert served.engine.requests == []
    assert error(serve_http().post("/v1/tokenize", prompt="a"), 400)["code"] == "tokenizer_not_found"


def test_other_routes_pass_through_to_http_workers_and_are_counted(serve, serve_http):
    served = serve_http(aliases=["other-name"])
    serve(model=served.model)
    served.engine.routes["/v1/rerank"] = answering(200, "ranked")
    for _ in range(3):
        assert served.post("/v1/rerank", query="q").text == "ranked"
    assert json.loads(served.engine.requests[-1].body) == {"model": served.model, "query": "q"}
    workers = served.corral.get(f"/workers?model={served.model}")["workers"]
    assert {worker["connection_mode"]: worker["requests_total"] for worker in workers} == {"http": 3, "grpc": 0}
    assert error(serve().post("/v1/rerank"), 400)["code"] == "unsupported_route"

    served.engine.routes["/v1/audio/transcriptions"] = answering(
        200, '{"text": "heard"}', content_type="application/json"
    )
    sound = bytes(range(256))
    assert served.corral.openai().audio.transcriptions.create(model="other-name", file=sound).text == "heard"
    received = served.engine.requests[-1]
    assert sound in received.body and f'name="model"\r\n\r\n{served.model}\r\n'.encode() in received.body
    assert received.headers["content-type"].startswith("multipart/form-data; boundary=")


def test_the_engines_own_routes_outside_v1_pass_through(serve, serve_http):
    served, paths = serve_http(aliases=["short"]), ("/rerank", "/v2/rerank", "/score", "/pooling", "/tokenize")
    for path in paths:
        served.engine.routes[path] = answering(200, path)
        for sent, got in ({"text": "a"}, {"text": "a"}), ({"model": "short"}, {"model": served.model}):
            assert served.corral.request("POST", path, sent).text == path
            assert json.loads(served.engine.requests[-1].body) == got
    over_grpc = serve()
    for path in paths:
        assert error(over_grpc.post(path), 400)["code"] == "unsupported_route"
        assert error(served.corral.request("POST", path, {}), 400)["param"] == "model"


def test_the_list_of_models_in_both_clients(serve, serve_http):
    corral = serve_http(model="a", aliases=["c"]).corral
    serve_http(model="b")
    serve(model="b")
    lengths = {"a": 4096, "b": 2048, "c": 4096}
    assert {model.id: model.max_model_len for model in corral.openai().models.list()} == lengths

    models = anthropic.Anthropic(base_url=corral.url, api_key="unused", max_retries=0).models
    assert {model.id: model.max_input_tokens for model in models.list(limit=2)} == lengths
    page = models.list(limit=2)
    assert (page.first_id, page.last_id, page.has_more, models.list().has_more) == ("a", "b", True, False)
    assert [model.id for model in models.list(before_id="c", limit=1)] == ["b", "a"]
    card = anthropic.types.ModelInfo.model_validate_json(models.with_raw_response.retrieve("c").read())
    assert (card.type, card.display_name) == ("model", "c")
    with pytest.raises(anthropic.NotFoundError) as missing:
        models.retrieve("d")
    assert missing.value.body["error"]["type"] == "not_found_error"
    for bad in ({"limit": 0}, {"limit": 1001}, {"after_id": "d"}):
        with pytest.raises(anthropic.BadRequestError, match=next(iter(bad))):
            models.list(**bad)


def test_no_route_that_manages_an_engine_passes_through(serve_http):
    served = serve_http()
    for path in ("/v1/load_lora_adapter", "/v1/../flush_cache", "/v1/%2e%2e/flush_cache", "/v1/tokenizers"):
        connection = http.client.HTTPConnection("127.0.0.1", served.corral.port)
        connection.request("POST", path, json.dumps({"model": served.model}))
        assert connection.getresponse().status == 404
        connection.close()
    assert served.engine.requests == []


@pytest.mark.parametrize("last", ["response.completed", "response.output_text.delta"])
def test_a_responses_stream_is_whole_only_with_its_last_event(serve_http, last):
    sent = b'event: %b\ndata: {"type": "%b"}\n\n' % (last.encode(), last.encode())

    async def stream(request):
        response = await begin_stream(request)
        await response.write(sent)
        return response

    served = serve_http()
    served.engine.routes["/v1/responses"] = stream
    got = served.post("/v1/responses", stream=True).content
    assert got.startswith(sent) and (got == sent) == (last == "response.completed")


@pytest.mark.parametrize("kind", ["sglang", "vllm", "tokenspeed"])
def test_ranks_are_chosen_one_by_one_under_one_worker(serve, kind):
    served = serve(kind, settings={"dp_size": 3})
    served.engine.gate.clear()
    streams = [served.chat(stream=True) for _ in range(6)]
    assert Counter(request.data_parallel_rank for request in served.engine.requests) == {0: 2, 1: 2, 2: 2}
    (worker,) = served.corral.get("/workers")["workers"]
    assert (worker["runtime_type"], worker["dp_size"], worker["load"]) == (kind, 3, 6)
    drain = served.corral.drain(worker["id"])
    loads = served.corral.get("/get_loads")
    assert ([load["dp_rank"] for load in loads["loads"]], loads["aggregate"]["total_running_reqs"]) == ([0, 1, 2], 6)
    served.engine.gate.set()
    assert all("".join(chunk.choices[0].delta.content or "" for chunk in stream) == ANSWER for stream in streams)
    served.corral.finish(drain)


def test_sglangs_http_server_is_told_the_rank_unless_the_client_has(serve_http):
    served = serve_http("sglang")
    for fields in ({}, {}, {"data_parallel_rank": 7}):
        served.chat(extra_body=fields)
    assert [json.loads(request.body)["data_parallel_rank"] for request in served.engine.requests] == [0, 1, 7]


def test_detection_loads_and_flushing(scripted):
    corral, engine, is_able = scripted.corral, scripted.engine, scripted.kind not in ("trtllm", "mlx")
    (worker,) = corral.get("/workers")["workers"]
    assert (worker["runtime_type"], worker["models"][0]["context_length"]) == (scripted.kind, 2048)
    loads = corral.get("/get_loads")
    assert {(load["worker"], load["token_usage"]) for load in loads["loads"]} == (
        {(engine.url, 0.25)} if is_able else set()
    )
    assert len(loads["failed"]) == (not is_able)
    assert corral.request("GET", f"/ui/workers/{worker['id']}").ok

    flushed = corral.ok("POST", "/flush_cache", status=200 if is_able else 206)
    assert flushed["workers_flushed"] == engine.flushes == is_able
    engine.flush_fails = True
    (failure,) = corral.ok("POST", "/flush_cache", status=206)["failed"]
    assert ("in flight" if is_able else "cannot flush") in failure["error"]
    assert corral.get("/events?kind=cache.flushed")["events"]


def test_http_engines_are_flushed_by_their_own_routes(serve_http):
    vllm, sglang = serve_http("vllm"), serve_http("sglang")
    vllm.engine.routes["/reset_prefix_cache"] = sglang.engine.routes["/flush_cache"] = answering(200)
    cache = 'vllm:cache_config_info{block_size="16",engine="0",mamba_block_size="4",num_gpu_blocks="100"} 1.0'
    vllm.engine.routes["/metrics"] = answering(200, f'vllm:num_requests_running{{engine="0"}} 3.0\n{cache}\n')
    assert vllm.corral.ok("POST", f"/flush_cache?model={vllm.model}")["successful"] == [vllm.engine.url]
    assert vllm.corral.ok("POST", "/flush_cache")["workers_flushed"] == 2
    [load] = vllm.corral.get("/get_loads")["loads"]
    assert (load["num_running_reqs"], load["max_total_num_tokens"]) == (3, 1600)
