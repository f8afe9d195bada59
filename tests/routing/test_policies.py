from collections import Counter

from corral.domain.policies import POLICY_NAMES
from corral.routing.policies import POLICIES
from tests.support.corral import MODEL, NO_PROBES, routed_to


def test_every_policy_name_has_a_policy():
    assert set(POLICIES) == set(POLICY_NAMES)


def test_round_robin_takes_turns_whatever_the_load(start_corral, http_engine):
    corral, engines = start_corral("--policy", "round_robin"), [http_engine() for _ in range(3)]
    for engine in engines:
        corral.add(engine.url)
    engines[0].gate.clear()
    streams = [corral.open_stream() for _ in range(6)]
    assert [stream.worker_url for stream in streams] == [engine.url for engine in engines] * 2


def test_least_load_avoids_the_busy_worker_and_shares_among_idle_ones(corral, http_engine):
    busy, *idle = [http_engine() for _ in range(3)]
    corral.add(busy.url)
    busy.gate.clear()
    stream = corral.open_stream()
    for engine in idle:
        corral.add(engine.url)
    assert Counter(routed_to(corral.chat()) for _ in range(6)) == {engine.url: 3 for engine in idle}
    stream.response.close()


def test_cost_weighs_load(corral, http_engine):
    cheap, dear = http_engine(), http_engine()
    for engine, cost in [(cheap, 1), (dear, 3)]:
        corral.add(engine.url, cost=cost)
        engine.gate.clear()
    streams = [corral.open_stream() for _ in range(8)]
    assert Counter(stream.worker_url for stream in streams) == {cheap.url: 6, dear.url: 2}


def test_a_lower_priority_gets_only_what_the_higher_cannot_take(start_corral, http_engine):
    corral, main, spare = start_corral(*NO_PROBES), http_engine(), http_engine()
    corral.add(spare.url, priority=10)
    corral.add(main.url)
    assert {routed_to(corral.chat()) for _ in range(4)} == {main.url}
    main.stop()
    assert routed_to(corral.chat()) == spare.url


def test_consistent_hashing_moves_only_the_keys_of_a_worker_that_leaves(start_corral, http_engine):
    corral = start_corral()
    ids = {engine.url: corral.add(engine.url) for engine in [http_engine() for _ in range(3)]}
    corral.ok("PUT", f"/models/{MODEL}", {"policy": "consistent_hashing"})

    def placement(router):
        return [routed_to(router.chat(headers={"X-SMG-Routing-Key": f"user-{n}"})) for n in range(60)]

    before = placement(corral)
    assert set(before) == set(ids)
    assert placement(start_corral()) == before
    corral.drain(ids[before[0]])
    assert [old != new for old, new in zip(before, placement(corral), strict=True)] == [
        url == before[0] for url in before
    ]
