"""The ways in which HTTP engines cut and number their streamed calls."""

import json

import pytest

from corral.gateway.call_pieces import CallPieces
from corral.prompts.parsers.base import Parsed

LONG = json.dumps({"text": "{a} " * 40})
HEAD, TAIL = LONG[:100], LONG[100:]
#: Each piece is an index, an id, a name and arguments.
STREAMS = {
    "as OpenAI": [(0, "a", "f", ""), (0, None, None, HEAD), (0, None, None, TAIL), (1, "b", "g", "{}")],
    "no index": [(None, "a", "f", HEAD), (None, None, None, TAIL), (None, "b", "g", "{}")],
    "one index": [(0, "a", "f", HEAD), (0, None, "", TAIL), (0, "b", "g", "{}")],
    "no ids": [(0, None, "f", HEAD), (0, None, None, TAIL), (1, None, "g", "{}")],
    "a name and a new id in each": [(0, "a", "f", HEAD), (0, "b", "f", TAIL), (1, "c", "g", "{}")],
    "the name last": [(0, "a", None, HEAD), (0, None, "f", TAIL), (1, "b", "g", "{}")],
    "interleaved": [(0, "a", "f", HEAD), (1, "b", "g", "{"), (0, None, None, TAIL), (1, None, None, "}")],
}


def passed_on(pieces):
    calls, out = CallPieces(), Parsed()
    for piece in pieces:
        calls.add(*piece)
        calls.pass_on(out)
    calls.finish(out)
    assert all(call.id for call in out.calls)
    return [(call.name, call.arguments, call.is_last) for call in out.calls]


@pytest.mark.parametrize("name", STREAMS)
def test_calls_are_passed_on_one_after_the_other(name):
    assert passed_on(STREAMS[name]) == [("f", LONG, True), ("g", "{}", True)]


def test_whole_calls_with_one_index_id_and_name_stay_apart():
    assert passed_on([(0, "a", "f", "{}")] * 2) == [("f", "{}", True)] * 2


def test_a_long_call_that_is_cut_short_stays_unfinished():
    assert passed_on([(0, "a", "f", HEAD)]) == [("f", HEAD, False)]


def test_a_name_may_come_in_pieces():
    assert passed_on([(0, "a", "write", ""), (0, None, "_file", "{}")]) == [("write_file", "{}", True)]
