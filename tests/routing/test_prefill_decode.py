"""Requests split over scripted gRPC prefill and decode workers."""

import json

import grpc
import pytest

from tests.support.corral import FAST_PROBES, HELLO, MODEL, content, error, routed_to
from tests.support.grpc_engine import ANSWER
from tests.support.waiting import wait_for

each_engine = pytest.mark.parametrize("kind", ["tokenspeed", "sglang", "vllm"])


def room_of(request):
    room = getattr(request, "kv_bootstrap_info", None) or request.disaggregated_params
    return room.bootstrap_host, room.bootstrap_port, room.bootstrap_room


def wait_idle(corral, *engines):
    wait_for(lambda: not any(e.running or corral.worker(e.id)["load"] for e in engines))


@each_engine
def test_every_generating_route_is_split_and_answered_by_decode(corral, add_pair, kind):
    pair = add_pair(kind)
    chat = corral.chat()
    assert (content(chat), routed_to(chat)) == (ANSWER, pair.decode.url)
    assert chat.json()["usage"]["prompt_tokens_details"] == {"cached_tokens": 3}
    assert corral.open_stream().finish().text == ANSWER
    asked = {"model": MODEL, "max_tokens": 99}
    assert corral.ok("POST", "/v1/completions", asked | {"prompt": "Hi"})["choices"][0]["text"] == ANSWER
    assert corral.ok("POST", "/v1/messages", asked | {"messages": HELLO})["content"][0]["text"] == ANSWER
    assert corral.ok("POST", "/generate", {"text": "Hi"})["text"] == ANSWER
    assert corral.ok("POST", "/v1/tokenize", {"prompt": "Hi"})["count"] > 0
    refused = error(corral.request("POST", "/v1/embeddings", {"model": MODEL, "input": "Hi"}), 400)
    assert refused["code"] == "unsupported_route"
    assert [corral.worker(engine.id)["requests_total"] for engine in vars(pair).values()] == [5, 5]
    assert [seen["request_id"] for seen in pair.prefill.seen] == [seen["request_id"] for seen in pair.decode.seen]
    wait_idle(corral, pair.prefill, pair.decode)
    assert pair.prefill.aborted == pair.decode.aborted == []


@pytest.mark.parametrize(("kind", "bits"), [("tokenspeed", 63), ("sglang", 31)])
def test_each_choice_has_a_room_of_its_own_on_the_chosen_rank(corral, add_pair, kind, bits):
    pair = add_pair(kind, dp_size=4)
    for _ in range(2):
        assert [choice["message"]["content"] for choice in corral.chat(n=3).json()["choices"]] == [ANSWER] * 3
    sent = [{request.request_id: room_of(request) for request in leg.requests} for leg in vars(pair).values()]
    assert sent[0] == sent[1]
    assert len(set(sent[0].values())) == 6
    for request in pair.prefill.requests:
        host, port, number = room_of(request)
        assert (host, port, number % 4) == ("127.0.0.1", 7001, request.data_parallel_rank)
        assert 0 < number < 1 << bits


def test_the_prompts_logprobs_come_from_prefill(corral, add_pair):
    add_pair("sglang")
    asked = {"model": MODEL, "prompt": [5, 6, 7], "echo": True, "logprobs": 0, "max_tokens": 1}
    assert len(corral.ok("POST", "/v1/completions", asked)["choices"][0]["logprobs"]["tokens"]) == 4


def test_nixl_prefills_one_token_and_its_parameters_go_to_decode(corral, add_pair):
    pair = add_pair("vllm")
    assert content(corral.chat(max_tokens=99, min_tokens=2, stop_token_ids=[250])) == ANSWER
    first, second = pair.prefill.seen[0], pair.decode.seen[0]
    assert {"max_tokens": 1, "min_tokens": 0, "ignore_eos": True, "stream": False}.items() <= first.items()
    assert (second["max_tokens"], second["min_tokens"], second["ignore_eos"]) == (99, 2, False)
    told = [json.loads(leg.requests[0].kv_transfer_params_json) for leg in vars(pair).values()]
    assert told == [{"do_remote_decode": True, "do_remote_prefill": False}, {"remote_request_id": first["request_id"]}]
    pair.prefill.role = "regular"
    assert "gave no kv_transfer_params" in error(corral.chat(), 502)["message"]


def test_mooncakes_decode_is_told_where_prefill_is(corral, add_pair):
    pair = add_pair("vllm", launch={"kv_connector": "MooncakeConnector", "kv_engine_id": "p"}, dp_size=2)
    assert content(corral.chat()) == ANSWER
    first, second = (json.loads(leg.requests[0].kv_transfer_params_json) for leg in vars(pair).values())
    assert second == {
        "do_remote_decode": False,
        "do_remote_prefill": True,
        "transfer_id": first["transfer_id"],
        "remote_engine_id": f"p_dp{pair.prefill.seen[0]['rank']}",
        "remote_bootstrap_addr": "http://127.0.0.1:7001",
    }


@each_engine
@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_failed_leg_ends_the_other_and_a_fresh_plan_avoids_it(corral, add_pair, add_leg, kind, role):
    pair = add_pair(kind)
    broken, other = (pair.prefill, pair.decode) if role == "prefill" else (pair.decode, pair.prefill)
    broken.refusal = grpc.StatusCode.INTERNAL
    assert error(corral.chat(), 500)["message"] == "scripted refusal"
    wait_idle(corral, broken, other)
    broken.stop()
    assert f"The {role} worker failed" in error(corral.chat(), 502)["message"]
    spare = add_leg(role, kind, launch=broken.launch, spec={"priority": 1})
    for _ in range(3):
        assert content(corral.chat()) == ANSWER
    assert len(spare.requests) == 3
    assert [corral.worker(engine.id)["circuit"] for engine in (broken, other)] == ["open", "closed"]
    wait_idle(corral, spare, other)


