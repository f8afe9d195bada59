"""Workers that split a request give what one worker gives."""

import asyncio
import io
import json
import zipfile
from dataclasses import replace
from itertools import permutations
from pathlib import Path

import pytest
from grpc import StatusCode
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import tokenspeed_scheduler_pb2 as pb

from tests.support.smg import Smg
from tests.support.tiny_vision_model import TILE_TOKENS
from tests.worker.images import closed, picture, with_images
from tests.worker.local import random_prompt
from tests.worker.process import read_all, refusal, request
from tests.worker.roles.group import answer

EOS = 2
TOKEN_BYTES = 2 * 2 * 2 * 16 * 4
STATE_BYTES = 64 * 4
SAMPLINGS = [
    {},
    {"stream": True},
    {"temperature": 1.5, "top_p": 0.9, "top_k": 30, "sampling_seed": 7},
    {"temperature": 1.5, "sampling_seed": 7, "n": 3, "stream": True},
    {"repetition_penalty": 1.8, "frequency_penalty": 1, "presence_penalty": 1, "max_new_tokens": 24},
    {"return_logprob": True, "top_logprobs_num": 3},
    {"regex": "[a-c]{3}-[0-9]", "temperature": 2, "sampling_seed": 1},
    {"max_new_tokens": 1},
    {"ignore_eos": False, "logit_bias": {str(EOS): 100}},
    {"ignore_eos": False, "logit_bias": {str(EOS): 100}, "min_new_tokens": 3, "no_stop_trim": True},
]


async def assert_same(responses, single, message):
    expected = answer(await single.start(message))
    for choice in expected:
        choice["logprobs"] = pytest.approx(choice["logprobs"], abs=1e-4)
    assert answer(responses) == expected


async def test_text_is_the_same_however_it_is_sampled(any_group, single):
    for fields in SAMPLINGS:
        message = request(random_prompt(21), **fields)
        await assert_same(await any_group.run(message), single, message)
    # One token, the edges of a page, and more than one step.
    for length in (1, 15, 16, 17, 32, 700):
        message = request(random_prompt(length), return_logprob=True)
        await assert_same(await any_group.run(message), single, message)


async def test_each_role_does_its_own_part_of_an_image_request(any_group, single):
    message = with_images(picture(3), picture(), return_logprob=True)
    await assert_same(await any_group.run(message), single, message)

    await any_group.until_idle()
    encodes = sorted(any_group.encode.records(message.request_id), key=lambda record: record.request_id)
    (prefill,), (decode,) = (worker.records(message.request_id) for worker in (any_group.prefill, any_group.decode))
    length, tile_bytes = len(message.tokenized.input_ids), TILE_TOKENS * STATE_BYTES
    assert {record.outcome for record in (*encodes, prefill, decode)} == {"completed"}
    assert [(r.role, r.images_encoded, r.bytes_sent) for r in encodes] == [
        ("encode", 1, n * tile_bytes) for n in (3, 1)
    ]
    assert (prefill.images_encoded, prefill.bytes_received) == (0, 4 * tile_bytes)
    assert (prefill.prompt_tokens, prefill.computed_prompt_tokens) == (length, length)
    assert (decode.role, decode.prompt_tokens, decode.computed_prompt_tokens) == ("decode", length, 0)
    assert prefill.bytes_sent == decode.bytes_received == length * TOKEN_BYTES + STATE_BYTES


async def test_prefill_takes_the_pixels_if_it_has_a_tower(group, single, shared):
    message = with_images(picture(2), text=(), return_logprob=True)
    await assert_same(await replace(group, encode=None).run(message), single, message)
    assert group.prefill.records(message.request_id)[0].images_encoded == 1

    (blind,) = await shared("mooncake prefill")
    legs = replace(group, prefill=blind, encode=None).split(message)
    assert "--language-only" in await refusal(blind.start(legs.prefill), StatusCode.INVALID_ARGUMENT)


async def test_the_legs_may_arrive_in_any_order(any_group, single):
    group = any_group
    for order in permutations(("encode", "prefill", "decode")):
        message = with_images(picture())
        legs, calls = group.split(message), {}
        for role in order:
            worker = getattr(group, role)
            calls[role] = worker.start(getattr(legs, role)) if role != "encode" else await worker.encode(*legs.encode)
            while not worker.records(message.request_id):
                await asyncio.sleep(0.01)  # between polls
        await assert_same(await calls["decode"], single, message)
        (last,) = await calls["prefill"]
        assert last.HasField("complete") and not last.complete.output_ids


async def test_the_prefix_cache_tells_images_apart_and_a_cached_image_frees_its_room(group, single):
    first, second, text = picture(4), picture(4), random_prompt(20)
    cached, outputs = [], []
    for pixels in (first, second, first):
        message = with_images(pixels, text=text, return_logprob=True)
        legs = group.split(message)
        await group.encode.encode(*legs.encode)
        (prefilled,), responses = await asyncio.gather(
            group.prefill.start(legs.prefill), group.decode.start(legs.decode)
        )
        await assert_same(responses, single, message)
        await group.until_idle()
        assert prefilled.complete.cached_tokens == responses[-1].complete.cached_tokens
        cached.append(prefilled.complete.cached_tokens)
        outputs.append(answer(responses)[0]["logprobs"])
    assert cached == [0, 0, 32]
    assert outputs[1] != pytest.approx(outputs[0], abs=1e-3) and outputs[2] == pytest.approx(outputs[0], abs=1e-4)
    (record,) = group.encode.records(message.request_id)
    assert (record.outcome, record.images_encoded, record.embedding_cache_hits) == ("completed", 0, 1)


