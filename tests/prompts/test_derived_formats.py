"""Formats that are derived from a chat template. A model's output is what its template writes for a turn."""

import json
from functools import cache
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jinja2 import Environment
from tokenizers import Tokenizer as Backend
from tokenizers import models

from corral.prompts.parser_config import detect_parsers
from corral.prompts.parsers.think import ThinkParser
from corral.prompts.parsers.tool_formats import TOOL_FORMATS
from corral.prompts.parsers.tools import ToolParser, read_whole_calls
from corral.prompts.parsers.wrappers import Unwrapped
from corral.prompts.tokenizer import Tokenizer
from tests.prompts.parsing import parsed, work
from tests.support.call_templates import KINDS, template

TYPES = {"port": "string", "days": "integer", "note": "string", "ok": "boolean", "tags": "array", "more": "object"}
SCHEMAS = {"book": {"properties": {name: {"type": kind} for name, kind in TYPES.items()}}, "book_now": {}}
SIMPLE = ("book", {"days": 3, "port": "0042"})
RICH = (
    "book",
    {"note": ' Say "hi"\n<b>東京</b>, {x} \\n', "ok": True, "tags": ["a b"], "more": {"k": 1.5}, "port": "7"},
)
BOTH = [SIMPLE, ("book_now", {})]


@cache
def detected(source, tool_parser=None, reasoning_parser=None):
    files = {"tokenizer.json": Backend(models.BPE({"a": 0}, [])).to_str().encode()}
    return detect_parsers(
        Tokenizer(files | {"chat_template.jinja": source.encode()}), "m", tool_parser, reasoning_parser
    )


def new_parser(source):
    config = detected(source)
    thinking = ThinkParser(config.think_tags, ToolParser(config.tools, SCHEMAS), is_open=False)
    return Unwrapped(config.text_wrappers, thinking) if config.text_wrappers else thinking


def output(source, calls=(), text="", thought=""):
    """Rendered by Jinja alone."""
    environment = Environment()
    environment.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
    listed = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    turn = {"role": "assistant", "content": text, "reasoning_content": thought, "tool_calls": listed}
    whole = environment.from_string(source).render(messages=[turn])
    return whole.removeprefix("<|im_start|>assistant\n").removesuffix("<|im_end|>")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("calls", [[SIMPLE], [RICH], BOTH, BOTH[::-1]])
def test_calls_are_read_back_with_the_schemas_types(kind, calls):
    source = template(kind)
    assert (detected(source).tool_format_name, detected(source).is_proven) == ("derived", True)
    assert parsed(new_parser(source), output(source, calls, "Sure.", "Hm.")) == ("Hm.", "Sure.", calls)


@pytest.mark.parametrize("kind", KINDS)
def test_a_call_ends_an_open_thought(kind):
    source = template(kind)
    assert parsed(new_parser(source), "<muse>Hm.\n" + output(source, BOTH)) == ("Hm.", "", BOTH)
    quoting = [("book", {"note": "a </muse> b"})]
    assert parsed(new_parser(source), f"<muse>Hm.\n{output(source, quoting)}</muse>") == ("Hm.", "", quoting)


@pytest.mark.parametrize("kind", KINDS)
def test_what_is_cut_short_or_for_another_tool_is_text(kind):
    source = template(kind)
    whole = output(source, [SIMPLE])
    for wrong in (whole.replace("book", "cook"), *(whole[:end] for end in range(whole.index("0042") + 5))):
        assert parsed(new_parser(source), wrong) == ("", wrong, [])


@pytest.mark.parametrize("kind", KINDS)
def test_whole_calls_outlive_one_that_is_cut_short(kind):
    source = template(kind)
    whole = output(source, [SIMPLE, RICH])
    assert parsed(new_parser(source), whole[: whole.index("Say")])[2] == [SIMPLE]


@pytest.mark.parametrize("kind", KINDS)
@settings(derandomize=True, max_examples=150, deadline=None)
@given(data=st.data())
def test_any_split_gives_what_the_whole_gives(kind, data):
    source = template(kind, text=("<|say|>", "<|said|>"))
    whole = st.sampled_from([output(source, BOTH), output(source, [RICH], "a", "b"), "<muse>", "</muse>", "<|said|>"])
    parts = st.builds(lambda text, start, end: text[start:end], whole, st.integers(0, 60), st.integers(0, 300))
    text = "".join(data.draw(st.lists(whole | parts | st.text(" \n\"'\\{}[]<|é", max_size=4), max_size=6)))
    edges = [0, *sorted(data.draw(st.lists(st.integers(0, len(text))))), len(text)]
    splits = ([text], text, [text[start:end] for start, end in pairwise(edges)])
    results = [parsed(new_parser(source), pieces) for pieces in splits]
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("kind", KINDS)
def test_work_is_linear_in_the_length(kind):
    source = template(kind)
    whole = output(source, [SIMPLE])
    into_value = whole[: whole.index("0042")]
    closer = detected(source).tools.syntaxes[0].closer
    for start, unit in [("", "<"), ("", whole), ("", into_value), (into_value, "a"), (into_value, closer)]:
        short, long = (
            work(new_parser(source), start + unit * (length // len(unit)), each_string_once=True)
            for length in (2000, 8000)
        )
        assert long < 6 * short, (start, unit)


def test_what_a_model_writes_around_its_text_is_removed():
    source = template(KINDS[0], text=("<|say|>", "<|said|>"))
    assert parsed(new_parser(source), output(source, text="a < b", thought="Hm.")) == ("Hm.", "a < b", [])
    assert parsed(new_parser(source), output(source, BOTH, "Sure.")) == ("", "Sure.", BOTH)
    assert detected(template(KINDS[0]), reasoning_parser="none").text_wrappers == ()


def test_a_named_parser_overrides_the_template_even_if_it_cannot_read_it():
    config = detected(template(KINDS[0]), "mistral", "qwen3")
    assert (config.tool_format_name, config.is_proven, config.think_tags[0]) == ("mistral", False, "<think>")


def test_a_template_without_calls_gets_the_fallback():
    config = detected("{% for m in messages %}{{ m.content }}{% endfor %}")
    assert (config.tool_format_name, config.is_proven, config.think_tags) == ("qwen", None, None)


@pytest.mark.parametrize(
    ("schema", "written", "expected"),
    [
        ({"type": "integer"}, '"3"', 3),
        ({"type": "string"}, "42", "42"),
        ({"type": ["string", "integer"]}, '"3"', "3"),
        ({"anyOf": [{"type": "boolean"}, {"type": "null"}]}, '"false"', False),
        ({"$ref": "#/$defs/list"}, '"[1]"', [1]),
        ({"type": "integer"}, '"three"', "three"),
        ({}, '"3"', "3"),
    ],
)
def test_json_arguments_take_the_schemas_types_too(schema, written, expected):
    tools = {"f": {"properties": {"a": schema}, "$defs": {"list": {"type": "array"}}}}
    text = f'<tool_call>{{"name": "f", "arguments": {{"a": {written}}}}}</tool_call>'
    assert parsed(ToolParser(TOOL_FORMATS["qwen"], tools), text)[2] == [("f", {"a": expected})]


def test_a_required_list_that_is_cut_short_keeps_its_whole_calls():
    one = '{"name": "f", "arguments": {"a": 1}}'
    assert [len(read_whole_calls(text)) for text in (f"[{one}, {one}]", f"[{one}, {one[:-1]}", f"[{one[:9]}")] == [
        2,
        1,
        0,
    ]
