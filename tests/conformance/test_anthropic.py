"""Anthropic's client, against gRPC and HTTP workers."""

import json

import anthropic
import grpc
import pytest

from tests.support.corral import HELLO
from tests.support.grpc_engine import ANSWER, KINDS
from tests.support.http_engine import DONE, answering, begin_stream, chunk
from tests.support.tool_samples import ARGUMENTS, CALLS, SAMPLES, TOOLS

THINKING = {"type": "enabled", "budget_tokens": 1024}
OFFERED = [
    {"name": "weather", "input_schema": TOOLS[0]["function"]["parameters"]},
    {"name": "clock", "input_schema": {"type": "object"}},
]


def blocks(message):
    return [(b.name, b.input) if b.type == "tool_use" else (b.type, getattr(b, b.type)) for b in message.content]


def event(**fields):
    return b"data: %b\n\n" % json.dumps(fields).encode()


def test_text_endings_and_usage(scripted):
    scripted.engine.cached_tokens = cached = 0 if scripted.kind == "mlx" else 16
    for message in scripted.both_messages(system=[{"type": "text", "text": "Be brief"}], extra_body={"temperature": 0}):
        assert (blocks(message), message.stop_reason) == ([("text", ANSWER)], "end_turn")
        usage = message.usage
        assert (usage.input_tokens, usage.cache_read_input_tokens) == (len(scripted.seen["input_ids"]) - cached, cached)
        assert usage.output_tokens == len(ANSWER.encode()) + 1
    assert scripted.prompt.startswith("<|im_start|>system\nBe brief<|im_end|>") and scripted.seen["temperature"] == 0
    assert [message.stop_reason for message in scripted.both_messages(max_tokens=2)] == ["max_tokens"] * 2
    for message in scripted.both_messages(stop_sequences=[" aus"]):
        assert (blocks(message), message.stop_reason, message.stop_sequence) == (
            [("text", "Grüße")],
            "stop_sequence",
            " aus",
        )


@pytest.mark.parametrize("kind", KINDS)
def test_thinking_tools_and_their_results(serve, kind):
    served = serve(kind, reasoning_parser="qwen3", settings={"answer": f"<think>Hm.</think>Sure.{SAMPLES[0][1]}"})
    for message in served.both_messages(tools=OFFERED, thinking=THINKING):
        assert (blocks(message), message.stop_reason) == ([("thinking", "Hm."), ("text", "Sure."), *CALLS], "tool_use")
    results = [{"type": "tool_result", "tool_use_id": block.id, "content": "sunny"} for block in message.content[2:]]
    history = [*HELLO, {"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    assert [blocks(message)[0] for message in served.both_messages(history, tools=OFFERED)] == [("text", "Sure.")] * 2
    assert served.prompt.count("sunny") == 2 and "東京" in served.prompt
    counted = served.messages.count_tokens(model=served.model, messages=history, tools=OFFERED)
    assert counted.input_tokens == len(served.seen["input_ids"])


def test_a_forced_tool_a_format_and_a_begun_answer(serve):
    served = serve(settings={"answer": ARGUMENTS})
    forced = served.both_messages(tools=OFFERED, tool_choice={"type": "tool", "name": "weather"})
    assert [blocks(message) for message in forced] == [CALLS[:1]] * 2
    served.both_messages(output_config={"format": {"type": "json_schema", "schema": {"type": "object"}}})
    assert served.seen["constraint"] == ("json_schema", '{"type":"object"}')
    served.both_messages([*HELLO, {"role": "assistant", "content": "It is"}])
    assert served.prompt.endswith("assistant\nIt is")


def test_events_come_in_anthropics_order_and_begin_with_the_prompts_size(serve):
    served = serve(settings={"answer": "ab"})
    events = list(served.messages.create(model=served.model, messages=HELLO, max_tokens=9, stream=True))
    deltas = ["content_block_start", "content_block_delta", "content_block_delta", "content_block_stop"]
    assert [event.type for event in events] == ["message_start", *deltas, "message_delta", "message_stop"]
    assert events[0].message.usage.input_tokens == 24


def test_an_http_worker_gets_a_chat_request(serve_http):
    served = serve_http()
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    history = [
        *HELLO,
        {"role": "assistant", "content": [{"type": "tool_use", "id": "t1", "name": "clock", "input": {}}]},
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "t1", "content": [{"type": "text", "text": "noon"}, picture]}
            ],
        },
    ]
    choice = {"type": "any", "disable_parallel_tool_use": True}
    for message in served.both_messages(history, system="Be brief", tools=OFFERED[1:], tool_choice=choice):
        assert (blocks(message), message.stop_reason) == ([("text", served.engine.answer)], "end_turn")
    received = served.engine.requests[-1]
    assert received.path == "/v1/chat/completions" and "x-api-key" not in received.headers
    call = {"id": "t1", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
    assert json.loads(received.body) == {
        "model": served.model,
        "max_tokens": 300,
        "messages": [
            {"role": "system", "content": "Be brief"},
            *HELLO,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "t1", "content": "noon"},
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]},
        ],
        "tools": [{"type": "function", "function": {"name": "clock", "parameters": {"type": "object"}}}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
    }


