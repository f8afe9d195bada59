"""OpenAI's client on /v1/responses, against gRPC workers and HTTP engines with and without the route."""

import json

import grpc
import openai
import pytest
from aiohttp import web
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.prompts.vision import part as image_part
from tests.prompts.vision import saved
from tests.support.corral import error
from tests.support.grpc_engine import ANSWER
from tests.support.grpc_engine.script import logprob
from tests.support.http_engine import ANSWER as HTTP_ANSWER
from tests.support.http_engine import DONE, answering, begin_stream, chunk
from tests.support.pictures import picture
from tests.support.responses_engine import serve_responses
from tests.support.tool_samples import ARGUMENTS, CALLS, SAMPLES, TOOLS

EVENT = TypeAdapter(ResponseStreamEvent)
FUNCTIONS = [{"type": "function", **tool["function"]} for tool in TOOLS]
RED = image_part(saved(picture("red")))["image_url"]["url"]
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "PATCH"'}
AGENT_TOOLS = [
    {"type": "custom", "name": "patch", "description": "Edits files.", "format": GRAMMAR},
    {"type": "namespace", "name": "office", "description": "At work.", "tools": FUNCTIONS},
    {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}},
    {"type": "web_search"},
]


def streamed(served, **fields):
    """Each event must be valid for the SDK's own types, which its client does not check."""
    response = served.post("/v1/responses", **{"input": "Hello", "stream": True, **fields})
    assert response.status_code == 200, response.text
    lines = response.content.decode().split("\n")
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    assert [line[7:] for line in lines if line.startswith("event: ")] == [event["type"] for event in events]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    for event in events:
        if event["type"] != "response.failed":  # whose codes are a closed list of OpenAI's own
            EVENT.validate_python(event)
    return events


def both(served, **fields):
    whole = served.corral.openai().responses.with_raw_response.create(
        model=served.model, **{"input": "Hello", **fields}
    )
    fields |= fields.pop("extra_body", {})
    events = streamed(served, **fields)
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == (
        events[-1]["response"]["output"]
    )
    return [Response.model_validate_json(whole.text), Response.model_validate(events[-1]["response"])]


def items(response):
    def short(item):
        match item.type:
            case "function_call":
                return item.name, json.loads(item.arguments)
            case "custom_tool_call":
                return item.name, item.input
            case "tool_search_call":
                return item.type, item.arguments
        return item.type, "".join(part.text for part in item.content)

    return list(map(short, response.output))


def call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.fixture
def chat_only(serve_http):
    served = serve_http()
    served.engine.routes["/v1/responses"] = answering(404)
    return served


def test_text_endings_and_usage(scripted):
    scripted.engine.cached_tokens = cached = 0 if scripted.kind == "mlx" else 16
    for response in both(scripted, instructions="Be brief", temperature=0, metadata={"a": "b"}):
        assert (items(response), response.status) == ([("message", ANSWER)], "completed")
        assert (response.instructions, response.temperature, response.metadata) == ("Be brief", 0, {"a": "b"})
        usage = response.usage
        assert (usage.input_tokens, usage.output_tokens) == (len(scripted.seen["input_ids"]), len(ANSWER.encode()) + 1)
        assert usage.input_tokens_details.cached_tokens == cached
    assert scripted.prompt.startswith("<|im_start|>system\nBe brief<|im_end|>\n<|im_start|>user\nHello<|im_end|>")
    assert scripted.seen["temperature"] == 0
    for response in both(scripted, max_output_tokens=2):
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert (response.output_text, response.output[0].status) == ("Gr", "incomplete")