def test_a_failed_transfer_counts_against_the_peer_that_it_names(corral, add_pair):
    pair = add_pair()

    def give_up(call, room):
        call.context.abort(grpc.StatusCode.ABORTED, "cannot reach 127.0.0.1:7001")

    pair.decode._meet = give_up
    pair.prefill._meet = lambda call, room: None
    for _ in range(5):
        assert error(corral.chat(), 502)["code"] == "transfer_failed"
    assert [corral.worker(engine.id)["circuit"] for engine in vars(pair).values()] == ["open", "closed"]
    assert "cannot reach" in corral.worker(pair.prefill.id)["last_error"]


def test_a_decode_that_cannot_fetch_is_passed_over_and_prefill_is_not_blamed(corral, add_pair, add_leg):
    pair, spare = add_pair(), add_leg("decode", spec={"priority": 1})
    pair.decode._meet = lambda call, room: call.context.abort(grpc.StatusCode.ABORTED, "127.0.0.1:7001 is odd")
    pair.prefill._meet = spare._meet = lambda call, room: None
    assert {routed_to(corral.chat()) for _ in range(6)} == {spare.url}
    assert [corral.worker(engine.id)["circuit"] for engine in vars(pair).values()] == ["closed", "open"]


def test_a_regular_worker_that_aborts_is_at_fault_itself(corral, add_leg):
    broken, spare = add_leg("regular", refusal=grpc.StatusCode.ABORTED), add_leg("regular", spec={"priority": 1})
    assert {routed_to(corral.chat()) for _ in range(6)} == {spare.url}
    assert len(broken.requests) == 5


def test_a_hung_leg_ends_the_request_once_its_worker_is_seen_to_be_down(start_corral, add_pair, in_background):
    corral = start_corral(*FAST_PROBES, folder="probed")
    pair = add_pair(to=corral)
    pair.prefill.gate_after = 0
    pair.prefill.gate.clear()
    asking = in_background(corral.chat)
    wait_for(lambda: pair.prefill.running)
    pair.prefill.healthy = False
    assert "no prefill worker is ready" in error(asking.result(), 503)["message"]
    wait_idle(corral, pair.prefill, pair.decode)


@each_engine
def test_prefill_is_drained_only_once_decode_has_its_pages(corral, add_pair, in_background, kind):
    pair = add_pair(kind)
    pair.decode.gate_after = 0
    pair.decode.gate.clear()
    opening = in_background(corral.open_stream)
    wait_for(lambda: pair.decode.running and pair.prefill.requests and not pair.prefill.running)
    drains = [corral.drain(engine.id) for engine in vars(pair).values()]
    wait_for(lambda: "1 request in flight" in str(corral.job(drains[0])))
    pair.decode.gate_after = 2
    corral.finish(drains[0])
    assert corral.worker(pair.decode.id)["status"] == "draining"
    pair.decode.gate.set()
    assert opening.result().finish().text == ANSWER
    corral.finish(drains[1])


def test_a_client_that_leaves_aborts_every_leg_of_every_choice(corral, add_pair):
    pair = add_pair()
    pair.prefill.gate_after = 0
    pair.prefill.gate.clear()
    with corral.unanswered_chat(n=2):
        wait_for(lambda: pair.prefill.running == 2 and len(pair.decode.requests) == 2)
    wait_for(lambda: len(pair.prefill.aborted) == len(pair.decode.aborted) == 2)
    wait_idle(corral, pair.prefill, pair.decode)


def test_only_workers_that_can_hand_over_to_each_other_are_paired(corral, add_leg, add_pair):
    ours = add_leg("prefill", version="corral-1", launch={"disaggregation_transfer_backend": "mooncake"})
    theirs = add_leg("decode", launch={"disaggregation_transfer_backend": "mooncake"})
    add_leg("decode", "mlx")
    other_model = add_leg("decode", "sglang", model="other")
    reason = corral.get(f"/models/{MODEL}")["reason"]
    assert "with Corral's mooncake transfer, it has no decode worker" in reason
    assert "with mooncake, it has no prefill worker" in reason
    assert "on mlx over grpc, Corral cannot split" in reason
    assert reason in error(corral.chat(), 503)["message"]
    assert corral.request("GET", "/readiness").status_code == 503
    assert corral.model_names() == []
    whole = add_pair("vllm")
    assert {routed_to(corral.chat()) for _ in range(3)} == {whole.decode.url}
    assert corral.get("/readiness")["status"] == "ready"
    assert ours.requests == theirs.requests == other_model.requests == []


def test_regular_workers_and_a_team_share_a_model(corral, add_pair, add_leg):
    pair, single = add_pair(), add_leg("regular", "sglang")
    assert sorted(routed_to(corral.chat()) for _ in range(4)) == sorted([pair.decode.url, single.url] * 2)
    for _ in range(2):
        assert corral.request("POST", "/v1/embeddings", {"model": MODEL, "input": "Hi"}).ok


def test_the_engines_own_role_and_bootstrap_port_are_heeded(corral, add_leg, grpc_engine):
    launch = {"disaggregation_mode": "prefill", "disaggregation_bootstrap_port": 7002}
    prefill, _ = add_leg("prefill", launch=launch), add_leg("decode")
    assert content(corral.chat()) == ANSWER
    assert room_of(prefill.requests[0])[1] == corral.worker(prefill.id)["bootstrap_port"] == 7002
    mistaken = grpc_engine()
    mistaken.launch = launch
    failed = corral.finish(corral.post_worker(mistaken.url), "failed")
    assert failed["error_code"] == "role_mismatch"
