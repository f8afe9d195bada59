"""The HTTP/1.1 client, against servers that send exact bytes. TLS is in test_detection."""

import asyncio
import socket

import pytest

from corral.domain.address import parse_address
from corral.domain.engine_errors import TransportError
from corral.transport import sockets
from corral.transport.http1_pool import Connections

GET = b"GET / HTTP/1.1\r\n\r\n"
OK = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok"


@pytest.fixture
async def serve():
    """Each request is answered by the next function, which gets the connection's writer."""
    connections, servers = Connections(), []

    async def serve_(*answers):
        left, writers = list(answers), []

        async def handle(reader, writer):
            writers.append(writer)
            while not writer.is_closing() and await reader.read(len(GET)):
                await left.pop(0)(writer)
            writer.close()

        servers.append(await asyncio.start_server(handle, "127.0.0.1"))
        address = parse_address(f"http://127.0.0.1:{servers[-1].sockets[0].getsockname()[1]}")
        return lambda: connections.request(address, GET, b""), writers

    yield serve_
    connections.close()
    for server in servers:
        server.close()


def sending(data, *, closes=False, bytewise=False):
    async def answer(writer):
        for part in [bytes([byte]) for byte in data] if bytewise else [data]:
            writer.write(part)
            await asyncio.sleep(0)
        if closes:
            writer.close()

    return answer


async def body_of(request):
    response = await request()
    try:
        return await response.read(1000)
    finally:
        response.release()


async def test_every_framing_is_read_and_the_connection_is_kept_where_it_can_be(serve):
    chunked = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\no\r\n1\r\nk\r\n0\r\nA: b\r\n\r\n"
    answers = [
        sending(chunked, bytewise=True),
        sending(b"HTTP/1.1 103 Early Hints\r\n\r\n" + OK),
        sending(b"HTTP/1.0 200 OK\r\n\r\nok", closes=True),
        sending(OK + OK),
        sending(OK),
    ]
    request, writers = await serve(*answers)
    assert [await body_of(request) for _ in answers] == [b"ok"] * 5
    assert len(writers) == 3


async def test_only_a_kept_connection_that_closes_unanswered_is_tried_again(serve):
    hang_up = sending(b"", closes=True)
    request, _ = await serve(sending(OK), hang_up, sending(OK), hang_up, hang_up)
    assert [await body_of(request) for _ in range(2)] == [b"ok"] * 2
    with pytest.raises(TransportError, match="without answering"):
        await request()


@pytest.mark.parametrize(
    ("sent", "said"),
    [
        (OK[:-1], "in the middle"),
        (b"\0\0\4 not HTTP", "does not answer in HTTP"),
        (b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\nzz\r\n", "garbled"),
        (b"HTTP/1.1 200 OK\r\n" + b"a: b\r\n" * 20_000, "too long"),
    ],
    ids=range(4),
)
async def test_a_broken_answer_says_what_is_wrong(serve, sent, said):
    request, _ = await serve(sending(sent, closes=True))
    with pytest.raises(TransportError, match=said):
        await body_of(request)


async def test_an_unread_answer_holds_the_server_back_and_leaving_it_closes_the_connection(serve):
    async def flood(writer):
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n" + bytes(64 << 20))

    request, writers = await serve(flood)
    response = await request()
    for _ in range(2000):
        await asyncio.sleep(0)
    assert writers[0].transport.get_write_buffer_size() > 32 << 20
    assert 0 < len(await response.read_some()) < 1 << 20
    response.release()
    while not writers[0].is_closing():
        await asyncio.sleep(0.01)


async def test_a_tls_handshake_that_never_ends_times_out(monkeypatch):
    monkeypatch.setattr(sockets, "CONNECT_TIMEOUT_SECS", 0.1)
    connections = Connections()
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(TransportError, match="cannot connect within"):
        await connections.request(parse_address(f"https://127.0.0.1:{silent.getsockname()[1]}"), GET, b"")
    connections.close()