def test_reasoning_calls_and_their_results(serve):
    served = serve(reasoning_parser="qwen3", settings={"answer": f"<think>Hm.</think>Sure.{SAMPLES[0][1]}"})
    expected = [("reasoning", "Hm."), ("message", "Sure."), *CALLS]
    for response in both(served, tools=FUNCTIONS):
        assert items(response) == expected and response.usage.output_tokens_details.reasoning_tokens > 0
    with served.corral.openai().responses.stream(model=served.model, input="Hello", tools=FUNCTIONS) as stream:
        events = list(stream)
        assert items(stream.get_final_response()) == expected
    for kind, whole in ("reasoning_text", "Hm."), ("output_text", "Sure."):
        assert "".join(event.delta for event in events if event.type == f"response.{kind}.delta") == whole

    assert response.output[0].summary == []
    assert items(both(served, tools=FUNCTIONS, extra_body={"include_reasoning": False})[0]) == expected[1:]
    for summarized in both(served, reasoning={"summary": "auto"}):
        assert [part.text for part in summarized.output[0].summary] == ["Hm."]

    results = [{"type": "function_call_output", "call_id": c.call_id, "output": "sunny"} for c in response.output[2:]]
    output = [item.to_dict() for item in response.output]
    both(served, input=[{"role": "user", "content": "Hello"}, *output, *results], tools=FUNCTIONS)
    replayed = served.prompt
    assert replayed.count("sunny") == 2 and "東京" in replayed
    both(served, input=results, previous_response_id=response.id, tools=FUNCTIONS)
    assert served.prompt == replayed


def test_custom_tools_namespaces_and_tool_search(serve):
    text = 'a "quoted"\nline'
    answer = call("patch", {"input": text}) + call("office__clock", {}) + call("tool_search", {"query": "mail"})
    served = serve(settings={"answer": answer, "context_length": 8192})
    for response in both(served, tools=AGENT_TOOLS):
        assert items(response) == [("patch", text), ("clock", {}), ("tool_search_call", {"query": "mail"})]
        assert (response.output[0].type, response.output[1].namespace) == ("custom_tool_call", "office")
        assert [tool.type for tool in response.tools] == ["custom", "namespace", "tool_search"]
    assert "PATCH" in served.prompt and "At work." in served.prompt and "web_search" not in served.prompt

    patch, clock, search = (item.call_id for item in response.output)
    results = [
        {"type": "custom_tool_call_output", "call_id": patch, "output": "patched"},
        {"type": "function_call_output", "call_id": clock, "output": [{"type": "input_text", "text": "noon"}]},
        {"type": "tool_search_output", "call_id": search, "tools": [{"type": "function", "name": "mail"}]},
    ]
    served.engine.answer = call("mail", {})
    for followed in both(served, input=results, previous_response_id=response.id, tools=AGENT_TOOLS):
        assert items(followed) == [("mail", {})]
    assert all(word in served.prompt for word in ("quoted", "patched", "noon"))
    assert served.prompt.count("office__clock") == 2


def test_a_format_a_forced_tool_logprobs_and_engines_own_fields(serve):
    served, schema = serve(settings={"answer": ARGUMENTS}), FUNCTIONS[0]["parameters"]
    for response in both(served, text={"format": {"type": "json_schema", "name": "w", "schema": schema}}):
        assert (response.output_text, response.text.format.schema_) == (ARGUMENTS, schema)
    assert json.loads(served.seen["constraint"][1]) == schema
    for response in both(served, tools=FUNCTIONS, tool_choice={"type": "function", "name": "weather"}):
        assert items(response) == CALLS[:1]
    served.engine.answer = "Hi"
    for response in both(served, include=["message.output_text.logprobs"], extra_body={"top_k": 7}):
        expected = [(served.engine.tokenizer.decode([t]), logprob(t)) for t in served.engine.tokenizer.encode("Hi").ids]
        assert [(entry.token, entry.logprob) for entry in response.output[0].content[0].logprobs] == expected
    assert served.seen["top_k"] == 7