async def test_one_embedding_can_be_in_several_rooms_at_once(any_group, single):
    pixels = picture()
    for _ in range(3):
        messages = [with_images(pixels, pixels) for _ in range(2)]
        for message, responses in zip(messages, await asyncio.gather(*map(any_group.run, messages)), strict=True):
            await assert_same(responses, single, message)
        await any_group.encode.until_idle()


async def test_requests_for_one_image_share_the_tower_which_blocks_nothing_else(single, gate):
    pixels = picture()
    messages = [with_images(pixels, request_id=f"together-{i}") for i in range(3)]
    with closed(gate):
        calls = [single.start(message) for message in messages]
        await single.until_holding(waiting=3, buffered_bytes=pixels.nbytes)
        assert (await single.health()).healthy
        assert (await single.complete(request())).completion_tokens == 8
        assert await single.abort("together-0")
        await refusal(calls[0], StatusCode.ABORTED)
    assert answer(await calls[1]) == answer(await calls[2])
    records = single.records("together-")
    assert sorted((r.images_encoded, r.embedding_cache_hits) for r in records) == [(0, 0), (0, 1), (1, 0)]

    await single.stub.FlushCache(common_pb2.FlushCacheRequest())
    await single.start(with_images(pixels, request_id="flushed"))
    assert single.records("flushed")[0].images_encoded == 1


async def test_many_rooms_get_through_a_small_decode_worker_in_any_order(group, single):
    """Together they need four times its cache and its buffer. Prefill starts with those it has no room for."""
    # Whatever the batch, these tokens lead by far more than any rounding; their logprobs still depend on the KV.
    fields = {"max_new_tokens": 60, "logit_bias": {"77": 100}, "return_logprob": True}
    messages = [request(random_prompt(280 + i), request_id=f"many-{i}", **fields) for i in range(24)]
    legs = [group.split(message) for message in messages]
    decodes = [group.decode.start(leg.decode) for leg in legs]
    await group.decode.until_holding(waiting=24)
    assert 0 < group.decode.holdings().buffered_bytes <= 2**20
    await asyncio.gather(*(group.prefill.start(leg.prefill) for leg in reversed(legs)))
    await asyncio.gather(*map(assert_same, await asyncio.gather(*decodes), [single] * 24, messages))
    assert {record.computed_prompt_tokens for record in group.decode.records("many-")} == {0}


async def test_every_role_describes_itself(group, single):
    workers = {"null": single, "encode": group.encode, "prefill": group.prefill, "decode": group.decode}
    namespace = f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}:{Path('/dev/shm').stat().st_dev}"
    weights = {}
    for mode, worker in workers.items():
        arguments = worker.info.server_args
        assert (arguments["disaggregation_mode"], arguments["disaggregation_transfer_backend"]) == (mode, "grpc")
        assert arguments["language_only"] == (mode == "decode")
        assert bool(worker.bootstrap_port) == (mode in ("encode", "prefill"))
        assert worker.info.scheduler_info["shm_namespace_id"] == namespace
        model = await worker.stub.GetModelInfo(pb.GetModelInfoRequest())
        assert (model.supports_vision, model.multimodal_encoder_dtype, model.model_type) == (
            True,
            "float32",
            "idefics3",
        )
        chunks = await read_all(worker.stub.GetTokenizer(common_pb2.GetTokenizerRequest()))
        names = zipfile.ZipFile(io.BytesIO(b"".join(chunk.data for chunk in chunks))).namelist()
        assert {"config.json", "preprocessor_config.json", "processor_config.json"} <= set(names)
        weights[mode] = (await worker.load()).memory.weight_gb
    assert min(weights.values()) > 0 and weights["encode"] + weights["decode"] == pytest.approx(weights["null"])


async def test_the_real_smg_can_be_the_router(group, single, vision, cleanup):
    prefill, decode, whole = (f"grpc://{m.process.address}" for m in (group.prefill, group.decode, single))
    split = Smg("--pd-disaggregation", "--prefill", prefill, group.prefill.bootstrap_port, "--decode", decode)
    cleanup.callback(split.kill)
    plain = Smg("--worker-urls", whole)
    cleanup.callback(plain.kill)
    body = {"model": str(vision), "messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": 8}
    answers = []
    for smg in (split, plain):
        smg.wait_models([str(vision)])
        whole = smg.request("POST", "/v1/chat/completions", body).json()
        stream = smg.request("POST", "/v1/chat/completions", body | {"stream": True})
        stream.encoding = "utf-8"
        events = [json.loads(event[6:]) for event in stream.text.split("\n\n") if event.startswith("data: {")]
        streamed = "".join(event["choices"][0]["delta"].get("content") or "" for event in events)
        answers.append((whole["choices"][0]["message"]["content"], streamed, whole["usage"]["completion_tokens"]))
    assert answers[0] == answers[1] and all(answers[0])
    assert [record.computed_prompt_tokens for record in group.decode.records("chatcmpl-")] == [0, 0]
