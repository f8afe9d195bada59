"""Tools, reasoning and structured output."""

import json
import re
import shutil

import jsonschema
import openai
import pytest
from tokenizers import Tokenizer

from tests.support.call_templates import template
from tests.support.corral import HELLO, error
from tests.support.grpc_engine import KINDS
from tests.support.tool_samples import ARGUMENTS, CALLS, HARMONY, SAMPLES, TOOLS
from tests.support.waiting import wait_for

QWEN = SAMPLES[0][1]
CONSTRAINING = [kind for kind in KINDS if kind != "mlx"]
SCHEMA = {"type": "object", "properties": {"b": {"type": "integer"}, "a": {"pattern": "\\p{L}"}}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}


def calls(answer):
    return [
        (call.function.name, json.loads(call.function.arguments)) for call in answer.choices[0].message.tool_calls or ()
    ]


def thought_and_text(answer):
    message = answer.choices[0].message
    return getattr(message, "reasoning_content", None), message.content


def sent_schema(served):
    kind, text = served.seen["constraint"]
    assert kind == "json_schema"
    return json.loads(text)


@pytest.fixture
def with_special_tokens(tiny_model, tmp_path):
    """The tiny tokenizer, with the markers in a text made special tokens, as real models have them."""

    def make(text):
        folder = shutil.copytree(tiny_model, tmp_path / "model")
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_special_tokens(re.findall(r"<[|｜][^>]+>|\[[A-Z_]+\]|</?think>", text))
        tokenizer.save(str(folder / "tokenizer.json"))
        return folder

    return make


@pytest.mark.parametrize("kind", KINDS)
def test_parallel_calls_after_reasoning_and_text(serve, kind):
    served = serve(kind, reasoning_parser="qwen3", settings={"answer": f"<think>\nHm.\n</think>\n\nSure.\n{QWEN}"})
    for answer in served.both_chats(tools=TOOLS):
        assert (thought_and_text(answer), calls(answer)) == (("Hm.", "Sure."), CALLS)
        assert answer.choices[0].finish_reason == "tool_calls"
        assert answer.usage.completion_tokens_details.reasoning_tokens == len("<think>\nHm.")
        assert len({call.id for call in answer.choices[0].message.tool_calls}) == 2
    assert '"name": "weather"' in served.prompt and served.seen["constraint"] is None


@pytest.mark.parametrize(("parser", "text"), dict(SAMPLES).items())
def test_each_parser_sees_its_special_tokens(serve, with_special_tokens, parser, text):
    served = serve(folder=with_special_tokens(text), tool_parser=parser, settings={"answer": text})
    for answer in served.both_chats(tools=TOOLS):
        assert calls(answer) == CALLS and not answer.choices[0].message.content
        form = {"mistral": r"[a-zA-Z0-9]{9}", "kimik2": r"functions\.clock:1"}.get(parser, r"call_\w+")
        assert re.fullmatch(form, answer.choices[0].message.tool_calls[1].id)


@pytest.mark.parametrize(
    ("name", "template", "parser"),
    [
        ("Mistral-7B", None, "mistral"),
        ("Llama-4-Scout", None, "pythonic"),
        ("Hermes-Llama", "<tool_call>", "qwen"),
        ("Llama-tune", "<｜tool▁calls▁begin｜>", "deepseek"),
    ],
)
def test_the_parser_is_chosen_by_template_or_name(serve, name, template, parser):
    spec = {"chat_template": "{{ tools }}" + template} if template else {}
    served = serve(model=name, settings={"answer": dict(SAMPLES)[parser]}, **spec)
    assert calls(served.chat(tools=TOOLS)) == CALLS


def test_harmony_is_recognised_and_ends_at_a_call(serve, with_special_tokens):
    served = serve(folder=with_special_tokens(HARMONY), settings={"answer": HARMONY + "never"})
    for answer in served.both_chats(tools=TOOLS):
        assert (thought_and_text(answer), calls(answer)) == (("Let me see.", "One moment."), CALLS[:1])
    served.engine.answer = '{"b": 1}'
    assert served.chat(response_format=FORMAT).choices[0].message.content == '{"b": 1}'
    assert served.prompt.endswith("<|channel|>final<|message|>")


