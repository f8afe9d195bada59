"""What a client may do with its connection: how much head it sends, how slowly, and whether it reads."""

import json
import select
import socket
import time
from contextlib import suppress
from http.client import HTTPResponse

import psutil
import pytest
from aiohttp import web

from tests.gateway.costs import costing_at_most
from tests.support.corral import HELLO, MODEL, NO_PROBES, error
from tests.support.http_engine import ANSWER
from tests.support.waiting import wait_for

CHAT = "/v1/chat/completions"
BODY = json.dumps({"model": MODEL, "messages": HELLO}).encode()
HEALTH = b"GET /health HTTP/1.1\r\nhost: localhost\r\n"


@pytest.fixture
def connect(cleanup):
    def open_connection(corral, first=b""):
        connection = cleanup.enter_context(socket.create_connection(("127.0.0.1", corral.port), timeout=60))
        connection.sendall(first)
        return connection

    return open_connection


def post(path, length, more=""):
    return f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {length}\r\n{more}\r\n".encode()


def answer(connection):
    """The status, and the error's code if there is one."""
    response = HTTPResponse(connection)
    response.begin()
    response.read()
    return response.status, response.getheader("x-smg-error-code")


def until_closed(connection):
    return b"".join(iter(lambda: connection.recv(1 << 20), b""))


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_NOFILE"), reason="only Linux can change another process's limits")
def test_connections_that_wait_make_room_at_the_file_limit(start_corral, http_engine, connect):
    corral, engine = start_corral(*NO_PROBES, "--header-read-timeout-secs", 600), http_engine()
    corral.add(engine.url)
    psutil.Process(corral.pid).rlimit(psutil.RLIMIT_NOFILE, (256, 256))
    chat = post(CHAT, len(BODY)) + BODY
    engine.gate.clear()
    busy = [connect(corral, chat)]
    wait_for(lambda: len(engine.requests) == 1)
    idle = [connect(corral) for _ in range(300)]
    assert until_closed(idle[0]) == b""
    idle[-1].sendall(HEALTH + b"\r\n")
    assert answer(idle[-1])[0] == 200
    for _ in range(70):
        assert b"100 Continue" in connect(corral, post(CHAT, 9999, "expect: 100-continue\r\n")).recv(100)
    while len(busy) < 64:
        busy.append(connect(corral, chat))
        wait_for(lambda: len(engine.requests) == len(busy))
    assert answer(connect(corral, chat)) == (429, "overloaded")
    engine.gate.set()
    assert {answer(connection)[0] for connection in busy} == {200}
    assert corral.chat().ok


def test_the_size_of_a_head(corral, connect):
    def of_size(size):
        return (HEALTH + b"x: ").ljust(size - 4, b"a") + b"\r\n\r\n"

    kept = connect(corral)
    for head, status in [(of_size(65_536), 200), (HEALTH + b"x: y\r\n" * 255 + b"\r\n", 200), (of_size(65_537), 431)]:
        kept.sendall(head)
        assert answer(kept)[0] == status
    assert until_closed(kept) == b""
    assert answer(connect(corral, HEALTH + b"x: y\r\n" * 256 + b"\r\n")) == (431, "headers_too_large")
    assert error(corral.chat(headers={"x-large": "a" * (4 << 20)}), 431)["code"] == "headers_too_large"


def test_an_endless_line_is_refused_and_not_kept(corral, connect):
    chunked = f"POST {CHAT} HTTP/1.1\r\nhost: localhost\r\ntransfer-encoding: chunked\r\n\r\n".encode()
    starts = [(HEALTH + b"x: ", b"a"), (b"GET /", b"a"), (b"", b"\n"), (chunked + b"0\r\nx: ", b"a")]
    with costing_at_most(corral, megabytes=30, cpu_secs=5):
        for start, filling in starts:
            connection = connect(corral, start + filling * (100 << 10))
            assert answer(connection) == (431, "headers_too_large")
            with suppress(ConnectionError):
                connection.sendall(filling * (64 << 20))


def test_a_request_that_does_not_arrive_in_time(start_corral, connect):
    corral = start_corral("--header-read-timeout-secs", 1)
    form = "content-type: application/x-www-form-urlencoded\r\n"
    unfinished = [HEALTH + b"x: ", post(CHAT, 9999), post("/workers", 9999), post("/ui/keys", 9999, form)]
    silent = [connect(corral, start) for start in (b"", *unfinished)]
    dripping = [connect(corral, start) for start in unfinished]
    kept = connect(corral, HEALTH + b"\r\n")
    assert answer(kept)[0] == 200
    kept.sendall(HEALTH + b"x: ")
    dripping.append(kept)

    def all_are_answered():
        waiting = set(dripping) - set(select.select(dripping, [], [], 0)[0])
        for connection in waiting:
            connection.sendall(b"a")
        return not waiting

    wait_for(all_are_answered, timeout=20)
    for connection in (*silent, *dripping):
        assert answer(connection) == (408, "request_read_timeout")
    assert until_closed(silent[0]) == b""
    assert 'status="408"' in corral.request("GET", "/metrics").text


