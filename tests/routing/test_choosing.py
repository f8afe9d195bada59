"""What each policy chooses."""

import random
from collections import Counter

import pytest

from corral.domain.errors import InvalidRequest, Unavailable
from corral.domain.policies import POLICY_NAMES
from tests.routing.ranks import Placer, words

STORY = words("once upon a time ", 4000)


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)


@pytest.mark.parametrize("policy", POLICY_NAMES)
@pytest.mark.parametrize("size", [2, 40])
def test_only_candidates_are_chosen(policy, size):
    placer = Placer(policy, [1] * size)
    first = placer.place(STORY, key="k")
    placer.leave_out(first)
    assert first not in {placer.place(STORY, key="k") for _ in range(30)}


@pytest.mark.parametrize("policy", ["round_robin", "random", "consistent_hashing", "prefix_hash", "manual"])
def test_cost_makes_a_canary(policy):
    placer = Placer(policy, [1, 9])
    counts = Counter(placer.place(b"%d" % n, key=str(n)) for n in range(2000))
    assert 100 < counts[1] < 330


def test_passthrough_keeps_to_the_first():
    assert {Placer("passthrough").place() for _ in range(5)} == {0}


@pytest.mark.parametrize("size", [3, 1000])
def test_cache_and_load_follows_a_conversation_until_the_wait_costs_more_than_the_prefix_saves(size):
    placer = Placer("cache_and_load", [1] * size)
    holder = placer.place(STORY)
    assert placer.place(words("another ", 4000)) != holder or size > 3
    placer.queue(holder, 15_000)
    assert placer.place(STORY + words("and then ", 500)) == holder
    placer.queue(holder, 15_000)
    assert placer.place(STORY + words("and so ", 500)) != holder


def test_cache_and_load_weighs_queued_tokens_above_running_requests():
    placer = Placer("cache_and_load")
    placer.queue(0, 9000)
    placer.ranks[1].load.in_flight, placer.ranks[2].load.in_flight = 9, 8
    assert placer.place(STORY) == 2


def test_cache_and_load_keeps_clear_of_other_routers_traffic():
    placer = Placer("cache_and_load")
    placer.ranks[0].load.in_flight = placer.ranks[1].load.in_flight = 0
    placer.ranks[2].load.in_flight = 3
    for number in range(3):
        placer.report(number, num_running_reqs=1, num_waiting_reqs=2 * (number == 2))
    assert placer.place(STORY) == 2


def test_cache_aware_needs_a_long_match_and_spills_from_an_overloaded_holder():
    placer = Placer("cache_aware", balance_abs_threshold=4)
    holder = placer.place(STORY)
    placer.ranks[holder].load.in_flight = 5
    assert placer.place(STORY + b"more") == holder
    assert placer.place(STORY[:4000] + words("else ", 4000)) != holder
    placer.ranks[holder].load.in_flight = 9
    assert placer.place(STORY + b"more") != holder


def test_least_load_goes_by_reported_waits_and_else_by_requests():
    placer = Placer("least_load")
    placer.ranks[0].load.in_flight = placer.ranks[2].load.in_flight = 1
    assert placer.place() == 1
    placer.report(0, num_waiting_uncached_tokens=9000, gen_throughput=20_000)
    placer.report(1, num_waiting_reqs=2)
    placer.report(2, token_usage=0.9)
    assert placer.place() == 0


@pytest.mark.parametrize(
    ("metric", "chosen"), [("requests", {0, 1}), ("least_requests", {0}), ("expected_wait", {1, 2})]
)
def test_power_of_two_never_takes_the_worst(metric, chosen):
    placer = Placer("power_of_two", power_of_two_load_metric=metric)
    for number, rank in enumerate(placer.ranks):
        rank.load.in_flight = number
        placer.report(number, token_usage=0.9 - number / 4)
    assert {placer.place() for _ in range(40)} == chosen


def test_prefix_hash_reads_only_the_start_and_diverts_under_load():
    placer = Placer("prefix_hash", prefix_token_count=100)
    [home] = {placer.place(STORY[:400] + b"%d" % n) for n in range(20)}
    assert len({placer.place(b"%d" % n + STORY) for n in range(20)}) == 3
    placer.ranks[home].load.in_flight = 30
    [next_on_ring] = {placer.place(STORY) for _ in range(5)}
    assert next_on_ring != home


def test_consistent_hashing_heeds_the_target_header():
    placer = Placer("consistent_hashing")
    assert [placer.place(key="k", **{"x-smg-target-worker": str(n)}) for n in range(3)] == [0, 1, 2]
    placer.leave_out(1)
    for given, refusal in [("1", Unavailable), ("3", Unavailable), ("-1", InvalidRequest)]:
        with pytest.raises(refusal, match="X-SMG-Target-Worker"):
            placer.place(**{"x-smg-target-worker": given})


def test_manual_moves_a_key_only_while_its_worker_is_out():
    placer = Placer("manual")
    home = placer.place(key="k")
    placer.ranks[home].load.in_flight = 100
    assert placer.place(key="k") == home != placer.place()
    placer.leave_out(home)
    assert len({placer.place(key="k") for _ in range(9)}) == 1
    placer.leave_out()
    assert placer.place(key="k") == home


def test_manual_assigns_new_keys_by_its_mode_and_forgets_idle_ones():
    by_group = Placer("manual", assignment_mode="min_group")
    assert Counter(by_group.place(key=str(n // 2)) for n in range(18)) == {0: 6, 1: 6, 2: 6}
    forgetful = Placer("manual", assignment_mode="min_load", max_idle_secs=0, eviction_interval_secs=0)
    first = forgetful.place(key="k")
    forgetful.ranks[first].load.in_flight = 1
    assert forgetful.place(key="k") != first


def test_the_routing_key_override_pins_keys_under_any_policy():
    placer = Placer("round_robin", routing_key_override=True)
    assert [placer.place(key=key) for key in "ababc"] == [0, 1, 0, 1, 2]


def test_bucket_gives_each_worker_a_range_of_lengths_unless_one_is_far_ahead():
    placer = Placer("bucket", [1, 1], bucket_adjust_interval_secs=0)
    for tokens in [100] * 50 + [5000]:
        placer.place(words("a", tokens))
    assert [placer.place(words("a", tokens)) for tokens in (100, 5000, 100, 5000)] == [0, 1, 0, 1]
    uneven = Placer("bucket", [1, 1], bucket_adjust_interval_secs=1000)
    assert {uneven.place(words("a", 100)) for _ in range(4)} == {0, 1}


@pytest.mark.parametrize(("costs", "share"), [((100, 100), 1 / 2), ((0.01, 0.05), 1 / 6), ((1, 19), 1 / 20)])
def test_the_ring_goes_by_relative_cost(costs, share):
    placer = Placer("consistent_hashing", costs)
    assert sum(placer.place(key=f"user-{n}") for n in range(4000)) / 4000 == pytest.approx(share, rel=0.25)


def test_while_placements_cross_a_router_keeps_to_its_own_workers_unless_another_has_the_prefix():
    placer = Placer("cache_and_load", [1, 1])
    placer.ranks[0].is_anothers = True
    placer.queue(1, 500)
    assert placer.place(words("first ", 1000)) == 0
    placer.ranks[0].target.shared.crossed_share = 1.0
    assert placer.place(words("second ", 1000)) == 1
    assert placer.place(words("first ", 1100)) == 0
