"""Requests wait in the router while the workers are full."""

import asyncio
import re
import threading
from collections import Counter

import pytest

from corral.dispatch.admission import Admission, QueueSettings, Slot
from corral.domain.access import Caller
from corral.telemetry.context import RequestContext
from tests.support.corral import MODEL, error, routed_to
from tests.support.slot_engine import Slots
from tests.support.waiting import wait_for


def waiting(corral):
    return sum(q["interactive"] + q["standard"] + q["batch"] for q in corral.get("/queues")["queues"])


def full_worker(corral, http_engine, capacity=1):
    slots = Slots(engine := http_engine(), 100)
    worker_id = corral.add(engine.url, capacity=capacity)
    engine.gate.clear()
    return worker_id, slots


def test_classes_go_in_order_and_a_client_that_leaves_frees_its_place(start_corral, http_engine, team, in_background):
    corral = start_corral("--slow-request-secs", 0.001)  # so that a record is kept however short the wait is
    _, slots = full_worker(corral, http_engine)
    with corral.unanswered_chat(), corral.unanswered_chat():
        wait_for(lambda: (slots.running, waiting(corral)) == (1, 1))
    wait_for(lambda: not corral.get("/queues")["queues"])
    teams = [team(corral, name, priority=name) for name in ("batch", "standard", "interactive")]
    answers = [in_background(teams[0].chat, "first")]
    wait_for(lambda: slots.running)
    answers += [in_background(one.chat, one.name) for one in teams for _ in range(2)]
    expected = {"model": MODEL, "running": 1, "interactive": 2, "standard": 2, "batch": 2}
    wait_for(lambda: corral.get("/queues")["queues"] == [expected])
    assert corral.request("POST", "/v1/tokenize", {"prompt": "x"}, teams[0].headers).status_code != 429
    slots.engine.gate.set()
    ids = [answer.result().headers["x-request-id"] for answer in answers if answer.result().ok]
    assert slots.begun[-7:] == ["first", *["interactive"] * 2, *["standard"] * 2, *["batch"] * 2]
    assert (len(ids), slots.peak) == (7, 1)
    record = wait_for(lambda: (found := corral.request("GET", f"/requests/{ids[1]}")).ok and found.json())
    assert (record["key"], record["priority"], record["status"]) == ("batch", "batch", 200)
    assert 0 < record["queue_secs"] <= record["tries"][0]["started_secs"]


def test_the_worker_is_chosen_late_and_a_drain_loses_nothing(corral, http_engine, in_background):
    worker_id, slots = full_worker(corral, http_engine)
    answers = [in_background(corral.chat) for _ in range(4)]
    wait_for(lambda: waiting(corral) == 3)
    corral.add((later := http_engine()).url, capacity=1)
    wait_for(lambda: len(later.requests) == 3)
    drain = corral.drain(worker_id)
    slots.engine.gate.set()
    assert Counter(routed_to(answer.result()) for answer in answers) == {slots.engine.url: 1, later.url: 3}
    corral.finish(drain)


def test_raising_the_capacity_starts_more_and_losing_the_last_worker_ends_the_wait(corral, http_engine, in_background):
    worker_id, slots = full_worker(corral, http_engine)
    answers = [in_background(corral.chat) for _ in range(4)]
    wait_for(lambda: waiting(corral) == 3)
    corral.accept("PATCH", f"/workers/{worker_id}", {"capacity": 2})
    wait_for(lambda: (slots.running, waiting(corral)) == (2, 2))
    corral.drain(worker_id)
    wait_for(lambda: sum(answer.done() for answer in answers) == 2)
    slots.engine.gate.set()
    assert sorted(answer.result().status_code for answer in answers) == [200, 200, 503, 503]


