"""The encoder, given a call's arguments in pieces."""

import json

import pytest

from corral.gateway.apis.responses.request import translate
from corral.gateway.apis.responses.response import ResponsesEncoder
from corral.gateway.generation.output import ChoiceState, Delta
from corral.prompts.parsers.base import ToolCall

TOOLS = [{"type": "function", "name": "f"}, {"type": "custom", "name": "c"}]
CALLS = [("f", '{"a": {"b": "}"}}'), ("f", "{}"), ("c", '{"input": "x\\ny"}')]


def new_encoder():
    body = json.dumps({"model": "m", "input": "a", "tools": TOOLS}).encode()
    return ResponsesEncoder(translate(body, keeps_places=False, takes_template_variables=False)[0])


def summary(output):
    return [(item["call_id"], item["name"], item.get("arguments") or item["input"]) for item in output]


@pytest.mark.parametrize("size", [1, 3, 100])
def test_any_cut_gives_the_same_calls(size):
    deltas = [
        Delta(calls=[ToolCall(name, arguments[at : at + size], f"id{number}", at == 0, at + size >= len(arguments))])
        for number, (name, arguments) in enumerate(CALLS)
        for at in range(0, len(arguments), size)
    ]
    encoder, choice = new_encoder(), ChoiceState()
    chunks = [encoder.chunk(choice, delta) for delta in deltas]
    assert b"response.function_call_arguments.delta" in chunks[0]
    stream = b"".join([*chunks, encoder.closing([choice])])
    events = [json.loads(line[6:]) for line in stream.splitlines() if line.startswith(b"data: ")]
    expected = [("id0", *CALLS[0]), ("id1", *CALLS[1]), ("id2", "c", "x\ny")]
    assert summary(events[-1]["response"]["output"]) == expected
    assert "".join(e["delta"] for e in events if "delta" in e and e["output_index"] == 0) == CALLS[0][1]


def test_whole_calls_with_one_id_stay_apart():
    output = new_encoder().whole([ChoiceState()], [Delta(calls=[ToolCall("f", "{}", "same")] * 2)])["output"]
    assert summary(output) == [("same", "f", "{}")] * 2


def test_text_beside_a_calls_last_piece_follows_the_call():
    encoder, choice = new_encoder(), ChoiceState()
    encoder.chunk(choice, Delta(calls=[ToolCall("f", "{", is_last=False)]))
    encoder.chunk(choice, Delta("Hm.", "Done.", calls=[ToolCall("f", "}", is_first=False)]))
    call, _thought, message = json.loads(encoder.closing([choice]).rsplit(b"data: ", 1)[1])["response"]["output"]
    assert (call["arguments"], message["content"][0]["text"]) == ("{}", "Done.")


def test_a_call_without_its_last_piece_is_incomplete():
    encoder, choice = new_encoder(), ChoiceState()
    encoder.chunk(choice, Delta(calls=[ToolCall("f", "{", is_last=False)]))
    encoder.chunk(choice, Delta(text="Oh."))
    output = json.loads(encoder.closing([choice]).rsplit(b"data: ", 1)[1])["response"]["output"]
    assert [item["status"] for item in output] == ["incomplete", "completed"]
