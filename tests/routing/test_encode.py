"""Requests with images, split over scripted encode, prefill and decode workers."""

import socket
from collections import Counter
from functools import partial
from pathlib import Path

import grpc
import pytest

from corral_common.shm import shm_namespace_id
from tests.prompts.vision import part, saved, user
from tests.support.corral import MODEL, NO_PROBES, content, error
from tests.support.grpc_engine import ANSWER, GrpcEngine
from tests.support.pictures import about, picture
from tests.support.waiting import wait_for

COLOURS = [(red, 0, 0) for red in range(12)]


@pytest.fixture
def add(add_leg, tiny_vision_model, cleanup):
    def make(kind, started):
        engine = GrpcEngine(tiny_vision_model, kind=kind)
        cleanup.callback(engine.close)
        return engine

    return partial(add_leg, make=make, supports_vision=True, context_length=2048)


def pixels_of(request):
    return [item.encoder_input.WhichOneof("payload") for item in request.mm_inputs.items]


def hashes_of(engine):
    return {request.mm_inputs.items[0].content_hash for request in engine.encoded}


def test_each_image_goes_to_its_own_encoder_and_only_there(corral, add):
    encoders = {port: add("encode", spec={"bootstrap_port": port}) for port in (7001, 7002)}
    prefill, decode = add("prefill"), add("decode")
    assert content(corral.chat()) == ANSWER
    assert [engine.encoded for engine in encoders.values()] == [[], []]
    for colours in (COLOURS, COLOURS[::-1]):
        assert content(corral.chat(messages=about(*colours))) == ANSWER
    first, second = map(hashes_of, encoders.values())
    assert len(first) + len(second) == len(first | second) == 12
    request = prefill.requests[-1]
    assert pixels_of(request) == pixels_of(decode.requests[-1]) == [None] * 12
    assert request.mm_inputs == decode.requests[-1].mm_inputs
    assert not decode.requests[-1].HasField("encode_bootstrap_info")
    for item, room in zip(request.mm_inputs.items, request.encode_bootstrap_info.items, strict=True):
        [sent] = [r for r in encoders[room.bootstrap_port].encoded if r.items[0].bootstrap_room == room.bootstrap_room]
        assert (sent.mm_inputs.items[0].content_hash, pixels_of(sent)) == (item.content_hash, ["inline"])
        assert sent.request_id == f"{request.request_id}-image{room.item_index}"
    assert sum(corral.worker(engine.id)["requests_total"] for engine in encoders.values()) == 24
    assert corral.get("/workers")["stats"]["encode_count"] == 2


def test_each_role_has_its_own_policy_and_each_choice_its_own_rooms(corral, add):
    encoders, prefill, _ = [add("encode"), add("encode")], add("prefill"), add("decode")
    assert corral.get(f"/models/{MODEL}")["policy"]["encode"] == "consistent_hashing"
    corral.ok("PUT", f"/models/{MODEL}", {"policy": {"encode": "round_robin"}})
    assert len(corral.chat(messages=about("red"), n=4).json()["choices"]) == 4
    assert [len(engine.encoded) for engine in encoders] == [2, 2]
    assert len({request.encode_bootstrap_info.items[0].bootstrap_room for request in prefill.requests}) == 4


def test_without_an_encoder_a_prefill_worker_with_a_tower_takes_the_pixels(corral, add):
    encoder, blind, _ = add("encode"), add("prefill", launch={"language_only": True}), add("decode")
    corral.finish(corral.drain(encoder.id))
    reason = "no encode worker is ready (1 drained), which its prefill workers need"
    assert reason in corral.request("GET", "/readiness").json()["reason"]
    assert reason in error(corral.chat(messages=about("red")), 503)["message"]
    assert content(corral.chat()) == ANSWER
    seeing = add("prefill")
    assert corral.get("/readiness")["status"] == "ready"
    for _ in range(3):
        assert content(corral.chat(messages=about("red"))) == ANSWER
    assert [pixels_of(request) for request in seeing.requests] == [["inline"]] * 3
    assert len(blind.requests) == 1


def test_a_failing_encoder_is_passed_over_and_its_circuit_opens(corral, add):
    broken, spare = add("encode", refusal=grpc.StatusCode.INTERNAL), add("encode", spec={"priority": 1})
    prefill, decode = add("prefill"), add("decode")
    for colour in COLOURS[:7]:
        assert content(corral.chat(messages=about(colour))) == ANSWER
    assert (len(broken.encoded), len(spare.encoded)) == (5, 7)
    assert [corral.worker(e.id)["circuit"] for e in (broken, prefill, decode)] == ["open", "closed", "closed"]
    wait_for(lambda: not prefill.running and not decode.running)


def test_a_request_with_several_images_is_one_trial_of_an_encoder(start_corral, add):
    corral = start_corral("--cb-failure-threshold", 1, "--cb-timeout-duration-secs", 0.01, folder="touchy")
    encoder = add("encode", to=corral, refusal=grpc.StatusCode.INTERNAL)
    add("prefill", to=corral, launch={"language_only": True})
    add("decode", to=corral)
    assert not corral.chat(messages=about("red")).ok
    encoder.refusal = None
    corral.wait_worker(encoder.id, circuit="half_open")
    assert content(corral.chat(messages=about("red", "blue"), n=2)) == ANSWER
    assert corral.worker(encoder.id)["circuit"] == "closed"


