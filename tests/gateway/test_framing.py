from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral.gateway.framing import EventFramer
from tests.support.http_engine import DONE, chunk

TRICKY = chunk('data: [DONE]\n\n"finish_reason": "stop" 東')
STOP = chunk(finish_reason="stop")


@settings(derandomize=True, max_examples=300)
@given(cuts=st.lists(st.integers(0, 400)), newline=st.sampled_from([b"\n", b"\r\n"]))
def test_only_whole_events_are_passed_on_wherever_the_bytes_are_split(cuts, newline):
    stream = (TRICKY + b": ping\n\n" + STOP + DONE).replace(b"\n", newline)
    framer, edges = EventFramer(1), [0, *sorted(cuts), len(stream)]
    passed = [framer.push(stream[start:end]) for start, end in pairwise(edges)]
    assert all(events.endswith(newline * 2) for events in passed if events)
    assert b"".join(passed) == stream
    assert framer.saw_done


@pytest.mark.parametrize(
    ("stream", "choices", "is_complete"),
    [
        (b"", 1, False),
        (TRICKY, 1, False),
        (TRICKY + STOP, 1, True),
        (TRICKY + b"data: [DONE]", 1, True),
        (TRICKY + STOP[:-6], 1, False),
        (STOP + b'data: {"usa', 1, False),
        (STOP, 2, False),
        (STOP + chunk(finish_reason="length", index=1), 2, True),
    ],
)
def test_a_stream_is_complete_once_it_says_so(stream, choices, is_complete):
    framer = EventFramer(choices)
    framer.push(stream)
    framer.flush()
    assert framer.is_complete == is_complete
