"""Long arguments are sent while the model writes them, in every format."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral.prompts.parsers.base import Parsed, make_call
from corral.prompts.parsers.harmony import HarmonyParser
from corral.prompts.parsers.tool_formats import TOOL_FORMATS
from corral.prompts.parsers.tools import ConstrainedCallsParser, ToolParser, read_whole_calls
from tests.prompts.parsing import work
from tests.prompts.test_derived_formats import SCHEMAS as DERIVED_SCHEMAS
from tests.prompts.test_derived_formats import detected, output
from tests.support.call_templates import KINDS, template
from tests.support.tool_samples import ARGUMENTS, HARMONY, SAMPLES

SCHEMAS = DERIVED_SCHEMAS | {"weather": {"properties": {"city": {"type": "string"}}}, "clock": {}}
SOURCE = "def f(x):\n    return {\"a\": [x, '東京']} < 2  # \\n 😀\n" * 20 + "end"


def named(name, sample):
    def write(value):
        return sample.replace(
            "東京", json.dumps(value, ensure_ascii=False)[1:-1].replace("'", "\\'" if name == "pythonic" else "'")
        )

    return write, lambda streams: ToolParser(TOOL_FORMATS[name], SCHEMAS, streams=streams)


def derived(kind):
    def write(value):
        return output(template(kind), [("book", {"days": 3, "note": value, "port": "0042"}), ("book_now", {})])

    return write, lambda streams: ToolParser(detected(template(kind)).tools, SCHEMAS, streams=streams)


def constrained(sample, read):
    return named("json", sample)[0], lambda streams: ConstrainedCallsParser(read, SCHEMAS, streams=streams)


#: For each format, what writes two calls with a given value in the first, and what makes its parser.
FORMATS = {
    **{f"{name} {number}": named(name, sample) for number, (name, sample) in enumerate(SAMPLES)},
    **{kind: derived(kind) for kind in KINDS},
    "harmony": (named("harmony", HARMONY)[0], lambda streams: HarmonyParser(SCHEMAS, in_body=False, streams=streams)),
    "required": constrained(f'[{{"name": "weather", "parameters": {ARGUMENTS}}}]', read_whole_calls),
    "one tool": constrained(ARGUMENTS, lambda text: [make_call("weather", text)]),
}


def received(parser, pieces):
    """What a client has once it has joined the pieces."""
    out = Parsed()
    for piece in pieces:
        parser.push(piece, out)
    parser.finish(out)
    return out.text, [(call.name, call.arguments, call.is_last) for call in out.calls]


@pytest.mark.parametrize("name", FORMATS)
def test_most_of_a_long_value_is_sent_before_it_ends(name):
    write, new_parser = FORMATS[name]
    text, out = write(SOURCE), Parsed()
    new_parser(True).push(text[: text.index("\\nend" if "\\nend" in text else "\nend")], out)
    (call,) = out.calls
    assert not call.is_last and call.arguments.count("def f") >= 17
    assert received(new_parser(True), text) == received(new_parser(False), [text])


@pytest.mark.parametrize("name", FORMATS)
@settings(derandomize=True, max_examples=25, deadline=None)
@given(data=st.data())
def test_the_pieces_make_the_whole_call_however_the_text_is_split(name, data):
    write, new_parser = FORMATS[name]
    parts = st.sampled_from(["word " * 15, "</", "</arg", "</v", "<|", "\ufdd0", "123456789" * 9, "[1, 2]" * 14])
    text = write("".join(data.draw(st.lists(parts | st.text(" \n\"'\\{}[]<é", max_size=4), max_size=12))))
    edges = [0, *sorted(data.draw(st.lists(st.integers(0, len(text))))), len(text)]
    streamed = received(new_parser(True), [text[start:end] for start, end in pairwise(edges)])
    assert streamed == received(new_parser(True), text)
    rest, calls = received(new_parser(False), [text])
    assert (streamed[0], [call for call in streamed[1] if call[2]]) == (rest, calls)


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_that_is_cut_short_stays_unfinished_and_is_text_too(name):
    write, new_parser = FORMATS[name]
    cut = write("word " * 100)[:450]
    text, calls = received(new_parser(True), cut)
    assert [is_last for *_, is_last in calls] == [False] and text == received(new_parser(False), cut)[0]


@pytest.mark.parametrize("name", FORMATS)
def test_work_is_linear_in_the_length(name):
    write, new_parser = FORMATS[name]
    short, long = (work(new_parser(True), write("a" * length), each_string_once=True) for length in (1500, 6000))
    assert long < 6 * short


def test_a_key_that_is_written_twice_ends_with_its_later_value():
    text = f'<tool_call>{{"name": "weather", "arguments": {{"city": "{"a" * 200}", "city": "b"}}}}</tool_call>'
    ((_, arguments, is_last),) = received(ToolParser(TOOL_FORMATS["qwen"], SCHEMAS, streams=True), text)[1]
    assert is_last and json.loads(arguments) == {"city": "b"}
