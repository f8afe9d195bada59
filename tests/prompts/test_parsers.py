from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral.domain.specs import ReasoningParserName, ToolParserName
from corral.prompts.parser_config import THINK_TAGS
from corral.prompts.parsers import harmony
from corral.prompts.parsers.base import Parsed, PlainText
from corral.prompts.parsers.think import ThinkParser
from corral.prompts.parsers.tool_formats import TOOL_FORMATS
from corral.prompts.parsers.tools import ToolParser
from tests.prompts.parsing import parsed, work
from tests.support.tool_samples import CALLS, HARMONY, SAMPLES

SCHEMAS = {"weather": {}, "clock": {}}
TAGS = ("<think>", "</think>")
PARSERS = {
    **{name: lambda name=name: ToolParser(TOOL_FORMATS[name], SCHEMAS) for name in TOOL_FORMATS},
    "think": lambda: ThinkParser(TAGS, PlainText(), is_open=False),
    "open think": lambda: ThinkParser(TAGS, PARSERS["qwen"](), is_open=True),
    "harmony": lambda: harmony.HarmonyParser(SCHEMAS, in_body=False),
}


def parse(name, pieces):
    return parsed(PARSERS[name](), pieces)


def test_every_name_in_the_spec_has_a_parser():
    assert set(ToolParserName.__args__) == {*TOOL_FORMATS, "harmony", "none"}
    assert set(ReasoningParserName.__args__) == {*THINK_TAGS, "harmony", "none"}


@pytest.mark.parametrize(("name", "text"), SAMPLES)
def test_calls_are_found_among_text(name, text):
    assert parse(name, text) == ("", "", CALLS)
    assert parse(name, [f"See [1] and {{x}}:\n{text}\n"]) == ("", "See [1] and {x}:", CALLS)


@pytest.mark.parametrize(("name", "text"), SAMPLES)
def test_what_is_cut_short_malformed_or_for_another_tool_is_text(name, text):
    cut = text[: text.index("days")]
    for wrong in (cut, text.replace("weather", "other").replace("clock", "other"), cut + "}}]"):
        assert parse(name, wrong) == ("", wrong, [])


@pytest.mark.parametrize(
    "text", ["[clock(1)]", "[clock(x=y)]", "[clock(x=b'1', y={[]: 1})]", "[clock(x=" + "[" * 500 + "]" * 500 + ")]"]
)
def test_python_that_is_not_json_is_text(text):
    assert parse("pythonic", text) == ("", text, [])


def test_text_goes_on_at_once_after_what_only_began_like_a_call():
    parser, out = PARSERS["json"](), Parsed()
    parser.push('if (x) { return [1, {"a"', out)
    assert out.text == 'if (x) { return [1, {"a"'


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("think", "\n<think>\n a\nb \n</think>\n\n c ", ("a\nb", "c ", [])),
        ("think", " c <think>a</think>", ("", " c <think>a</think>", [])),
        ("think", "<think>a</thi", ("a</thi", "", [])),
        ("think", "<thi", ("", "<thi", [])),
        ("open think", "a</think>c", ("a", "c", [])),
        ("open think", f"<think>a\n{SAMPLES[0][1]}", ("a", "", CALLS)),
        ("open think", f"a\n{SAMPLES[0][1]}\n</think>", ("a", "", CALLS)),
        ("open think", "I could use <tool_call> here</think>b", ("I could use <tool_call> here", "b", [])),
        (
            "open think",
            'a<tool_call>{"name": "clock", "arguments": {"x": "</think>"}}</tool_call></think>b',
            ("a", "b", [("clock", {"x": "</think>"})]),
        ),
        (
            "open think",
            'a <tool_call>{"name": "clock", "x</think> b',
            ('a <tool_call>{"name": "clock", "x', "b", []),
        ),
        ("harmony", HARMONY, ("Let me see.", "One moment.", CALLS[:1])),
        ("harmony", " to=functions.clock<|channel|>commentary json<|message|>{}", ("", "", CALLS[1:])),
        ("harmony", "<|channel|>commentary to=functions.clock<|message|>{oops", ("", "{oops", [])),
        (
            "harmony",
            "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b",
            ("a", "b", []),
        ),
        ("harmony", "today", ("", "today", [])),
    ],
)
def test_reasoning(name, text, expected):
    assert parse(name, text) == expected


def fragments(name):
    samples = [text for family, text in SAMPLES if family == name] or [SAMPLES[0][1], HARMONY]
    markers = TOOL_FORMATS[name].markers if name in TOOL_FORMATS else [*TAGS, *harmony.MARKERS, "to=clock", "analysis"]
    whole = st.sampled_from([*samples, *markers, '{"name"', "[clock(", "{}"])
    parts = st.builds(lambda text, start, end: text[start:end], whole, st.integers(0, 30), st.integers(0, 200))
    return st.lists(whole | parts | st.text(" \n;\"'\\{}[]<|é東", max_size=4), max_size=8).map("".join)


@pytest.mark.parametrize("name", PARSERS)
@settings(derandomize=True, max_examples=300, deadline=None)
@given(data=st.data())
def test_any_split_gives_what_the_whole_gives(name, data):
    text = data.draw(fragments(name))
    edges = [0, *sorted(data.draw(st.lists(st.integers(0, len(text))))), len(text)]
    assert parse(name, [text]) == parse(name, text) == parse(name, [text[start:end] for start, end in pairwise(edges)])


@pytest.mark.parametrize("name", PARSERS)
@pytest.mark.parametrize("unit", ["a", " ", "[", '{"name"', "<"])
def test_work_is_linear_in_the_length(name, unit):
    openers = (
        [syntax.opener for syntax in TOOL_FORMATS[name].syntaxes] if name in TOOL_FORMATS else [TAGS[0], "<|start|>"]
    )
    for opener in ("", *openers):
        assert work(PARSERS[name](), opener + unit * 1200) < 4.5 * work(PARSERS[name](), opener + unit * 300)


@pytest.mark.parametrize(("name", "text"), [*SAMPLES, ("harmony", HARMONY)])
def test_a_call_cut_before_its_arguments_is_no_call(name, text):
    for end in range(text.index("weather"), text.index("city")):
        assert parse(name, text[:end])[2] == [], text[:end]