def test_an_http_workers_calls_come_in_pieces(serve_http):
    def call(index, **function):
        return event(choices=[{"delta": {"tool_calls": [{"index": index, "function": function}]}}])

    async def pieces(request):
        response = await begin_stream(request)
        await response.write(event(choices=[{"delta": {"reasoning": "Hm."}}]) + call(0, name="weather"))
        for character in ARGUMENTS:
            await response.write(call(0, arguments=character))
        await response.write(
            call(1, name="clock", arguments="")
            + call(2, name="bad", arguments="{x}")
            + chunk(finish_reason="tool_calls")
        )
        await response.write(event(choices=[], usage={"prompt_tokens": 7, "completion_tokens": 9}) + DONE)
        return response

    served = serve_http("vllm")
    served.engine.on_chat(pieces)
    with served.messages.stream(model=served.model, messages=HELLO, max_tokens=2000, thinking=THINKING) as stream:
        message = stream.get_final_message()
    assert (blocks(message), message.stop_reason) == ([("thinking", "Hm."), *CALLS, ("text", "bad({x})")], "tool_use")
    assert (message.usage.input_tokens, message.usage.output_tokens) == (7, 9)
    assert json.loads(served.engine.requests[-1].body)["chat_template_kwargs"]["enable_thinking"] is True


def test_errors_have_anthropics_form_and_raise_its_exceptions(serve, serve_http):
    def refusal(served, exception, **fields):
        with pytest.raises(exception) as raised:
            served.messages.create(**{"model": served.model, "messages": HELLO, "max_tokens": 9, **fields})
        assert raised.value.body.keys() == {"type", "error"}
        return raised.value.body["error"]["type"], raised.value.body["error"]["message"]

    over_grpc, over_http = serve(), serve_http()
    assert refusal(over_grpc, anthropic.NotFoundError, model="typo")[0] == "not_found_error"
    for fields in (
        {"messages": []},
        {"extra_body": {"max_tokens": None}},
        {"tools": [{"type": "web_search_20250305", "name": "s"}]},
        {"messages": [{"role": "user", "content": [{"type": "text"}]}]},
    ):
        assert refusal(over_http, anthropic.BadRequestError, **fields)[0] == "invalid_request_error"
    over_grpc.engine.refusal = grpc.StatusCode.RESOURCE_EXHAUSTED
    assert refusal(over_grpc, anthropic.RateLimitError) == ("rate_limit_error", "scripted refusal")
    over_http.engine.on_chat(answering(400, '{"error": {"message": "too long"}}'))
    assert refusal(over_http, anthropic.BadRequestError) == ("invalid_request_error", "too long")
    over_http.engine.on_chat(answering(200, "<html>"))
    assert refusal(over_http, anthropic.InternalServerError)[0] == "api_error"
    assert over_http.corral.request("POST", "/v1/messages", data="{").json()["type"] == "error"


def test_a_broken_stream_raises(serve):
    served = serve(settings={"ending": "silently"})
    with pytest.raises(anthropic.APIStatusError, match="before its end"):
        served.both_messages()


def test_the_key_is_taken_from_anthropics_header(start_corral, http_engine):
    corral = start_corral("--api-key", "client")
    corral.add(http_engine().url)

    def create(key):
        client = anthropic.Anthropic(base_url=corral.url, api_key=key, max_retries=0)
        return client.messages.create(model="test-model", messages=HELLO, max_tokens=9)

    assert create("client").stop_reason == "end_turn"
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        create("wrong")


def refusal_of(served, **fields):
    with pytest.raises(anthropic.BadRequestError) as raised:
        served.messages.create(**{"model": served.model, "messages": HELLO, "max_tokens": 900, **fields})
    return raised.value.body["error"]["message"]


def test_a_full_context_is_told_in_anthropics_words(serve):
    served = serve()
    assert refusal_of(served, max_tokens=3000) == "input length and `max_tokens` exceed context limit: 24 + 3000 > 2048"
    long = [{"role": "user", "content": "x" * 3000}]
    assert refusal_of(served, messages=long) == "prompt is too long: 3019 tokens > 2048 maximum"


ASKS_TOO_MUCH = "input length and `max_tokens` exceed context limit: {} + 900 > 800"
TOO_LONG = "prompt is too long: {} tokens > 800 maximum"
IS_800 = "This model's maximum context length is 800 tokens."


