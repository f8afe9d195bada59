"""The worker's gRPC server, against grpcio's client and against one that misbehaves."""

import asyncio
import struct

import grpc
import pytest
from google.protobuf.wrappers_pb2 import BytesValue
from grpc import StatusCode
from h2.connection import H2Connection
from h2.events import StreamEnded

from corral_worker.rpc.server import Server
from corral_worker.sockets import listen_on_all
from tests.worker.disaggregation.conftest import until
from tests.worker.process import read_all, refusal

LIMIT = 20 << 20
CODERS = {"request_serializer": BytesValue.SerializeToString, "response_deserializer": BytesValue.FromString}


class Servicer:
    def __init__(self):
        self.ended = 0
        self.calls = []

    async def echo(self, request, call):
        return request

    async def refuse(self, request, call):
        await call.abort(StatusCode.NOT_FOUND, request.value.decode(), [("said", call.metadata["says"])])

    async def endless(self, request, call):
        self.calls.append(call)
        try:
            while True:
                await call.write(request)
                await asyncio.sleep(0)
        finally:
            self.ended += 1


@pytest.fixture
async def served(caplog):
    server, servicer, sockets = Server(LIMIT), Servicer(), listen_on_all("localhost", 0)
    handlers = dict.fromkeys(("echo", "refuse"), grpc.unary_unary_rpc_method_handler)
    handlers["endless"] = grpc.unary_stream_rpc_method_handler
    server.add_registered_method_handlers(
        "test", {name: make(getattr(servicer, name), BytesValue.FromString) for name, make in handlers.items()}
    )
    servicer.port = sockets[0].getsockname()[1]
    await server.start(sockets)
    options = [("grpc.max_receive_message_length", -1)]
    async with grpc.aio.insecure_channel(f"127.0.0.1:{servicer.port}", options) as channel:
        servicer.ask = lambda name, data, **options: channel.unary_unary(f"/test/{name}", **CODERS)(
            BytesValue(value=data), **options
        )
        servicer.follow = lambda data, **options: channel.unary_stream("/test/endless", **CODERS)(
            BytesValue(value=data), **options
        )
        servicer.channel = channel
        yield servicer
    await server.stop(1)
    errors = [record.getMessage() for record in caplog.get_records("call") if record.levelname == "ERROR"]
    assert not [error for error in errors if "PollerCompletionQueue" not in error]


@pytest.mark.parametrize("compression", list(grpc.Compression))
async def test_messages_of_any_size_up_to_the_limit(served, compression):
    for size in (0, 1, 16_384, LIMIT - 10):
        assert (await served.ask("echo", b"a" * size, compression=compression)).value == b"a" * size
    too_large = served.ask("echo", bytes(LIMIT), compression=compression)
    assert "larger than max" in await refusal(too_large, StatusCode.RESOURCE_EXHAUSTED)
    assert (await served.ask("echo", b"again")).value == b"again"


async def test_a_status_keeps_its_text_and_metadata(served):
    call = served.ask("refuse", "100% né\nx".encode(), metadata=[("says", "hello")])
    assert await refusal(call, StatusCode.NOT_FOUND) == "100% né\nx"
    assert (await call.trailing_metadata())["said"] == "hello"
    await refusal(served.ask("absent", b""), StatusCode.UNIMPLEMENTED)


async def test_odd_metadata_and_an_unknown_streaming_method_harm_no_other_call(served):
    other = served.follow(b"a" * 100_000)
    await other.read()
    for value in ("ends in a space ", "a" * 70_000):
        assert (await served.ask("echo", b"a", metadata=[("says", value)])).value == b"a"
    await refusal(
        served.channel.stream_stream("/grpc.reflection.v1.ServerReflection/Info")().read(), StatusCode.UNIMPLEMENTED
    )
    assert served.ended == 0
    other.cancel()


async def test_a_reader_that_stalls_holds_up_no_other_and_loses_nothing(served):
    data = bytes(range(256)) * 400
    stalled = served.follow(data)
    await stalled.read()
    await until(lambda: served.calls[0].is_blocked)
    answers = await asyncio.gather(*(served.ask("echo", bytes([n % 256])) for n in range(500)))
    assert [answer.value[0] for answer in answers] == [n % 256 for n in range(500)]
    assert {(await stalled.read()).value for _ in range(300)} == {data}
    stalled.cancel()
    await until(lambda: served.ended == 1)


async def test_a_deadline_ends_the_handler(served):
    await refusal(read_all(served.follow(b"a" * 10_000, timeout=0.5)), StatusCode.DEADLINE_EXCEEDED)
    await until(lambda: served.ended == len(served.calls))


def open_call(h2, path, body, *, ends=True):
    number = h2.get_next_available_stream_id()
    h2.send_headers(number, [(":method", "POST"), (":scheme", "http"), (":authority", "a"), (":path", path)])
    h2.send_data(number, body, end_stream=ends)
    return number


async def test_calls_that_are_reset_cut_or_garbled_harm_no_other(served):
    reader, writer = await asyncio.open_connection("127.0.0.1", served.port)
    (h2 := H2Connection()).initiate_connection()
    empty, too_large = struct.pack(">BI", 0, 0), struct.pack(">BI", 0, LIMIT + 1)
    for body, ends in [(empty, True), (empty, False), (too_large, False)]:
        h2.reset_stream(open_call(h2, "/test/endless", body, ends=ends))  # all in one read
    bodies = [b"", empty + empty, struct.pack(">BI", 0, 1) + b"\xff", struct.pack(">BI", 1, 1) + b"x", too_large, empty]
    unended = {open_call(h2, "/test/echo", body) for body in bodies}
    open_call(h2, "/test/endless", empty)
    writer.write(h2.data_to_send())
    statuses = {}
    while unended:
        data = await reader.read(65_536)
        assert data
        for event in h2.receive_data(data):
            if status := dict(getattr(event, "headers", ())).get(b"grpc-status"):
                statuses[event.stream_id] = int(status)
            if isinstance(event, StreamEnded):
                unended.discard(event.stream_id)
    assert [statuses[number] for number in sorted(statuses)] == [13, 13, 13, 13, 8, 0]
    writer.transport.abort()
    await until(lambda: served.ended == len(served.calls) == 2)


async def test_what_is_not_http2_is_hung_up_on(served):
    reader, writer = await asyncio.open_connection("127.0.0.1", served.port)
    writer.write(b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n")
    assert not (await reader.read()).startswith(b"HTTP")
    writer.close()
    assert (await served.ask("echo", b"a")).value == b"a"
