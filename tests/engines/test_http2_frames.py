"""The HTTP/2 frame reader, fed by hand."""

import asyncio
import struct
from itertools import pairwise
from unittest.mock import Mock

import hpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral.domain.engine_errors import TransportError
from corral.transport.http2 import Connection

DATA, HEADERS, PING, CONTINUATION = 0, 1, 6, 9
END_STREAM, END_HEADERS, PADDED, PRIORITY = 0x1, 0x4, 0x8, 0x20
CUTS = st.lists(st.floats(0, 1), max_size=8)


def frame(kind, flags, number, payload):
    return struct.pack(">IBI", len(payload) << 8 | kind, flags, number) + payload


def padded(kind, flags, number, payload, padding):
    if padding is None:
        return frame(kind, flags, number, payload)
    return frame(kind, flags | PADDED, number, bytes([padding]) + payload + bytes(padding))


def receive(data, cuts=()):
    """Streams 1 and 3 after these bytes, and whether the connection was dropped."""

    async def run():
        connection, transport = Connection(), Mock(spec=["write", "abort", "is_closing"])
        transport.is_closing = lambda: transport.abort.called
        connection.connection_made(transport)
        streams = [connection.open_stream(), connection.open_stream()]
        for start, end in pairwise([0, *sorted(int(cut * len(data)) for cut in cuts), len(data)]):
            if not transport.is_closing():
                connection.data_received(data[start:end])
        return streams, transport.is_closing()

    return asyncio.run(run())


PADDING = st.none() | st.integers(0, 255)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    pieces=st.lists(st.tuples(st.sampled_from([1, 3, 5]), st.binary(max_size=40), PADDING), max_size=6),
    padding=PADDING,
    priority=st.booleans(),
    split=st.integers(0, 30),
    cuts=CUTS,
)
def test_each_stream_gets_its_own_bytes_however_they_are_framed_and_split(pieces, padding, priority, split, cuts):
    data = b"".join(
        padded(DATA, 0, number, piece, pad) + frame(PING, 0, 0, bytes(8)) + frame(0xEE, 0, number, piece)
        for number, piece, pad in pieces
    )
    encoder, trailers = hpack.Encoder(), {"grpc-status": "0", "grpc-message": "all is well"}
    # Stream 5 is not open, but the later blocks refer to what its block puts in the table.
    for number in (5, 1, 3):
        block = encoder.encode(trailers)
        data += padded(HEADERS, END_STREAM | PRIORITY * priority, number, bytes(5 * priority) + block[:split], padding)
        data += frame(CONTINUATION, END_HEADERS, number, block[split:])

    streams, was_dropped = receive(data, cuts)
    assert not was_dropped
    for stream in streams:
        assert stream.unread == b"".join(piece for number, piece, _ in pieces if number == stream.number)
        assert (stream.headers, stream.has_ended, stream.failure) == (trailers, True, None)


FRAMES = st.builds(frame, st.integers(0, 10), st.integers(0, 0x2F), st.integers(0, 5), st.binary(max_size=12))


@settings(derandomize=True, max_examples=300, deadline=None)
@given(frames=st.lists(FRAMES, max_size=5), rest=st.binary(max_size=12), cuts=CUTS)
def test_nonsense_at_worst_drops_the_connection_and_leaves_no_stream_waiting(frames, rest, cuts):
    def outcome(cuts):
        streams, was_dropped = receive(b"".join(frames) + rest, cuts)
        if was_dropped:
            assert all(stream.has_ended or isinstance(stream.failure, TransportError) for stream in streams)
        return was_dropped, [(one.unread, one.headers, one.has_ended, str(one.failure)) for one in streams]

    assert outcome(cuts) == outcome([])


TOO_MUCH = {
    "a frame is too long": frame(DATA, 0, 1, bytes(16_385)),
    "more than its window": frame(DATA, 0, 1, bytes(16_384)) * 4,
    "headers are too long": frame(HEADERS, 0, 1, b"\x88") + frame(CONTINUATION, 0, 1, bytes(16_384)) * 4,
}


@pytest.mark.parametrize("cause", TOO_MUCH)
def test_a_server_cannot_make_the_router_hold_much(cause):
    streams, was_dropped = receive(TOO_MUCH[cause])
    assert was_dropped
    assert cause in streams[0].failure.message


async def test_a_ping_on_a_closed_connection_ends_at_once():
    connection = Connection()
    connection.connection_made(Mock(spec=["write", "abort", "is_closing"]))
    connection.connection_lost(None)
    assert connection.ping().done()
