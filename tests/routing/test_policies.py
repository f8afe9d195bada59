import json
import queue
from collections import Counter
from contextlib import ExitStack
from itertools import count

import pytest

from corral.domain.policies import POLICY_NAMES
from corral.routing.policies import POLICIES
from tests.support.corral import MODEL, NO_PROBES, error, routed_to
from tests.support.http_engine import answering
from tests.support.processes import WorkerProcess, run_corral
from tests.support.waiting import wait_for


def test_every_policy_name_has_a_policy():
    assert set(POLICIES) == set(POLICY_NAMES)


def test_round_robin_takes_turns_whatever_the_load(start_corral, http_engine):
    corral, engines = start_corral("--policy", "round_robin"), [http_engine() for _ in range(3)]
    for engine in engines:
        corral.add(engine.url)
    engines[0].gate.clear()
    streams = [corral.open_stream() for _ in range(6)]
    assert [stream.worker_url for stream in streams] == [engine.url for engine in engines] * 2


def test_the_default_avoids_the_busy_worker_and_shares_among_idle_ones(corral, http_engine):
    busy, *idle = [http_engine() for _ in range(3)]
    corral.add(busy.url)
    busy.gate.clear()
    stream = corral.open_stream()
    for engine in idle:
        corral.add(engine.url)
    assert Counter(routed_to(corral.chat()) for _ in range(6)) == {engine.url: 3 for engine in idle}
    stream.response.close()


def test_cost_weighs_load(start_corral, http_engine):
    corral = start_corral("--policy", "least_load")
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