def test_images_in_messages_and_in_results(serve, tiny_vision_model):
    served = serve("vllm", folder=tiny_vision_model, settings={"supports_vision": True})
    image = {"type": "input_image", "image_url": RED}
    served.chat([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": RED}}]}])
    as_chat = served.seen["input_ids"]
    response, _ = both(served, input=[{"role": "user", "content": [image]}])
    assert served.seen["input_ids"] == as_chat
    one = served.prompt.count("<image>")
    looked = [
        {"type": "function_call", "call_id": "c", "name": "look", "arguments": ""},
        {"type": "function_call_output", "call_id": "c", "output": [image]},
    ]
    both(served, input=looked, previous_response_id=response.id)
    assert served.prompt.count("<image>") == 2 * one > 0
    looked[1]["output"] = [image | {"image_url": "data:image/png;base64,AAAA"}]
    assert error(served.post("/v1/responses", input=looked), 400)["param"] == "input[1].output[0]"


def test_bad_and_unsupported_input_names_its_field(serve):
    served = serve()
    for param, fields in [
        ("input", {"input": []}),
        ("input", {"input": "x" * 3000}),
        ("input[0]", {"input": [{"type": "function_call", "name": "f"}]}),
        ("input[0]", {"input": [{"role": "robot", "content": "a"}]}),
        ("input[0]", {"input": [{"type": "item_reference", "id": "a"}]}),
        ("input[0].content[0]", {"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "a"}]}]}),
        ("input[0].content[0]", {"input": [{"role": "user", "content": [{"type": "input_text"}]}]}),
        ("tools[1]", {"tools": [FUNCTIONS[0], {"type": "code_interpreter"}]}),
        ("tools[1]", {"tools": [FUNCTIONS[0], {"type": "custom", "name": "weather"}]}),
        ("tools[0]", {"tools": [{"type": "function", "name": "x" * 257}]}),
        ("tools", {"tools": [{"type": "namespace", "name": "n", "description": "x" * 4001, "tools": [{}] * 4000}]}),
        ("tool_choice", {"tools": FUNCTIONS, "tool_choice": {"type": "function", "name": "other"}}),
        ("tool_choice", {"tools": [{"type": "web_search"}], "tool_choice": "required"}),
        ("text.format", {"text": {"format": {"type": "json_schema", "schema": {"type": "nothing"}}}}),
        ("background", {"background": True}),
        ("prompt_logprobs", {"prompt_logprobs": 0}),
        ("conversation", {"conversation": "conv_1"}),
        ("use_beam_search", {"use_beam_search": True}),
        ("temperature", {"temperature": -1}),
        ("store", {"store": "no"}),
        ("n", {"n": 2}),
    ]:
        assert error(served.post("/v1/responses", **{"input": "Hi", **fields}), 400)["param"] == param, fields
    assert error(served.post("/v1/responses/compact", input="Hi"), 404)["code"] == "unsupported_route"
    assert served.engine.requests == []


def test_a_stream_that_breaks_ends_as_failed_and_is_not_stored(serve):
    served = serve(settings={"ending": grpc.StatusCode.INTERNAL})
    *_, said, failed = streamed(served)
    assert (said["type"], failed["type"], failed["response"]["status"]) == ("error", "response.failed", "failed")
    assert failed["response"]["error"]["code"] == said["code"] == "worker_error"
    error(served.corral.request("GET", f"/v1/responses/{failed['response']['id']}"), 404)
    with pytest.raises(openai.APIError):
        list(served.corral.openai().responses.create(model=served.model, input="Hello", stream=True))


def test_a_stream_that_moves_to_another_worker_is_one_response(serve):
    served = serve()
    engines = [served.engine, serve(model=served.model).engine]
    for engine in engines:
        engine.gate.clear()
    stream = served.corral.openai().responses.create(model=served.model, input="Hello", stream=True)
    first, second = sorted(engines, key=lambda engine: not engine.requests)
    second.gate.set()
    first.stop()
    events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events))) and second.requests
    assert served.corral.openai().responses.retrieve(events[0].response.id).output_text == ANSWER


def test_an_http_engine_without_the_route_gets_a_chat(chat_only):
    history = [
        {"role": "developer", "content": "Two"},
        {"role": "user", "content": "Look"},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"type": "function_call", "call_id": "a", "namespace": "office", "name": "clock", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "x"},
        {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_image", "image_url": RED}]},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "ok"},
    ]
    options = {"instructions": "One", "max_output_tokens": 9, "reasoning": {"effort": "low"}, "tools": FUNCTIONS[1:]}
    for response in both(chat_only, input=history, **options, extra_body={"seed": 3, "client_metadata": {}}):
        assert items(response) == [("message", HTTP_ANSWER)]
    paths = [request.path for request in chat_only.engine.requests]
    assert paths == ["/v1/responses", "/v1/chat/completions", "/v1/chat/completions"]
    calls = [
        {"id": "a", "type": "function", "function": {"name": "office__clock", "arguments": "{}"}},
        {"id": "b", "type": "function", "function": {"name": "patch", "arguments": '{"input":"x"}'}},
    ]
    assert json.loads(chat_only.engine.requests[1].body) == {
        "model": chat_only.model,
        "messages": [
            {"role": "system", "content": "One\n\nTwo"},
            {"role": "user", "content": "Look"},
            {"role": "assistant", "content": "", "reasoning_content": "Hm", "tool_calls": calls},
            {"role": "tool", "content": "", "tool_call_id": "a"},
            {"role": "tool", "content": "ok", "tool_call_id": "b"},
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": RED, "detail": "auto"}}]},
        ],
        "tools": TOOLS[1:],
        "tool_choice": "auto",
        "max_tokens": 9,
        "reasoning_effort": "low",
        "seed": 3,
    }
    assert error(chat_only.post("/v1/responses", input="a", top_logprobs=1), 400)["param"] == "top_logprobs"


def test_an_http_engines_streamed_calls(chat_only):
    async def stream(request):
        response = await begin_stream(request)
        for index, function in (0, {"name": "weather"}), (0, {"arguments": ARGUMENTS}), (1, {"name": "clock"}):
            delta = {"tool_calls": [{"index": index, "function": function}]}
            await response.write(b"data: %b\n\n" % json.dumps({"choices": [{"delta": delta}]}).encode())
        await response.write(chunk(finish_reason="tool_calls") + DONE)
        return response

    chat_only.engine.on_chat(stream)
    response = Response.model_validate(streamed(chat_only, tools=FUNCTIONS)[-1]["response"])
    assert items(response) == CALLS and len({item.call_id for item in response.output}) == 2


def test_a_404_about_something_else_does_not_end_the_pass_through(serve_http):
    served = serve_http()
    served.engine.routes |= dict.fromkeys(("/v1/responses", "/v1/chat/completions"), answering(404))
    assert served.post("/v1/responses", input="a").status_code == 404
    serve_responses(served.engine)
    assert served.post("/v1/responses", input="a").json()["id"] in served.engine.responses


@pytest.mark.parametrize("stream", [False, True])
def test_an_engine_with_the_route_gets_and_gives_bytes(serve_http, stream):
    served = serve_http()
    serve_responses(served.engine)
    body = b'{ "model":"%b", "input" : "Hi", "tools": [{"type": "mcp"}], "stream": %b}'
    body %= (served.model.encode(), json.dumps(stream).encode())
    got = served.corral.request("POST", "/v1/responses", data=body).content
    ((response_id, sent),) = served.engine.responses.items()
    assert (served.engine.requests[-1].body, got) == (body, sent)
    assert served.corral.openai().responses.retrieve(response_id).output_text == HTTP_ANSWER


def test_only_a_finished_response_of_an_engine_is_stored(serve_http):
    async def queue(request):
        return web.json_response({"id": "resp_queued", "status": "queued", "output": []})

    served = serve_http()
    served.engine.routes["/v1/responses"] = queue
    assert served.post("/v1/responses", input="a", background=True).json()["status"] == "queued"
    error(served.corral.request("GET", "/v1/responses/resp_queued"), 404)


def test_a_hosted_tool_goes_to_the_engine_that_has_the_route(serve, serve_http):
    served = serve_http()
    serve_responses(served.engine)
    serve(model=served.model)
    for _ in range(4):
        assert served.post("/v1/responses", input="a", tools=[{"type": "mcp"}]).json()["id"] in served.engine.responses


@pytest.mark.parametrize("path", ["/v1/responses/compact", "/v1/responses/input_tokens"])
def test_an_engine_is_never_asked_for_a_previous_response(serve_http, path):
    served = serve_http()
    served.engine.routes |= {path: answering(200, "{}"), "/v1/responses": answering(404)}
    assert error(served.post(path, previous_response_id="resp_other"), 404)["code"] == "previous_response_not_found"
    own = served.post("/v1/responses", input="First").json()["id"]
    assert served.post(path, previous_response_id=own).ok
    assert b"First" in served.engine.requests[-1].body and own.encode() not in served.engine.requests[-1].body