def test_an_encoder_is_in_use_until_prefill_has_its_embedding(corral, add, in_background):
    encoder, prefill, _ = add("encode"), add("prefill", gate_after=0), add("decode")
    prefill.gate.clear()
    asking = in_background(corral.chat, messages=about("red", "blue"))
    wait_for(lambda: len(encoder.encoded) == 2)
    drain = corral.drain(encoder.id)
    wait_for(lambda: "2 requests in flight" in str(corral.job(drain)))
    prefill.gate.set()
    corral.finish(drain)
    assert content(asking.result()) == ANSWER


def test_an_encoder_that_is_drained_while_an_image_is_fetched_gets_nothing(
    start_corral, add, http_engine, in_background, cleanup
):
    corral = start_corral("--allow-private-image-urls", folder="fetching")
    # With an HTTP worker in the model, workers are selected before the images are fetched.
    corral.add(http_engine().url, priority=1)
    drained, spare = add("encode", to=corral), add("encode", to=corral, spec={"priority": 1})
    add("prefill", to=corral)
    add("decode", to=corral)
    site = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    asking = in_background(corral.chat, messages=[user(part(f"http://127.0.0.1:{site.getsockname()[1]}/"))])
    fetch = cleanup.enter_context(site.accept()[0])
    corral.finish(corral.drain(drained.id))
    file = saved(picture("red"))
    fetch.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(file), file))
    assert content(asking.result()) == ANSWER
    assert (len(drained.encoded), len(spare.encoded)) == (0, 1)


def test_shared_memory_goes_only_to_workers_that_share_it_and_a_cancel_leaves_no_file(start_corral, add):
    corral = start_corral("--multimodal-tensor-transport", "auto", *NO_PROBES, folder="shared")
    encoder = add("encode", to=corral, shm_namespace=shm_namespace_id())
    prefill, _ = add("prefill", to=corral, shm_namespace="elsewhere:1", gate_after=0), add("decode", to=corral)
    prefill.gate.clear()
    messages = about("red", size=(200, 200))
    with corral.unanswered_chat(messages=messages):
        [sent] = wait_for(lambda: encoder.encoded)
        file = Path("/dev/shm") / sent.mm_inputs.items[0].encoder_input.shm.name
        assert file.is_file()
    wait_for(lambda: not file.exists() and encoder.aborted == [sent.request_id])
    prefill.gate.set()
    corral.finish(corral.drain(encoder.id))
    assert content(corral.chat(messages=messages)) == ANSWER
    assert pixels_of(prefill.requests[-1]) == ["inline"]


def test_a_flood_of_image_requests_is_answered_or_refused(start_corral, add, in_background):
    corral = start_corral("--max-image-requests", 4, "--queue-size", 20, *NO_PROBES, folder="small")
    _, prefill, decode = add("encode", to=corral), add("prefill", to=corral, gate_after=0), add("decode", to=corral)
    prefill.gate.clear()
    asking = [in_background(corral.chat, messages=about("red")) for _ in range(200)]
    wait_for(lambda: sum(future.done() for future in asking) == 176 and prefill.running == 4)
    prefill.gate.set()
    answers = [future.result() for future in asking]
    assert Counter(answer.status_code for answer in answers) == {200: 24, 429: 176}
    refused = next(answer for answer in answers if not answer.ok)
    assert "limit of 4 requests with images" in error(refused, 429)["message"]
    assert refused.headers["retry-after"] == "1"
    wait_for(lambda: corral.worker(decode.id)["load"] == 0)


def test_a_message_past_the_grpc_limit_says_which_setting_to_raise(start_corral, add):
    corral = start_corral("--grpc-max-message-mb", 1, folder="tight")
    add("regular", to=corral, context_length=9000)
    refused = error(corral.chat(messages=about(*COLOURS, size=(200, 200))), 400)
    assert "--grpc-max-message-mb" in refused["message"]
    assert error(corral.chat(messages=about("red", size=(200, 200)), n=8), 400)["param"] == "n"
    unread = [{"role": "user", "content": "Look", "images": ["AAAA"]}]
    assert error(corral.chat(messages=unread), 400)["param"] == "messages[0].images"


@pytest.mark.parametrize(("device", "cap", "tiles"), [("cuda", None, 17), ("cpu", None, 1), ("cpu", 5, 5)])
def test_the_tiles_of_an_image_are_capped_by_model_and_on_a_cpu(corral, add, device, cap, tiles):
    worker = add("regular", launch={"device": device})
    corral.ok("PUT", f"/models/{MODEL}", {"max_image_tiles": cap})
    assert content(corral.chat(messages=about("red", size=(200, 200)))) == ANSWER
    assert worker.requests[0].mm_inputs.items[0].encoder_input.shape[0] == tiles
