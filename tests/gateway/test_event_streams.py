"""The SSE framer, on generated streams."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral.domain.engine_errors import EngineError
from corral.gateway.framing import EventFramer
from tests.support.http_engine import DONE, chunk

LOOK_ALIKES = ["\n\n", "\r\n", "data: [DONE]", '"finish_reason": "stop"', '"completion_tokens": 9', "\\", "東", "a"]
TEXTS = st.lists(st.sampled_from(LOOK_ALIKES), min_size=1, max_size=4).map("".join)
CUTS = st.lists(st.floats(0, 1), max_size=8)


def split(stream, cuts):
    edges = [0, *sorted(int(cut * len(stream)) for cut in cuts), len(stream)]
    return [stream[start:end] for start, end in pairwise(edges)]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    texts=st.lists(TEXTS, max_size=5),
    ending=st.sampled_from([[], [DONE], [chunk(finish_reason="stop")], [chunk(finish_reason="length"), DONE]]),
    newline=st.sampled_from([b"\n", b"\r\n"]),
    cuts=CUTS,
)
def test_generated_text_is_counted_and_never_taken_for_the_end(texts, ending, newline, cuts):
    events = [event.replace(b"\n", newline) for event in (*map(chunk, texts), b": ping\n\n", *ending)]
    for pieces in (events, split(b"".join(events), cuts)):
        framer = EventFramer(1)
        assert b"".join(map(framer.push, pieces)) == b"".join(events)
        assert framer.flush() == b""
        assert (framer.tokens, framer.is_complete, framer.saw_done) == (len(texts), bool(ending), DONE in ending)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.sampled_from([b"\n", b"\r", b"data:", b"[DONE]"]) | st.binary(max_size=3)).map(b"".join), CUTS)
def test_any_bytes_are_passed_on_whole_and_only_up_to_a_blank_line(stream, cuts):
    framer = EventFramer(1)
    passed = [events for piece in split(stream, cuts) if (events := framer.push(piece))]
    assert all(events.endswith((b"\n\n", b"\n\r\n")) for events in passed)
    rest = framer.flush()
    assert b"".join(passed) + rest == stream
    assert b"\n\n" not in rest


def test_an_event_may_have_16_mib():
    framer = EventFramer(1)
    assert framer.push(b"x" * (16 << 20)) == b""
    with pytest.raises(EngineError, match="larger than 16 MiB"):
        framer.push(b"x")
