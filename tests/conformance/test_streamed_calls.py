"""A long call reaches each API's client while the engine is still writing it."""

import json

import anthropic
import pytest

from tests.support.corral import HELLO
from tests.support.http_engine import DONE, answering, begin_stream, chunk
from tests.support.tool_samples import TOOLS

ARGUMENTS = {"city": 'A "long"\nname, 東京. ' * 20}
WRITTEN = json.dumps(ARGUMENTS, ensure_ascii=False)
SCHEMA = TOOLS[0]["function"]["parameters"]


@pytest.fixture
def over_grpc(serve):
    answer = f'Sure.<tool_call>{{"name": "weather", "arguments": {WRITTEN}}}</tool_call>'
    return serve(settings={"answer": answer, "gate_after": 400, "context_length": 4096})


@pytest.fixture
def over_http(serve_http):
    def call(**function):
        delta = {"tool_calls": [{"index": 0, "function": function}]}
        return b"data: %b\n\n" % json.dumps({"choices": [{"index": 0, "delta": delta}]}).encode()

    async def pieces(request):
        response = await begin_stream(request)
        await response.write(chunk("Sure.") + call(name="weather", arguments=WRITTEN[:200]))
        await served.engine.pass_gate()
        await response.write(call(arguments=WRITTEN[200:]) + chunk(finish_reason="tool_calls") + DONE)
        return response

    served = serve_http()
    served.engine.on_chat(pieces)
    served.engine.routes["/v1/responses"] = answering(404)
    return served


@pytest.fixture(params=["over_grpc", "over_http"])
def served(request):
    """Its engine stops in the middle of the arguments until its gate is opened."""
    served = request.getfixturevalue(request.param)
    served.engine.gate.clear()
    return served


def test_chat(served):
    pieces = []
    for event in served.chat(tools=TOOLS, stream=True):
        for call in event.choices[0].delta.tool_calls or ():
            served.engine.gate.set()
            pieces.append(call)
    assert [(call.index, call.function.name) for call in pieces] == [(0, "weather")] + [(0, None)] * (len(pieces) - 1)
    assert json.loads("".join(call.function.arguments for call in pieces)) == ARGUMENTS
    assert event.choices[0].finish_reason == "tool_calls"


def test_messages(served):
    tools = [{"name": "weather", "input_schema": SCHEMA}]
    with served.messages.stream(model=served.model, messages=HELLO, max_tokens=900, tools=tools) as stream:
        for event in stream:
            if event.type == "input_json":
                served.engine.gate.set()
        message = stream.get_final_message()
    text, call = message.content
    assert (text.text, call.name, call.input, message.stop_reason) == ("Sure.", "weather", ARGUMENTS, "tool_use")


def test_responses(served):
    tools = [{"type": "function", "name": "weather", "parameters": SCHEMA}]
    with served.corral.openai().responses.stream(model=served.model, input="Hello", tools=tools) as stream:
        for event in stream:
            if event.type == "response.function_call_arguments.delta":
                served.engine.gate.set()
        message, call = stream.get_final_response().output
    assert (message.content[0].text, json.loads(call.arguments), call.status) == ("Sure.", ARGUMENTS, "completed")


def test_a_call_that_max_tokens_cuts_is_not_reported_as_a_call(over_grpc):
    tools = [{"name": "weather", "input_schema": SCHEMA}]
    assert [message.stop_reason for message in over_grpc.both_messages(tools=tools)] == ["max_tokens"] * 2
    assert [one.choices[0].finish_reason for one in over_grpc.both_chats(tools=TOOLS, max_tokens=300)] == ["length"] * 2


def test_anthropics_client_is_not_left_with_half_a_call(over_grpc):
    good = '<tool_call>{"name": "weather", "arguments": {"city": "Oban"}}</tool_call>'
    over_grpc.engine.answer = over_grpc.engine.answer.replace('"}}', '" oops}}') + good
    with pytest.raises(anthropic.APIStatusError, match="malformed"):
        over_grpc.both_messages(tools=[{"name": "weather", "input_schema": SCHEMA}], max_tokens=900)
