"""Requests that crash the engines that they reach."""

import threading
from contextlib import closing

import pytest
from aiohttp import web

from tests.support.corral import MODEL, NO_PROBES, content, error
from tests.support.dark_link import DarkLink
from tests.support.http_engine import BODY, answering, begin_stream, chunk
from tests.support.waiting import wait_for

POISON = [{"role": "user", "content": "poison"}]


def crash_on_poison(engine, crash):
    async def handler(request):
        return await (crash if b"poison" in request[BODY] else engine.complete)(request)

    engine.on_chat(handler)


def crash_once_running(engines, in_background):
    """Stops each gRPC engine as soon as it is generating. Gives the dead ones, and a function that ends this."""
    dead, done = [], threading.Event()

    def watch():
        while not done.wait(0.005):
            for engine in engines:
                if engine.running and engine not in dead:
                    dead.append(engine)
                    engine.stop()

    for engine in engines:
        engine.gate.clear()
    watcher = in_background(watch)

    def end():
        done.set()
        watcher.result()
        for engine in engines:
            engine.gate.set()

    return dead, end


@pytest.mark.parametrize("manner", ["the process exits", "the server outlives its engine"])
def test_a_request_that_crashes_engines_gets_two_of_them_at_any_router(start_corral, http_engine, manner):
    corral, engines = start_corral(*NO_PROBES), [http_engine() for _ in range(6)]
    other_router = start_corral("--only", "router")
    for engine in engines:

        async def fail_for_good(request, engine=engine):
            engine.routes["/health"] = engine.routes["/v1/chat/completions"] = answering(500)
            return web.Response(status=500)

        crash_on_poison(engine, engine.crash if manner == "the process exits" else fail_for_good)
        corral.add(engine.url)
    for _ in engines:
        assert corral.chat().ok, "so that the poison goes out on kept connections"

    def reached():
        return sum(any(b"poison" in request.body for request in engine.requests) for engine in engines)

    for _ in range(3):
        assert error(corral.chat(messages=POISON), 422)["code"] == "poison_request"
    assert reached() == 2
    assert all(corral.chat().ok for _ in range(12))

    (event,) = wait_for(lambda: corral.get("/events?kind=request.blocked")["events"])
    assert "poison" not in event["message"]
    # With no worker, a router that has not yet heard of the request answers 503, and can do no harm.
    corral.finish(corral.accept("POST", "/maintenance", {"action": "drain", "pool": "default"}))
    wait_for(lambda: other_router.chat(messages=POISON).status_code == 422)


def test_a_clients_own_retries_count_where_the_router_cannot_retry(corral, http_engine):
    engines = [http_engine() for _ in range(4)]
    for engine in engines:

        async def crash_in_mid_stream(request, engine=engine):
            await (await begin_stream(request)).write(chunk("One"))
            await engine.pass_gate()
            await engine.crash(request)

        crash_on_poison(engine, crash_in_mid_stream)
        corral.add(engine.url)

    def stream_error():
        for engine in engines:
            engine.gate.clear()
        stream = corral.open_stream(messages=POISON)
        for engine in engines:
            engine.gate.set()
        return stream.finish().error["code"]

    assert [stream_error(), stream_error()] == ["worker_unreachable", "poison_request"]
    error(corral.chat(messages=POISON, stream=True), 422)
    assert sum(engine.is_up for engine in engines) == 2


def test_a_moved_stream_stops_at_the_second_death(corral, grpc_engine, in_background):
    engines = [grpc_engine() for _ in range(4)]
    for engine in engines:
        corral.add(engine.url)
    for engine in engines:
        engine.gate.clear()
    stream = corral.open_stream(messages=POISON)
    dead, end = crash_once_running(engines, in_background)
    assert stream.finish().error["code"] == "poison_request"
    end()
    assert len(dead) == 2
    assert content(corral.chat()) == engines[0].answer


@pytest.mark.parametrize("victim", ["prefill", "decode"])
def test_a_split_request_stops_at_the_second_death(corral, add_leg, in_background, victim):
    legs = {role: [add_leg(role) for _ in range(4 if role == victim else 1)] for role in ("prefill", "decode")}
    for engine in legs[victim]:
        engine.gate_after = 0
    dead, end = crash_once_running(legs[victim], in_background)
    assert error(corral.chat(messages=POISON), 422)["code"] == "poison_request"
    end()
    assert len(dead) == 2
    assert corral.chat().ok


def test_workers_that_were_dead_already_or_stay_up_are_not_held_against_a_request(start_corral, http_engine):
    async def hang_up(request):
        request.transport.abort()
        return web.Response()

    corral, engines = start_corral(*NO_PROBES), [http_engine() for _ in range(6)]
    for priority, engine in enumerate(engines):
        corral.add(engine.url, priority=priority)
    good, crashing, *others = engines
    crashing.on_chat(crashing.crash)
    for engine in others[:2]:
        engine.stop()
    for engine in others[2:]:
        engine.on_chat(hang_up)
    assert content(corral.chat()) == good.answer


def test_nor_are_dead_engines_behind_proxies_that_take_the_connection(start_corral, http_engine, cleanup):
    corral, good = start_corral(*NO_PROBES), http_engine()
    corral.add(good.url, priority=0)
    for engine in [http_engine() for _ in range(3)]:
        corral.add(f"http://{cleanup.enter_context(closing(DarkLink(engine.port))).authority}")
        engine.stop()
    assert content(corral.chat()) == good.answer


def test_a_success_clears_a_body_of_suspicion(start_corral, http_engine):
    corral, good = start_corral(*NO_PROBES), http_engine()
    corral.add(good.url, priority=0)
    for priority in range(1, 4):
        doomed = http_engine()
        doomed.on_chat(doomed.crash)
        corral.add(doomed.url, priority=priority)
        assert corral.chat().json()["model"] == MODEL and not doomed.is_up
