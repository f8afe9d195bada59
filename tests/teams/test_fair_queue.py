"""The queue's order, on a simulated clock."""

from collections import Counter

import pytest

from corral.domain.access import Caller
from corral.domain.routers import KeyDemand
from corral.routing.capacity_shares import own_slots
from corral.routing.fair_queue import FairQueue


def serve(queue, turns, now=0.0):
    """Each key's client sends again as soon as its request ends. An item is that request's real tokens."""
    served = Counter()
    for _ in range(turns):
        entry, _ = queue.next(now)
        queue.start(entry)
        entry.settle(entry.item)
        served[entry.caller.name] += entry.item
        queue.add(entry.item, entry.caller, entry.prompt_tokens, 0.0)
    return served


def test_keys_share_by_weight_in_tokens_whatever_was_estimated():
    queue = FairQueue()
    for _ in range(3):
        queue.add(1000, Caller("long", weight=1), 100, 0.0)
        queue.add(100, Caller("short", weight=3), 500, 0.0)
    served = serve(queue, 1000)
    assert 2.9 < served["short"] / served["long"] < 3.1


def test_an_idle_key_saves_up_nothing():
    queue = FairQueue()
    queue.add(100, Caller("busy"), 100, 0.0)
    serve(queue, 1000)
    queue.add(100, Caller("late"), 100, 0.0)
    assert min(serve(queue, 10).values()) >= 400


def test_lower_classes_wait_but_do_not_starve():
    queue = FairQueue()
    for name in ("batch", "standard", "interactive"):
        queue.add(1, Caller(name, priority=name), 1, 0.0)
    assert serve(queue, 100, now=1.0).keys() == {"interactive"}
    served = serve(queue, 120, now=10.0)
    assert served["interactive"] >= 95 and min(served["standard"], served["batch"]) >= 9


def test_a_raised_weight_leaves_no_debt():
    queue = FairQueue()
    queue.start(queue.add(100, Caller("raised", weight=0.01), 100, 0.0))
    for name in ("raised", "other"):
        queue.add(100, Caller(name), 100, 0.0)
    assert min(serve(queue, 20).values()) >= 900


@pytest.mark.parametrize(
    ("own", "others", "slots"),
    [
        ({"chat": ("interactive", 1, 6)}, {"nightly": ("batch", 9, 90)}, 6),
        ({"nightly": ("batch", 9, 90)}, {"chat": ("interactive", 1, 6)}, 2),
        ({"heavy": ("standard", 3, 8)}, {"light": ("standard", 1, 20)}, 6),
        ({"light": ("standard", 1, 20)}, {"heavy": ("standard", 3, 1)}, 7),
        ({"same": ("standard", 1, 30)}, {"same": ("standard", 1, 10)}, 6),
        ({}, {"other": ("standard", 1, 3)}, 5),
    ],
)
def test_routers_divide_a_capacity_as_one_queue_would(own, others, slots):
    own, others = ({key: KeyDemand(*one) for key, one in side.items()} for side in (own, others))
    assert own_slots(8, own, others) == pytest.approx(slots)
