"""Requests that crash the engines that they reach."""

import signal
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


@pytest.mark.parametrize(("status", "secs"), [(500, 0.5), (503, 0)])
def test_an_engine_may_answer_first_and_die_later(start_corral, http_engine, status, secs):
    corral, engines = start_corral(*NO_PROBES), [http_engine() for _ in range(4)]
    for engine in engines:

        async def answer_and_die(request, engine=engine):
            dying = threading.Timer(secs, engine.routes.update, [{"/health": answering(503)}])
            dying.start()
            return web.Response(status=status)

        engine.on_chat(answer_and_die)
        corral.add(engine.url)
    assert error(corral.chat(messages=POISON), 422)["code"] == "poison_request"
    assert sum(len(engine.requests) for engine in engines) == 2


def test_an_engine_that_recovers_between_probes_can_die_again(start_corral, http_engine):
    corral, engines, dead, checks = start_corral(*NO_PROBES), [http_engine() for _ in range(4)], set(), []
    for priority, engine in enumerate(engines):

        async def die(request, engine=engine):
            dead.add(engine)
            return web.Response(status=500)

        async def health(request, engine=engine):
            if engine in dead:
                return web.Response(status=500)
            checks.append(engine)
            return web.Response()

        engine.routes["/health"] = health
        engine.on_chat(die)
        corral.add(engine.url, priority=priority)
    for seed in range(2):
        assert error(corral.chat(seed=seed), 422)["code"] == "poison_request"
        assert dead == set(engines[2:])
        checks.clear()
        dead.clear()
        wait_for(lambda: set(checks) >= set(engines[2:]))
        corral.get("/workers")  # by whose answer the router has read those of the engines


def test_equal_requests_that_each_meet_one_death_are_served(start_corral, http_engine, in_background):
    corral, doomed, good = (
        start_corral(*NO_PROBES, "--policy", "round_robin"),
        [http_engine() for _ in "ab"],
        http_engine(),
    )
    corral.add(good.url, priority=0)
    for engine in doomed:
        corral.add(engine.url)
    for engine in (*doomed, good):
        engine.gate.clear()
    chats = [in_background(corral.chat) for _ in doomed]
    wait_for(lambda: all(engine.running for engine in doomed))
    corral.signal(signal.SIGSTOP)  # so that it finds both dead at once
    for engine in doomed:
        engine.stop()
    corral.signal(signal.SIGCONT)
    wait_for(lambda: good.running == 2 or any(chat.done() for chat in chats))
    good.gate.set()
    assert [content(chat.result()) for chat in chats] == [good.answer] * 2


def test_requests_that_met_one_death_together_are_retried_apart(start_corral, http_engine, in_background):
    corral, doomed, others = (
        start_corral(*NO_PROBES, "--policy", "manual"),
        http_engine(),
        [http_engine() for _ in "ab"],
    )
    corral.add(doomed.url, priority=60)
    for engine in others:
        corral.add(engine.url)
    for engine in (doomed, *others):
        engine.gate.clear()
    chats = [in_background(corral.chat, MODEL, {"x-smg-routing-key": "one"}, user=user) for user in "ab"]
    wait_for(lambda: doomed.running == 2)
    doomed.stop()
    wait_for(lambda: sum(engine.running for engine in others) == 2)
    assert [engine.running for engine in others] == [1, 1]
    for engine in others:
        engine.gate.set()
    assert all(chat.result().ok for chat in chats)


def test_a_slow_health_check_is_no_death(start_corral, http_engine):
    corral, engines = start_corral(*NO_PROBES), [http_engine() for _ in range(2)]
    for engine in engines:
        corral.add(engine.url)
        engine.on_chat(answering(500))
        engine.gate.clear()
        engine.routes["/health"] = lambda request, engine=engine: engine.pass_gate()
        engine.probes.clear()
    assert corral.chat().status_code == 500
    wait_for(lambda: all(sum(probe.path == "/health" for probe in engine.probes) > 1 for engine in engines))
    assert corral.chat().status_code == 500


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