def story(name, turns=1):
    return [{"role": "user", "content": f"{name} " * (300 // (len(name) + 1))}] + [
        {"role": "user", "content": "on"}
    ] * turns


def test_policies_and_parameters_are_set_live_and_bad_ones_are_refused(corral, http_engine):
    for _ in range(2):
        corral.add(http_engine().url)
    path, keyed = f"/models/{MODEL}", {"X-SMG-Routing-Key": "k"}
    assert corral.get(path)["policy"] == {"regular": "cache_and_load"}
    for parameters, workers in [({}, 2), ({"regular": {"routing_key_override": True}}, 1)]:
        corral.ok("PUT", path, {"policy": "round_robin", "parameters": parameters})
        assert len({routed_to(corral.chat(headers=keyed)) for _ in range(4)}) == workers
    assert "routing_key_override" in corral.cli("export").stdout
    for settings, said in [
        ({"policy": "fastest"}, ", ".join(sorted(POLICY_NAMES))),
        ({"parameters": {"cache_treshold": 1}}, "Valid ones: uncached_weight, "),
        ({"parameters": {"prefill": {"cache_threshold": 2}}}, "<= 1"),
        ({"parameters": {"assignment_mode": "any"}}, "min_load, random"),
    ]:
        assert said in error(corral.request("PUT", path, settings), 400)["message"]
    assert "min_load" in run_corral("serve", "--assignment-mode", "any").stderr


def test_a_conversation_stays_on_its_worker_until_any_router_flushes_the_cache(start_corral, any_engine):
    corral, other = start_corral(), start_corral("--only", "api")
    for engine in [any_engine() for _ in range(3)]:
        engine.dp_size, engine.routes = 1, {"/flush_cache": answering(200)}
        corral.add(engine.url)
    homes = {name: routed_to(corral.chat(messages=story(name))) for name in ("ann", "bob", "cy")}
    assert len(set(homes.values())) == 3
    for turns in (2, 3):
        assert {name: routed_to(corral.chat(messages=story(name, turns))) for name in ("cy", "ann", "bob")} == homes
    other.ok("POST", "/flush_cache")
    wait_for(lambda: corral.get("/workers") and routed_to(corral.chat(messages=story("bob"))) != homes["bob"])


def test_a_miss_shows_that_the_engine_has_lost_all_that_is_older(corral, http_engine):
    engines = [http_engine() for _ in range(2)]
    first, second = ([{"role": "user", "content": word * 2000}] for word in ("a ", "b "))
    corral.add(engines[0].url)
    for messages in (first, second):
        corral.chat(messages=messages)
    corral.add(engines[1].url)
    engines[0].on_chat(answering(200, '{"usage": {"prompt_tokens_details": {"cached_tokens": 0}}}'))
    assert [routed_to(corral.chat(messages=messages)) for messages in (second, first)] == [e.url for e in engines]


def test_engine_reported_load_covers_other_routers_requests(start_corral, http_engine):
    corral, (busy, idle) = start_corral("--load-monitor-interval", 0.05), [http_engine("vllm") for _ in range(2)]
    busy.routes["/metrics"] = answering(200, "vllm:num_requests_running 5\nvllm:num_requests_waiting 9\n")
    for engine in (busy, idle):
        corral.add(engine.url)
    wait_for(lambda: sum(probe.path == "/metrics" for probe in busy.probes) > 1)
    assert {routed_to(corral.chat()) for _ in range(4)} == {idle.url}


def holder_of(corral, prompt):
    return routed_to(corral.request("POST", "/v1/completions", {"model": MODEL, "prompt": prompt, "max_tokens": 1}))


def test_kv_events_place_requests_and_a_gap_in_them_drops_what_they_told(corral, grpc_engine):
    plain, telling = grpc_engine(), grpc_engine()
    plain.dp_size = telling.dp_size = 1
    telling.kv_events, numbers = queue.Queue(), count(1)
    for engine in (plain, telling):
        corral.add(engine.url)
    prompts = [[first] * 65 for first in range(10, 200)]
    stored = [{"stored": {"blocks": [{"block_hash": ids[0], "token_ids": ids[:64]}]}} for ids in prompts]
    telling.kv_events.put({"sequence_number": next(numbers), "events": stored})
    telling.kv_events.put({"sequence_number": 1, "load": {"load_only": True}})

    def holders():
        return {holder_of(corral, prompts.pop()) for _ in range(3)}

    wait_for(lambda: holders() == {telling.url})
    assert telling.subscriptions == 1
    telling.kv_events.put({"sequence_number": next(numbers) + 1})
    wait_for(lambda: telling.subscriptions == 2)
    assert holders() == {plain.url, telling.url}


@pytest.mark.timeout(300)
def test_a_new_router_learns_what_real_workers_have_cached(start_corral, tiny_model, cleanup):
    corral = start_corral("--policy", "round_robin")
    workers = [WorkerProcess(tiny_model, "--served-model-name", MODEL) for _ in range(2)]
    for worker in workers:
        cleanup.callback(worker.kill)
        corral.add(worker.url)
    homes = {first: holder_of(corral, [first] * 70) for first in range(10, 50)}
    corral.ok("PUT", f"/models/{MODEL}", {"policy": "cache_and_load"})
    for worker in workers:
        # Ties take turns, so only the events can send two new prompts running to one worker.
        own = [first for first, url in homes.items() if url == worker.url]
        wait_for(lambda own=own, url=worker.url: all(holder_of(corral, [own.pop()] * 70) == url for _ in range(3)))


def test_the_default_counts_the_prompt_tokens_that_have_had_no_first_token(corral, grpc_engine):
    engines = [grpc_engine() for _ in range(2)]
    for engine in engines:
        engine.dp_size, engine.context_length, engine.gate_after = 1, 1_000_000, 0
        engine.gate.clear()
        corral.add(engine.url)
    with ExitStack() as clients:
        for sent, size in enumerate([400_000, 10, 10, 10, 10], 1):
            clients.enter_context(corral.unanswered_chat(messages=[{"role": "user", "content": str(sent) * size}]))
            wait_for(lambda sent=sent: sum(engine.running for engine in engines) == sent)
        assert sorted(engine.running for engine in engines) == [1, 4]


def test_a_worker_that_refuses_rests_and_is_not_taken_to_have_the_prompt(corral, http_engine):
    refusing, other = http_engine(), http_engine()
    for engine in (refusing, other):
        corral.add(engine.url)
    refusing.on_chat(answering(503))
    # More than the retry budget allows, if each tried the idle worker first.
    assert {routed_to(corral.chat(messages=story(f"u{number}"))) for number in range(150)} == {other.url}
    assert len(refusing.requests) < 75
    refusing.routes.clear()
    wait_for(lambda: routed_to(corral.chat()) == refusing.url)
    assert {routed_to(corral.chat(messages=story("u0", turns))) for turns in (2, 3)} == {other.url}


def test_each_rank_of_an_http_worker_has_its_own_reported_load(start_corral, http_engine):
    corral, engine = start_corral("--load-monitor-interval", 0.05), http_engine("sglang")
    gauges = 'sglang:num_running_reqs{dp_rank="0"} 0\nsglang:num_running_reqs{dp_rank="1",tp_rank="0"} 5\n'
    engine.routes["/metrics"] = answering(200, gauges)
    corral.add(engine.url)
    wait_for(lambda: sum(probe.path == "/metrics" for probe in engine.probes) > 1)
    assert all(corral.chat().ok for _ in range(4))
    assert {json.loads(request.body)["data_parallel_rank"] for request in engine.requests} == {0}
    assert [load["num_running_reqs"] for load in corral.get("/get_loads")["loads"]] == [0, 5]


def test_a_long_prompt_passes_over_workers_that_it_does_not_fit(corral, grpc_engine):
    small, large = grpc_engine(), grpc_engine()
    large.context_length = 8192
    corral.add(small.url)
    corral.add(large.url, priority=1)
    short, long, too_long = (corral.chat(messages=[{"role": "user", "content": "x" * n}]) for n in (1, 1000, 9000))
    assert (routed_to(short), routed_to(long)) == (small.url, large.url)
    assert "is 8192 tokens" in error(too_long, 400)["message"]