def test_a_full_queue_refuses_the_lowest_class_and_no_wait_is_endless(start_corral, http_engine, team, in_background):
    corral = start_corral("--queue-size", 2, "--queue-max-mb", 1)
    _, slots = full_worker(corral, http_engine)
    batch, chat = team(corral, "batch", priority="batch"), team(corral, "chat", priority="interactive")
    flood = [in_background(batch.chat) for _ in range(3)]
    wait_for(lambda: waiting(corral) == 2)
    refused = batch.chat()
    assert "limit of 2 requests" in error(refused, 429)["message"] and refused.headers["retry-after"]
    urgent = in_background(chat.chat)
    wait_for(lambda: any(answer.done() for answer in flood))
    slots.engine.gate.set()
    assert urgent.result().ok and sorted(answer.result().status_code for answer in flood) == [200, 200, 429]

    slots.engine.gate.clear()
    in_background(batch.chat)
    wait_for(lambda: slots.running)
    assert "limit of 1 MiB" in error(batch.chat("x" * 2**20), 429)["message"]

    impatient = start_corral("--queue-timeout-secs", 0.2, folder="other")
    _, slots = full_worker(impatient, http_engine)
    with impatient.unanswered_chat():
        wait_for(lambda: slots.running)
        assert "has waited 0.2 s" in error(impatient.chat(), 429)["message"]


def test_the_limit_on_requests_at_once_goes_by_class_too(start_corral, http_engine, team, in_background):
    corral = start_corral("--max-concurrent-requests", 1, "--queue-size", 2)
    _, slots = full_worker(corral, http_engine, capacity=100)
    batch, chat = team(corral, "batch", priority="batch"), team(corral, "chat", priority="interactive")
    flood = [in_background(batch.chat, "batch") for _ in range(3)]
    wait_for(lambda: "corral_requests_queued 2" in corral.request("GET", "/metrics").text)
    urgent = in_background(chat.chat, "chat")
    wait_for(lambda: any(answer.done() for answer in flood))
    slots.engine.gate.set()
    assert urgent.result().ok and sorted(answer.result().status_code for answer in flood) == [200, 200, 429]
    assert slots.begun[-3:] == ["batch", "chat", "batch"]


@pytest.mark.parametrize(("kind", "stream"), [("vllm", False), ("generic", False), ("generic", True)])
def test_capacity_is_learned(corral, http_engine, in_background, kind, stream):
    slots, stop = Slots(engine := http_engine(kind), 3, 0.3, reports=kind == "vllm"), threading.Event()
    worker_id = corral.add(engine.url)

    def keep_asking():
        while not stop.is_set():
            assert b"Yes" in corral.chat(stream=stream).content

    assert b"Yes" in corral.chat(stream=stream).content
    clients = [in_background(keep_asking) for _ in range(20)]
    # Timing gives an estimate, which a busy machine disturbs.
    wait_for(lambda: 3 <= (corral.worker(worker_id)["learned_capacity"] or 0) <= 6 and waiting(corral) >= 10)
    wait_for(lambda: slots.running == 3 and slots.waiting <= 5)
    stop.set()
    assert not any(client.exception() for client in clients)


def test_routers_that_get_no_hints_divide_a_declared_capacity(start_corral, http_engine, in_background):
    first, second = (start_corral("--disable-shared-placement") for _ in range(2))
    slots, stop = Slots(engine := http_engine(models=[MODEL, "adapter"]), 100, 0.1), threading.Event()
    first.add(engine.url, capacity=6)
    wait_for(second.model_names)

    def keep_asking(router):
        while not stop.is_set():
            assert router.chat(MODEL if router is first else "adapter").ok

    def limits():
        lines = (line for one in (first, second) for line in one.request("GET", "/metrics").text.splitlines())
        return [float(line.split()[-1]) for line in lines if line.startswith("corral_legs_limit")]

    clients = [in_background(keep_asking, router) for router in [first] * 12 + [second] * 6]
    wait_for(lambda: limits() == [4, 2] and slots.running == 6)
    stop.set()
    assert not any(client.exception() for client in clients)
    wait_for(lambda: limits() == [6, 6])


