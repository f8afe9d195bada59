"""The streaming gRPC client, against grpcio's server. TLS is in test_detection."""

import asyncio
from contextlib import closing

import grpc
import hpack
import pytest

from corral.domain.address import parse_address
from corral.domain.engine_errors import BadResponse, EngineError, TransportError
from corral.domain.workers import Endpoint
from corral.engines.adapters.sglang import SglangGrpc
from corral.transport import grpc as transport
from corral.transport.grpc import RpcFailed, StreamingMethod
from tests.engines.test_http2_frames import END_HEADERS, END_STREAM, HEADERS, frame

LIMIT = 8 << 20


@pytest.fixture
async def serve():
    started = []

    async def serve_(handler, **options):
        options = {"max_receive_message_length": LIMIT, **options}
        server = grpc.aio.server(options=[(f"grpc.{name}", value) for name, value in options.items()])
        server.add_registered_method_handlers("Test", {"Call": grpc.unary_stream_rpc_method_handler(handler)})
        address = parse_address(f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
        await server.start()
        started.append((server, StreamingMethod(Endpoint(address, "k" * 4000), "/Test/Call", LIMIT)))
        return started[-1]

    yield serve_
    for server, method in started:
        await method.close()
        await server.stop(None)


async def responses(method, request=b""):
    with closing(method.call(request)) as call:
        return [message async for message in _messages(call)]


async def _messages(call):
    while (message := await call.read()) is not None:
        yield message


async def echo(request, context):
    await context.write(request)
    await context.write(b"")
    await context.write(request[::-1])


@pytest.mark.parametrize("options", [{}, {"max_concurrent_streams": 2}, {"max_connection_age_ms": 30}])
async def test_messages_of_any_size_pass_side_by_side(serve, options):
    _, method = await serve(echo, **options)
    requests = [bytes(range(251)) * size for size in (0, 1, 65, 66, 300, 20_000)] * 2
    for _ in range(3):
        found = await asyncio.gather(*(responses(method, request) for request in requests))
        assert found == [[request, b"", request[::-1]] for request in requests]


async def test_a_status_comes_with_its_words_also_before_the_request_is_sent_whole(serve):
    async def refuse(request, context):
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "100% falsch: ü\n" * 300)

    _, method = await serve(refuse, max_receive_message_length=1000)
    with pytest.raises(RpcFailed) as failed:
        await responses(method)
    assert (failed.value.code, failed.value.details) == (grpc.StatusCode.INVALID_ARGUMENT, "100% falsch: ü\n" * 300)
    for size in (LIMIT, LIMIT + 1):
        with pytest.raises(RpcFailed) as failed:
            await responses(method, bytes(size))
        assert "larger than max" in failed.value.details


async def test_a_response_past_the_limit_is_refused(serve):
    _, method = await serve(lambda request, context: iter([bytes(LIMIT + 1)]))
    with pytest.raises(BadResponse):
        await responses(method)


async def test_an_unread_stream_holds_back_only_itself_and_closing_it_cancels_it(serve):
    sent, cancelled = [], asyncio.Event()

    async def flood(request, context):
        context.add_done_callback(lambda _: request and cancelled.set())
        while request:
            sent.append(await context.write(bytes(1000)))

    _, method = await serve(flood)
    with closing(method.call(b"flood")) as call:
        await call.read()
        for _ in range(300):
            assert await responses(method) == []
        assert len(sent) < 200
        for _ in range(500):
            await call.read()
    await cancelled.wait()


async def test_a_server_that_stops_is_a_transport_error(serve):
    async def hang(request, context):
        await context.write(b"")
        await asyncio.Event().wait()

    server, method = await serve(hang)
    with closing(method.call(b"")) as call:
        await call.read()
        await server.stop(None)
        with pytest.raises(TransportError):
            await call.read()
    with pytest.raises(TransportError, match="refused"):
        await responses(method)


@pytest.mark.parametrize("greeting", [b"", b"HTTP/1.1 400 Bad Request\r\n\r\n"])
async def test_a_server_that_is_silent_or_speaks_something_else_is_a_transport_error(monkeypatch, greeting):
    monkeypatch.setattr(transport, "CONNECT_TIMEOUT_SECS", 0.2)
    writers = []
    server = await asyncio.start_server(lambda _, writer: writers.append(writer) or writer.write(greeting), "127.0.0.1")
    address = parse_address(f"grpc://127.0.0.1:{server.sockets[0].getsockname()[1]}")
    with closing(server), pytest.raises(TransportError, match="no gRPC calls"):
        await responses(StreamingMethod(Endpoint(address), "/Test/Call", LIMIT))


@pytest.mark.parametrize(("sent", "status"), [("401", 401), ("404", 501), ("502", 503), ("200", 502)])
async def test_a_proxys_own_status_is_read_as_grpc_reads_it(sent, status):
    async def refuse(reader, writer):
        with closing(writer):
            writer.write(frame(4, 0, 0, b""))  # SETTINGS
            await reader.readuntil(b"HealthCheck")
            writer.write(frame(HEADERS, END_STREAM | END_HEADERS, 1, hpack.Encoder().encode({":status": sent})))
            await reader.read()

    server = await asyncio.start_server(refuse, "127.0.0.1")
    address = parse_address(f"grpc://127.0.0.1:{server.sockets[0].getsockname()[1]}")
    with closing(server), pytest.raises(EngineError) as failed:
        async with SglangGrpc(Endpoint(address)) as engine:
            await engine.check_health()
    assert failed.value.status == status