def test_a_steady_upload_a_long_response_and_an_idle_connection_outlast_the_timeout(start_corral, http_engine, connect):
    corral, engine = start_corral("--header-read-timeout-secs", 2), http_engine()
    corral.add(engine.url)
    idle = connect(corral, HEALTH + b"\r\n")
    assert answer(idle)[0] == 200
    engine.gate.clear()
    stream, upload = corral.open_stream(), connect(corral, post(CHAT, 60_000 + len(BODY)))
    for _ in range(60):
        upload.sendall(b" " * 1000)
        time.sleep(0.05)  # the link's speed
    upload.sendall(BODY)
    engine.gate.set()
    idle.sendall(HEALTH + b"\r\n")
    assert (answer(upload)[0], answer(idle)[0], stream.finish().text) == (200, 200, ANSWER)


def test_the_rest_of_a_refused_body_is_not_read_for_ever(start_corral, connect):
    connection = connect(start_corral("--header-read-timeout-secs", 1), post(CHAT, 1 << 40))
    assert answer(connection) == (413, "body_too_large")
    wait_for(lambda: connection.sendall(bytes(10_000)) or select.select([connection], [], [], 0)[0], timeout=20)
    assert connection.recv(1) == b""


def test_pipelined_requests_are_answered_in_turn_and_not_parsed_ahead(corral, http_engine, connect):
    corral.add((engine := http_engine()).url)
    chat = post(CHAT, len(BODY)) + BODY
    large = post(CHAT, 300_000) + BODY.ljust(300_000)
    several = connect(corral, chat + large + (HEALTH + b"\r\n") * 300 + chat + HEALTH + b"connection: close\r\n\r\n")
    assert until_closed(several).count(b"HTTP/1.1 200 ") == 304

    engine.gate.clear()
    with costing_at_most(corral, megabytes=15, cpu_secs=5):
        flood = connect(corral, chat)
        flood.settimeout(0.5)
        with pytest.raises(TimeoutError):
            flood.sendall((HEALTH + b"\r\n") * 1_000_000)
    leaving = connect(corral, chat + chat)
    wait_for(lambda: engine.running == 2)
    leaving.close()
    wait_for(lambda: engine.running == 1)


def test_a_body_in_tiny_chunks(corral, http_engine, connect):
    corral.add(http_engine().url)
    head = f"POST {CHAT} HTTP/1.1\r\nhost: localhost\r\ntransfer-encoding: chunked\r\n\r\n".encode()
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in BODY.ljust(200_000))
    assert answer(connect(corral, head + chunks + b"0\r\n\r\n"))[0] == 200


def test_a_client_that_never_reads_is_cut_off_and_gives_up_its_place(start_corral, http_engine, connect):
    async def endless(request):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        with suppress(ConnectionError):
            while True:
                await response.write(b"data: %b\n\n" % (b"1" * 60_000))
        return response

    corral = start_corral("--send-timeout-secs", 1, "--max-concurrent-requests", 1, *NO_PROBES)
    corral.add((engine := http_engine()).url)
    engine.on_chat(endless)
    assert connect(corral, post(CHAT, len(BODY)) + BODY).recv(12) == b"HTTP/1.1 200"
    assert corral.chat("other").status_code == 404  # which it is told only once it has the place


def test_large_bodies_share_a_limit_that_leaves_room_for_smaller_ones(corral, http_engine, connect):
    corral.add(http_engine().url)
    size = 60 << 20
    body = BODY.ljust(size)
    with costing_at_most(corral, megabytes=800, cpu_secs=60):
        uploads = [connect(corral, post(CHAT, size + 1) + body) for _ in range(11)]
        refused = wait_for(lambda: len(ready := select.select(uploads, [], [], 0)[0]) >= 3 and ready, timeout=20)
    assert {answer(connection) for connection in refused} == {(429, "overloaded")}
    assert corral.request("POST", CHAT, data=BODY.ljust(10 << 20)).ok
    for connection in uploads:
        connection.close()
    wait_for(lambda: corral.request("POST", "/v1/embeddings", data=body).status_code != 429)


def test_forms_and_queries_that_anyone_may_send(corral, connect):
    form = {"content-type": "application/x-www-form-urlencoded"}
    with costing_at_most(corral, megabytes=50, cpu_secs=20):
        for path in ("/ui/sign-in", "/ui/sign-out/"):
            assert corral.request("POST", path, headers=form, data=b"a&" * 1_000_000).status_code == 413
        assert "2000 parameters" in corral.request("GET", "/health?" + "a&" * 2000).text
        kept = connect(corral)
        for number in range(500):
            kept.sendall(f"GET /health?{'ab=cd&' * 1500}{number} HTTP/1.1\r\nhost: localhost\r\n\r\n".encode())
            assert answer(kept)[0] == 400