def test_a_template_that_opens_the_thought(serve, with_special_tokens):
    served = serve(folder=with_special_tokens("<think></think>"), chat_template="{{ messages[0].content }}<think>\n")
    served.engine.answer = "Hm.</think>Yes."
    assert [thought_and_text(answer) for answer in served.both_chats()] == [("Hm.", "Yes.")] * 2
    served.engine.answer = '{"b": 1}'
    assert thought_and_text(served.chat(response_format=FORMAT)) == (None, '{"b": 1}')
    assert served.prompt.endswith("</think>\n\n")


def test_a_malformed_or_unasked_call_is_text(scripted):
    scripted.engine.answer = broken = '<tool_call>{"name": "weather", "arguments": {"city": }}</tool_call>'
    for answer in scripted.both_chats(tools=TOOLS):
        assert (answer.choices[0].message.content, answer.choices[0].finish_reason, calls(answer)) == (
            broken,
            "stop",
            [],
        )
    scripted.engine.answer = QWEN
    assert scripted.chat(tools=TOOLS, tool_choice="none").choices[0].message.content == QWEN
    assert "weather" not in scripted.prompt


def test_without_parallel_calls_the_engine_is_stopped_after_the_first(serve):
    served = serve(settings={"answer": QWEN, "gate_after": len(QWEN.encode()) - 5})
    served.engine.gate.clear()
    assert [calls(answer) for answer in served.both_chats(tools=TOOLS, parallel_tool_calls=False)] == [CALLS[:1]] * 2
    wait_for(lambda: len(served.engine.aborted) == 2)


@pytest.mark.parametrize("kind", CONSTRAINING)
def test_required_and_named_calls_are_enforced(serve, kind):
    written = [{"name": name, "parameters": arguments} for name, arguments in CALLS]
    served = serve(kind, settings={"answer": json.dumps(written)})
    assert [calls(answer) for answer in served.both_chats(tools=TOOLS, tool_choice="required")] == [CALLS] * 2
    allows = jsonschema.Draft202012Validator(sent_schema(served)).is_valid
    wrong = ([], "text", [{"name": "other", "parameters": {}}], [{"name": "weather", "parameters": {}}])
    assert allows(written) and not any(map(allows, wrong))

    served.engine.answer, named = ARGUMENTS, {"type": "function", "function": {"name": "weather"}}
    for answer in served.both_chats(tools=TOOLS, tool_choice=named):
        assert (calls(answer), answer.choices[0].finish_reason) == (CALLS[:1], "tool_calls")
    assert sent_schema(served) == TOOLS[0]["function"]["parameters"]
    cut = served.chat(tools=TOOLS, tool_choice=named, max_tokens=5).choices[0]
    assert (cut.message.content, cut.finish_reason) == (ARGUMENTS[:5], "length")


def test_references_in_tools_schemas_keep_their_meaning(serve):
    def tool(name, kind):
        schema = {"properties": {"x": {"$ref": "#/$defs/X"}}, "$defs": {"X": {"type": kind}}}
        return {"type": "function", "function": {"name": name, "parameters": schema}}

    served = serve()
    served.chat(tools=[tool("a", "integer"), tool("b", "string")], tool_choice="required", parallel_tool_calls=False)
    allows = jsonschema.Draft202012Validator(sent_schema(served)).is_valid
    a, b, mixed = ({"name": name, "parameters": {"x": x}} for name, x in [("a", 1), ("b", "1"), ("b", 1)])
    assert [allows(answer) for answer in ([a], [b], [mixed], [a, b])] == [True, True, False, False]