def test_an_http_workers_full_context_is_told_in_anthropics_words(serve_http):
    served = serve_http()
    for error, expected in [
        (f"{IS_800} However, your prompt contains at least 801 input tokens", TOO_LONG.format(801)),
        (f"{IS_800} However, your prompt contains 90000 characters (for 800 input tokens)", TOO_LONG.format(801)),
        (f"{IS_800} However, you requested 950 tokens (50 in the messages, 900 in", ASKS_TOO_MUCH.format(50)),
        ("max_tokens=900 cannot be greater than max_model_len=max_total_tokens=800.", ASKS_TOO_MUCH.format(1)),
        ("The decoder prompt (length 990) is longer than the maximum model length of 800.", TOO_LONG.format(990)),
        ("The input (990 tokens) is longer than the model's context length (800 tokens).", TOO_LONG.format(990)),
        ("maximum context length of 800 tokens. A total of 950: 50 tokens from the input", ASKS_TOO_MUCH.format(50)),
        ({"message": "too large", "n_prompt_tokens": 990, "n_ctx": 800}, TOO_LONG.format(990)),
        ("temperature must be at most 2", "temperature must be at most 2"),
    ]:
        served.engine.on_chat(answering(400, json.dumps({"error": error})))
        assert refusal_of(served) == expected


def test_claude_codes_billing_line_is_not_in_the_prompt(serve):
    served = serve()
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1a;", "Be brief")]
    served.both_messages(system=system)
    assert served.prompt.startswith("<|im_start|>system\nBe brief<|im_end|>")


def test_references_and_search_results_reach_the_model_as_text(serve):
    served = serve()
    found = {"type": "search_result", "title": "Ports", "source": "wiki", "content": [{"type": "text", "text": "Oban"}]}
    content = [{"type": "tool_reference", "tool_name": "weather"}, found]
    history = [
        *HELLO,
        {"role": "assistant", "content": [{"type": "tool_use", "id": "t1", "name": "clock", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t1", "content": content}]},
    ]
    served.both_messages(history, tools=OFFERED, thinking={"type": "between_tools"})
    assert "The tool weather is available.\nPorts (wiki)\nOban" in served.prompt


def test_no_max_tokens_only_prefills(serve, serve_http):
    for served in (serve(), serve_http()):
        for message in served.both_messages(max_tokens=0):
            assert (message.content, message.stop_reason, message.usage.output_tokens) == ([], "max_tokens", 0)


def test_vllms_own_fields_are_not_dropped(serve, serve_http):
    over_grpc, over_http = serve(chat_template="Be {{ mood }}"), serve_http()
    over_grpc.both_messages(extra_body={"chat_template_kwargs": {"mood": "calm"}})
    assert over_grpc.prompt == "Be calm"
    assert "cache_salt" in refusal_of(over_grpc, extra_body={"cache_salt": "team"})
    over_http.both_messages(extra_body={"cache_salt": "team"})
    assert json.loads(over_http.engine.requests[-1].body)["cache_salt"] == "team"


@pytest.mark.parametrize(
    ("kind", "asked", "counts"),
    [
        ("vllm", b'"continuous_usage_stats":true', {"usage": {"prompt_tokens": 7, "completion_tokens": 1}}),
        ("llamacpp", b'"timings_per_token":true', {"timings": {"prompt_n": 7, "cache_n": 0}}),
    ],
)
def test_an_http_workers_stream_begins_with_the_prompts_size(serve_http, kind, asked, counts):
    async def counting(request):
        response = await begin_stream(request)
        await response.write(event(choices=[{"delta": {"role": "assistant"}}]))
        await response.write(
            event(choices=[{"delta": {"content": "a"}}], **counts) + chunk(finish_reason="stop") + DONE
        )
        return response

    served = serve_http(kind)
    served.engine.on_chat(counting)
    events = list(served.messages.create(model=served.model, messages=HELLO, max_tokens=9, stream=True))
    assert events[0].message.usage.input_tokens == 7 and asked in served.engine.requests[-1].body


def test_responses_and_errors_have_a_request_id(serve):
    served = serve()
    assert served.messages.create(model=served.model, messages=HELLO, max_tokens=9)._request_id
    with pytest.raises(anthropic.NotFoundError) as raised:
        served.messages.create(model="typo", messages=HELLO, max_tokens=9)
    assert raised.value.request_id == raised.value.response.headers["x-request-id"]


def test_a_documents_heading_and_a_last_call_reach_the_model(serve):
    served, source = serve(), {"type": "text", "media_type": "text/plain", "data": "Oban"}
    document = {"type": "document", "source": source, "title": "Ports", "context": "From 1990"}
    call = {"type": "tool_use", "id": "t1", "name": "clock", "input": {"zone": "UTC"}}
    served.both_messages([{"role": "user", "content": [document]}, {"role": "assistant", "content": [call]}])
    assert "Ports\nFrom 1990\nOban" in served.prompt and "UTC" in served.prompt