def test_a_full_model_holds_no_slot_of_the_router_from_another(start_corral, http_engine, team, in_background):
    corral = start_corral("--max-concurrent-requests", 2)
    _, slots = full_worker(corral, http_engine)
    other = Slots(idle := http_engine(models=["idle"]), 100)
    corral.add(idle.url)
    flood = [in_background(corral.chat) for _ in range(5)]
    wait_for(lambda: waiting(corral) == 4)
    assert corral.chat("idle").ok

    idle.gate.clear()
    held, gone = in_background(corral.chat, "idle"), team(corral, "gone")
    wait_for(lambda: other.running)
    late = in_background(gone.chat, "late", "idle")
    wait_for(lambda: "corral_requests_queued 5" in corral.request("GET", "/metrics").text)
    corral.request("DELETE", f"/keys/{gone.id}").raise_for_status()
    slots.engine.gate.set()
    assert all(answer.result().ok for answer in flood)
    idle.gate.set()
    assert (held.result().status_code, late.result().status_code, slots.peak) == (200, 401, 1)
    path = f"/requests/{late.result().headers['x-request-id']}"
    assert wait_for(lambda: (found := corral.request("GET", path)).ok and found.json())["queue_secs"] > 0


async def test_the_routers_own_slots_go_by_tokens():
    admission, served = Admission(1, QueueSettings(100, 60), "requests"), Counter()

    async def client(caller, tokens):
        while served.total() < 50_000:
            context = RequestContext()
            context.caller, context.workers, context.estimated_prompt_tokens = caller, [None], tokens
            await (slot := Slot(admission, context)).take(1)
            await asyncio.sleep(0)
            served[caller.name] += tokens
            slot.end()

    await asyncio.gather(*(client(*one) for one in [(Caller("long"), 100), (Caller("short", weight=3), 10)] * 3))
    assert 2.7 < served["short"] / served["long"] < 3.3


def test_classes_hold_across_routers_that_get_no_hints(start_corral, http_engine, team, in_background):
    first, second = (start_corral("--disable-shared-placement") for _ in range(2))
    _, slots = full_worker(first, http_engine, capacity=4)
    batch, chat = team(first, "batch", priority="batch"), team(first, "chat", priority="interactive")
    wait_for(lambda: second.get("/keys")["total"] == 2)
    answers = [in_background(batch.chat) for _ in range(12)] + [in_background(chat.chat, via=second) for _ in range(4)]

    def limit(router):
        return float(re.search(r"^corral_legs_limit\S* (.+)", router.request("GET", "/metrics").text, re.MULTILINE)[1])

    wait_for(lambda: (limit(first), limit(second)) == (1, 4))
    slots.engine.gate.set()
    assert all(answer.result().ok for answer in answers)


def test_models_on_one_worker_share_its_turns_and_a_dead_worker_is_no_way_round(
    start_corral, http_engine, team, in_background
):
    corral = start_corral("--disable-health-check")
    slots, dead = Slots(engine := http_engine(models=[MODEL, "adapter"]), 100), http_engine()
    corral.add(engine.url, capacity=1)
    corral.add(dead.url, capacity=1)
    dead.stop()
    engine.gate.clear()
    light, heavy, gone = team(corral, "light"), team(corral, "heavy", weight=3), team(corral, "gone")
    answers = [in_background(light.chat, "light") for _ in range(13)]
    answers += [in_background(heavy.chat, "heavy", "adapter") for _ in range(12)]
    revoked = in_background(gone.chat, "gone", "adapter")
    wait_for(lambda: waiting(corral) == 25)
    corral.ok("DELETE", f"/keys/{gone.id}")
    engine.gate.set()
    assert all(answer.result().ok for answer in answers) and revoked.result().status_code == 401
    assert slots.peak == 1 and slots.begun[:16].count("heavy") >= 10


def test_a_prefill_worker_has_room_again_while_decode_writes_a_whole_answer(corral, http_engine, in_background):
    prefill, decode = http_engine("vllm"), http_engine("vllm")
    corral.add(prefill.url, worker_type="prefill", capacity=1)
    corral.add(decode.url, worker_type="decode", capacity=3)
    decode.gate.clear()
    answers = [in_background(corral.chat) for _ in range(4)]
    wait_for(lambda: (decode.running, waiting(corral)) == (3, 1))
    decode.gate.set()
    assert all(answer.result().ok for answer in answers)
