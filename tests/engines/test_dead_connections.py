"""Connections that go silent without a reset, and sound ones that only look so. The waits are shortened."""

import asyncio
import json
import queue
import signal
import sys
import time
from contextlib import aclosing, closing

import grpc
import pytest
from aiohttp import web

from corral.domain.address import parse_address
from corral.domain.engine_errors import DeadConnection
from corral.domain.workers import Endpoint
from corral.engines import catalog
from corral.engines import grpc as grpc_engines
from corral.engines.http import HttpEngine, HttpPool
from corral.transport import http1_pool, liveness
from corral.transport.grpc import StreamingMethod
from tests.engines.test_grpc_streaming import responses
from tests.support.corral import MODEL
from tests.support.dark_link import DarkLink
from tests.support.http_engine import ANSWER, DONE, begin_stream, chunk
from tests.support.processes import Process

pytestmark = pytest.mark.timeout(60)
LIMIT = 64 << 20
#: Longer than it takes to find a dead connection.
LONG_SECS = 1.5
both_forms = pytest.mark.parametrize("drop_packets", [False, True] if sys.platform == "linux" else [False])


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(liveness, "CHECK_SECS", 0.05)
    monkeypatch.setattr(liveness, "PING_SECS", 0.3)
    monkeypatch.setattr(liveness, "_MIN_PAUSE_SECS", 0.2)
    monkeypatch.setattr(grpc_engines, "_KV_CHECK_SECS", 0.05)


@pytest.fixture
def link_to(cleanup):
    return lambda port, **options: cleanup.enter_context(closing(DarkLink(port, **options)))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def endpoint(scheme, port):
    return Endpoint(parse_address(f"{scheme}://127.0.0.1:{port}"))


# gRPC


@pytest.fixture
async def method_at():
    methods = []

    def method_at_(port):
        methods.append(StreamingMethod(endpoint("grpc", port), "/Test/Call", LIMIT))
        return methods[-1]

    yield method_at_
    for method in methods:
        await method.close()


@pytest.fixture
async def serve():
    """With gRPC's default ping limits. It answers a request with its size, and holds `wait` until the event is set."""
    servers, go_on = [], asyncio.Event()

    async def handle(request, context):
        await context.write(b"%d" % len(request))
        if request == b"wait":
            await go_on.wait()
        while request == b"flood":
            await context.write(bytes(1000))

    async def serve_(*options):
        server = grpc.aio.server(options=[("grpc.max_receive_message_length", LIMIT), *options])
        server.add_registered_method_handlers("Test", {"Call": grpc.unary_stream_rpc_method_handler(handle)})
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        servers.append(server)
        return port, go_on

    yield serve_
    for server in servers:
        await server.stop(None)


@both_forms
async def test_grpc_calls_on_a_dead_connection_fail_and_the_next_one_works(serve, link_to, method_at, drop_packets):
    link = link_to((await serve())[0])
    method = method_at(link.port)
    with closing(method.call(b"wait")) as begun:
        await begun.read()
        link.go_dark(drop_packets)
        calls = begun.read(), responses(method), responses(method, bytes(32 << 20))
        assert list(map(type, await asyncio.gather(*calls, return_exceptions=True))) == [DeadConnection] * 3
    assert await responses(method) == [b"0"]


async def test_a_retry_does_not_meet_another_dead_grpc_connection(serve, link_to, method_at):
    port, go_on = await serve(("grpc.max_concurrent_streams", 1))
    link = link_to(port)
    method = method_at(link.port)
    calls = asyncio.gather(*(responses(method, b"wait") for _ in range(3)))
    await until(lambda: link.accepted >= 3)
    go_on.set()
    await calls
    await asyncio.sleep(4 * liveness.CHECK_SECS)  # so that nothing watches the idle ones
    link.go_dark()
    with pytest.raises(DeadConnection):
        await responses(method)
    assert await responses(method) == [b"0"]


async def test_a_silent_or_unread_grpc_stream_is_not_cut_by_either_side(serve, method_at):
    port, go_on = await serve()
    with closing(method_at(port).call(b"flood")) as unread:
        await unread.read()
        silent = asyncio.create_task(responses(method_at(port), b"wait"))
        await asyncio.sleep(LONG_SECS)
        for _ in range(3):
            time.sleep(0.5)  # this process stalls
            await asyncio.sleep(0.01)
        go_on.set()
        assert await silent == [b"4"]
        for _ in range(200):
            assert await unread.read()