def test_with_tools_and_a_format_the_model_may_give_either(serve):
    served = serve(settings={"answers": ['{"b": 1}', '[{"name": "clock", "parameters": {}}]']})
    text, call = (served.chat(tools=TOOLS, response_format=FORMAT) for _ in range(2))
    assert (text.choices[0].message.content, calls(call)) == ('{"b": 1}', CALLS[1:])
    for answer in served.engine.answers:
        jsonschema.Draft202012Validator(sent_schema(served)).validate(json.loads(answer))


@pytest.mark.parametrize("kind", CONSTRAINING)
def test_constraints_arrive(serve, kind):
    served = serve(kind)
    for fields, expected in [
        ({"response_format": {"type": "json_object"}}, ("json_schema", '{"type":"object"}')),
        ({"response_format": FORMAT}, ("json_schema", json.dumps(SCHEMA, separators=(",", ":")))),
        ({"regex": "a+"}, ("regex", "a+")),
        ({"ebnf": 'root ::= "a"'}, ("ebnf", 'root ::= "a"')),
    ]:
        served.chat(extra_body=fields)
        assert served.seen["constraint"] == expected


def test_history_reaches_a_template_that_knows_no_tools(serve):
    served = serve(settings={"answer": QWEN})
    asked = served.chat(tools=TOOLS).choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "sunny"} for call in asked.tool_calls]
    served.chat([*HELLO, asked.model_dump(), *results], tools=TOOLS)
    assert QWEN in served.prompt and served.prompt.count("<tool_response>\nsunny\n</tool_response>") == 2


def test_bad_tools_schemas_and_templates_are_refused_by_name(serve):
    served = serve()
    bad_schema = {"type": "object", "properties": {"x": {"type": "integre"}}}
    deep = {}
    for _ in range(400):
        deep = {"items": deep}
    for fields, param in [
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": bad_schema}}}, "response_format"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"json_schema": "{"}, "json_schema"),
        ({"json_schema": deep}, None),
        ({"regex": "a", "ebnf": "b"}, "ebnf"),
        ({"tools": TOOLS, "regex": "a"}, "regex"),
        ({"tools": [{"function": {"name": "f", "parameters": bad_schema}}], "tool_choice": "required"}, "tools"),
        ({"tools": [{"type": "function"}]}, "tools[0]"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]"),
        ({"tools": TOOLS * 2}, "tools[2]"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "always"}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"messages": [{"role": "assistant", "tool_calls": [5]}]}, "messages[0].tool_calls[0]"),
    ]:
        assert error(served.post("/v1/chat/completions", **{"messages": HELLO, **fields}), 400)["param"] == param
    assert served.engine.seen == []
    with pytest.raises(openai.BadRequestError, match="no tools here"):
        serve(chat_template="{{ raise_exception('no tools here') }}").chat()


def test_a_format_that_only_the_template_knows(serve, with_special_tokens):
    answer = "<muse>Hm.</muse><|say|>Sure.<|said|><|use|>weather(city=42, days=3)<|/use|>"
    chat_template = template("keywords", text=("<|say|>", "<|said|>"))
    served = serve(settings={"answer": answer}, folder=with_special_tokens(answer), chat_template=chat_template)
    for one in served.both_chats(tools=TOOLS):
        assert (thought_and_text(one), calls(one)) == (("Hm.", "Sure."), [("weather", {"city": "42", "days": 3})])


@pytest.mark.parametrize(
    ("spec", "expected", "words"),
    [
        ({"chat_template": template("keywords")}, ("derived", True), "derived from its chat template"),
        ({"chat_template": template("keywords"), "tool_parser": "llama"}, ("llama", False), "no format found"),
        ({"chat_template": "{{ messages[0].content }}"}, ("qwen", None), "has no format for them"),
    ],
)
def test_the_models_page_tells_which_format_was_found(serve, spec, expected, words):
    served = serve(**spec)
    (found,) = served.corral.request("GET", f"/models/{served.model}").json()["tool_formats"]
    assert (found["name"], found["is_proven"]) == expected
    assert words in served.corral.request("GET", f"/ui/model?id={served.model}").text
