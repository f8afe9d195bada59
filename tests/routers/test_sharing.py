"""Routers place as one, by a data folder that they share or through Redis."""

import random
import string
from collections import Counter

import pytest

from tests.support.corral import MODEL, routed_to
from tests.support.metrics import metric
from tests.support.slot_engine import Slots
from tests.support.waiting import wait_for


@pytest.fixture(params=["folder", "redis"])
def start_router(request, start_corral, tmp_path):
    """Each call gives one more router, once all hear each other."""
    routers, flags = [], ["--database-url", f"sqlite:///{tmp_path}/corral.db"]
    if request.param == "redis":
        flags += ["--redis-url", request.getfixturevalue("redis").url]

    def start():
        folder = f"data{len(routers)}" if request.param == "redis" else "data"
        routers.append(start_corral(*flags, folder=folder, env={"CORRAL_SECRET_KEY": "k" * 32}))
        wait_for(lambda: all(metric(one, "corral_router_peers") == len(routers) - 1 for one in routers))
        return routers[-1]

    return start


def story(number, turns=1):
    letters = random.Random(number).choices(string.ascii_lowercase + " ", k=4000)
    return [{"role": "user", "content": f"secret{number} {''.join(letters)}"}] + [
        {"role": "user", "content": "go on"}
    ] * turns


def hear(router, other):
    """Until `router` has all that `other` has said so far."""
    sent = metric(other, "corral_hints_sent_total")
    wait_for(lambda: metric(other, "corral_hints_sent_total") > sent + 1)
    assert metric(router, "corral_router_peers")


def waiting(corral):
    return sum(one["interactive"] + one["standard"] + one["batch"] for one in corral.get("/queues")["queues"])


def test_conversations_and_pins_stay_on_their_worker_whichever_router_gets_them(start_router, http_engine):
    first, second = start_router(), start_router()
    for _ in range(4):
        first.add(http_engine(models=[MODEL, "pinned"]).url)
    first.ok("PUT", "/models/pinned", {"policy": "manual"})
    wait_for(lambda: second.get("/models/pinned")["policy"] == {"regular": "manual"})

    def places(router, numbers, turns):
        talks = [router.chat(messages=story(number, turns)) for number in numbers]
        pins = [router.chat("pinned", {"X-SMG-Routing-Key": f"user{number}"}) for number in numbers]
        return list(map(routed_to, talks + pins))

    early, late = places(first, range(12), 1), places(first, range(12, 24), 1)
    assert len(set(early[:12])) > 1
    hear(second, first)
    assert places(second, range(11, -1, -1), 2) == early[11::-1] + early[:11:-1]

    new = start_router()
    wait_for(lambda: metric(new, "corral_prefix_index_entries") >= metric(first, "corral_prefix_index_entries") > 0)
    assert places(new, range(23, 11, -1), 2) == late[11::-1] + late[:11:-1]


def test_capacity_classes_and_weights_hold_across_routers(start_router, http_engine, team, in_background):
    first, second = start_router(), start_router()
    slots = Slots(engine := http_engine(), 100, 0.03)
    first.add(engine.url, capacity=1)
    light, heavy = team(first, "light"), team(first, "heavy", weight=3)
    chat = team(first, "chat", priority="interactive")
    wait_for(lambda: second.get("/keys")["total"] == 3)
    engine.gate.clear()
    answers = [in_background(light.chat, "first")]
    wait_for(lambda: slots.running)
    hear(second, first)
    answers += [in_background(light.chat, "light") for _ in range(12)]
    answers += [in_background(heavy.chat, "heavy", via=second) for _ in range(12)]
    answers += [in_background(chat.chat, "chat", via=one) for one in (first, second)]
    wait_for(lambda: waiting(first) == 26)
    assert slots.peak == 1
    engine.gate.set()
    assert all(answer.result().ok for answer in answers)
    # Hints are late on a busy machine, and a request may then go out of turn.
    assert slots.begun[:5].count("chat") == 2
    assert Counter(slots.begun[:19])["heavy"] >= 10
    assert slots.peak <= 2


@pytest.mark.parametrize("start_router", ["redis"], indirect=True)
def test_hints_hold_no_text_and_nothing_depends_on_them(start_router, redis, http_engine):
    first, second = start_router(), start_router()
    first.add((engine := http_engine()).url, capacity=1)
    first.ok("PUT", f"/models/{MODEL}", {"parameters": {"routing_key_override": True}})
    heard = []
    with redis.client.pubsub(ignore_subscribe_messages=True) as subscription:
        subscription.subscribe("corral:hints:0")
        assert first.chat(messages=story(1), headers={"X-SMG-Routing-Key": "secret-key"}).ok
        hear(second, first)
        while message := subscription.get_message(timeout=0.1) or subscription.get_message():
            heard.append(message["data"])
    assert heard
    assert not any(b"secret" in data for data in heard)

    # Repeated, out of order, cut short, and from another version.
    for data in (*heard, *reversed(heard), *(data[:-3] for data in heard), b"", b"\x93\x63\x01\x02"):
        redis.client.publish("corral:hints:0", data)
    assert second.chat().ok

    engine.gate.clear()
    stream = first.open_stream()
    hear(second, first)
    redis.stop()
    engine.gate.set()
    assert stream.finish().error is None
    # It last heard that the worker was full.
    assert second.chat().ok
    wait_for(lambda: not metric(second, "corral_router_peers"))
    redis.start()
    wait_for(lambda: metric(second, "corral_router_peers") == 1)