async def test_a_large_body_on_a_slow_link_is_not_cut(serve, link_to, method_at):
    # With so large a window, the server has nothing to say until all has come.
    port, _ = await serve(("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 16 << 20))
    link = link_to(port, bytes_per_sec=2 << 20)
    assert await responses(method_at(link.port), bytes(4 << 20)) == [b"%d" % (4 << 20)]


PAUSABLE = """
import concurrent.futures, grpc, time
def handle(request, context):
    yield b"first"
    time.sleep(2)
    yield b"last"
server = grpc.server(concurrent.futures.ThreadPoolExecutor())
server.add_registered_method_handlers("Test", {"Call": grpc.unary_stream_rpc_method_handler(handle)})
port = server.add_insecure_port("127.0.0.1:0")
server.start()
print(f"port {port}.")
server.wait_for_termination()
"""


async def test_a_paused_grpc_engine_is_not_taken_for_a_dead_connection(cleanup, method_at, tmp_path):
    (tmp_path / "server.py").write_text(PAUSABLE)
    server = Process([sys.executable, tmp_path / "server.py"])
    cleanup.callback(server.kill)
    with closing(method_at(server.expect(r"port (\d+)\.")[1]).call(b"")) as call:
        assert await call.read() == b"first"
        server.popen.send_signal(signal.SIGSTOP)
        await asyncio.sleep(LONG_SECS)
        server.popen.send_signal(signal.SIGCONT)
        assert await call.read() == b"last"


async def test_every_call_to_an_engine_outlives_a_dead_connection(grpc_engine, link_to):
    scripted = grpc_engine(kind="sglang")
    link = link_to(scripted.port)
    async with catalog.connect(endpoint("grpc", link.port), "sglang", HttpPool()) as engine:
        assert await engine.read_loads()
        link.go_dark()
        engine.abort_in_background("left")
        embedded, loads, info = await asyncio.gather(
            engine.embed("e", [5], {}), engine.read_loads(), engine.describe(), return_exceptions=True
        )
        assert isinstance(embedded, DeadConnection)
        assert (len(loads), info.models[0].id) == (1, MODEL)
        assert await engine.embed("e", [5], {})
        await until(lambda: scripted.aborted == ["left"])


@both_forms
async def test_an_idle_kv_stream_lasts_until_its_connection_dies(grpc_engine, link_to, drop_packets):
    scripted = grpc_engine(kind="vllm")
    scripted.kv_events, link = queue.Queue(), link_to(scripted.port)
    async with (
        catalog.connect(endpoint("grpc", link.port), "vllm", HttpPool()) as engine,
        aclosing(engine.cache_events()) as batches,
    ):
        first = asyncio.ensure_future(anext(batches))
        await asyncio.sleep(0 if drop_packets else LONG_SECS)
        scripted.kv_events.put({"sequence_number": 1})
        await first
        link.go_dark(drop_packets)
        with pytest.raises(DeadConnection):
            await anext(batches)


# HTTP/1.1


@pytest.fixture
async def linked(http_engine, link_to):
    """A scripted engine, a link to it, and a client by way of that link."""
    scripted, pool = http_engine(), HttpPool()
    link = link_to(scripted.port)
    yield scripted, link, HttpEngine(endpoint("http", link.port), pool)
    await pool.close()


async def chat(engine, **fields):
    response = await engine.forward("/v1/chat/completions", json.dumps({"model": MODEL, **fields}).encode(), {})
    try:
        return (await response.read(LIMIT)).decode()
    finally:
        response.release()


async def pinged(scripted):
    """Waits until a ping has been sent and answered."""
    goal = len(scripted.probes) + 2
    await until(lambda: len(scripted.probes) >= goal)


@both_forms
async def test_a_request_on_a_dead_kept_connection_fails_and_the_next_one_works(linked, drop_packets):
    scripted, link, engine = linked
    scripted.gate.clear()
    warm_up = asyncio.gather(*(chat(engine) for _ in range(3)))
    await until(lambda: scripted.running == 3)
    await pinged(scripted)
    scripted.gate.set()
    await warm_up
    link.go_dark(drop_packets)
    with pytest.raises(DeadConnection):
        await chat(engine, padding="x" * (16 << 20))
    assert ANSWER in await chat(engine)


@both_forms
async def test_requests_from_after_the_darkness_are_not_cut(linked, drop_packets):
    scripted, link, engine = linked
    scripted.gate.clear()
    before = asyncio.gather(chat(engine), chat(engine, stream=True), return_exceptions=True)
    await until(lambda: scripted.running == 2)
    await pinged(scripted)
    link.go_dark(drop_packets)
    await pinged(scripted)  # on new connections, so the router has begun to doubt the old ones
    after = asyncio.create_task(chat(engine))
    assert list(map(type, await before)) == [DeadConnection] * 2
    await pinged(scripted)
    assert not after.done()
    link.go_dark(drop_packets)
    with pytest.raises(DeadConnection):
        await after
    assert len(scripted.requests) == 3


async def test_a_connection_that_dies_before_the_witness_is_pinged_for_it_is_cut(linked):
    scripted, link, engine = linked
    scripted.gate.clear()
    first = asyncio.create_task(chat(engine))
    await pinged(scripted)

    async def hang_once(request):
        del scripted.routes["/corral-ping"]
        await asyncio.Future()

    scripted.routes["/corral-ping"] = hang_once
    await until(lambda: "/corral-ping" not in scripted.routes)
    second = asyncio.create_task(chat(engine))
    await until(lambda: scripted.running == 2)
    link.go_dark()
    assert list(map(type, await asyncio.gather(first, second, return_exceptions=True))) == [DeadConnection] * 2


async def test_a_first_request_is_watched_as_soon_as_it_arrives(linked):
    scripted, link, engine = linked

    async def go_dark(request):
        link.go_dark()
        return web.Response()

    scripted.on_chat(go_dark)
    with pytest.raises(DeadConnection):
        await chat(engine)


@pytest.mark.parametrize("manner", ["keeps connections", "closes them", "stalls"])
async def test_a_long_answer_is_neither_cut_nor_asked_for_twice(linked, manner):
    scripted, _, engine = linked

    async def answer_ping(request):
        response = web.Response(status=404)
        if manner == "closes them":
            response.force_close()
        elif manner == "stalls" and len(scripted.probes) == 2:
            time.sleep(LONG_SECS)  # the whole engine stalls
        return response

    scripted.routes["/corral-ping"] = answer_ping
    scripted.gate.clear()
    answer = asyncio.create_task(chat(engine))
    await asyncio.sleep(LONG_SECS)
    await pinged(scripted)
    scripted.gate.set()
    assert ANSWER in await answer
    assert len(scripted.requests) == 1


async def test_a_witness_that_dies_alone_cuts_nothing_while_a_stream_flows(linked):
    scripted, _, engine = linked

    async def flow(request):
        response = await begin_stream(request)
        while not scripted.gate.is_set():
            await response.write(chunk("word"))
            await asyncio.sleep(0.01)
        await response.write(DONE)
        return response

    async def hang_once(request):
        del scripted.routes["/corral-ping"]
        await asyncio.Future()

    scripted.gate.clear()
    silent = asyncio.create_task(chat(engine))
    await until(lambda: scripted.running)
    scripted.on_chat(flow)
    flowing = asyncio.create_task(chat(engine))
    await until(lambda: scripted.running == 2)
    await pinged(scripted)
    scripted.routes["/corral-ping"] = hang_once
    for _ in range(3):
        await pinged(scripted)
    scripted.gate.set()
    assert ANSWER in await silent
    assert (await flowing).endswith(DONE.decode())


async def test_a_witness_is_kept_only_beside_the_connections_of_requests(linked, monkeypatch):
    monkeypatch.setattr(http1_pool, "_KEEP_ALIVE_SECS", 0.5)
    monkeypatch.setattr(liveness, "CHECK_SECS", 600)
    scripted, link, engine = linked
    await engine.check_health()
    assert link.accepted == 1
    await chat(engine)
    await until(lambda: link.accepted == 3)
    await until(lambda: not link.open)
    assert [probe.path for probe in scripted.probes] == ["/health"]


@pytest.mark.parametrize("gives_up", [False, True])
async def test_a_probe_on_a_dead_kept_connection_drops_the_other_idle_ones(linked, monkeypatch, gives_up):
    monkeypatch.setattr(http1_pool, "_KEEP_ALIVE_SECS", 600)
    monkeypatch.setattr(http1_pool, "_HEDGE_SECS", 600 if gives_up else 0.1)
    _, link, engine = linked
    await asyncio.gather(*(engine.check_health() for _ in range(3)))
    link.go_dark()
    if gives_up:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(engine.check_health(), 0.1)
    else:
        await engine.check_health()
        monkeypatch.setattr(http1_pool, "_HEDGE_SECS", 600)
    await asyncio.gather(*(engine.check_health() for _ in range(3)))


async def test_a_slow_probe_is_answered_on_its_kept_connection(linked, monkeypatch):
    monkeypatch.setattr(http1_pool, "_KEEP_ALIVE_SECS", 600)
    monkeypatch.setattr(http1_pool, "_HEDGE_SECS", 0.05)
    scripted, link, engine = linked
    await engine.check_health()

    async def first_after_second(request):
        if len(scripted.probes) > 2:
            await asyncio.Future()
        await until(lambda: len(scripted.probes) > 2)
        return web.Response()

    scripted.routes["/health"] = first_after_second
    await engine.check_health()
    await until(lambda: len(link.open) == 1)
