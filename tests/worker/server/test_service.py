import asyncio
import hashlib
import io
import json
import math
import re
import zipfile

import pytest
import torch
from grpc import StatusCode
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import tokenspeed_scheduler_pb2 as pb
from tokenizers import Tokenizer

from tests.worker.local import reference, reference_tokens
from tests.worker.process import PROMPT, read_all, refusal, request

EOS = 2


@pytest.fixture(scope="module")
def expected(tiny):
    return reference_tokens(reference(tiny), list(PROMPT), 8)


async def test_unstreamed_is_one_complete(client, expected):
    (response,) = await read_all(client.stub.Generate(request(request_id="a")))
    complete = pb.GenerateComplete(output_ids=expected, finish_reason="length", prompt_tokens=5, completion_tokens=8)
    assert response == pb.GenerateResponse(request_id="a", complete=complete)


async def test_chunks_carry_deltas_and_a_running_count(client, expected):
    *chunks, last = await read_all(client.stub.Generate(request(stream=True)))
    tokens = []
    for response in chunks:
        tokens += response.chunk.token_ids
        assert (response.chunk.prompt_tokens, response.chunk.completion_tokens) == (5, len(tokens))
    assert tokens == expected
    assert (last.complete.finish_reason, last.complete.completion_tokens) == ("length", 8)
    assert last.complete.output_ids == chunks[-1].chunk.token_ids


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("keep", [False, True])
async def test_a_stop_token_is_counted_but_trimmed(client, expected, stream, keep):
    message = request(stream=stream, stop_token_ids=[expected[3]], no_stop_trim=keep)
    *chunks, last = await read_all(client.stub.Generate(message))
    complete = last.complete
    tokens = [token for c in chunks for token in c.chunk.token_ids] if stream else complete.output_ids
    assert tokens == expected[: 4 if keep else 3]
    assert (complete.finish_reason, complete.completion_tokens) == ("stop", 4)
    assert complete.matched_token_id == expected[3]


@pytest.mark.parametrize(
    ("fields", "reason", "count"),
    [
        ({"ignore_eos": False}, "stop", 1),
        ({"ignore_eos": False, "min_new_tokens": 3}, "stop", 4),
        ({}, "length", 8),
    ],
)
async def test_the_worker_supplies_eos(client, fields, reason, count):
    complete = await client.complete(request(logit_bias={str(EOS): 100}, **fields))
    assert (complete.finish_reason, complete.completion_tokens) == (reason, count)


async def test_a_seed_repeats_and_no_seed_does_not(client):
    async def draw(seed):
        return (await client.complete(request(temperature=2, max_new_tokens=24, sampling_seed=seed))).output_ids

    first, again, other, unseeded, unseeded_again = await asyncio.gather(*map(draw, (0, 0, 1, None, None)))
    assert first == again != other
    assert unseeded != unseeded_again


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1e-30},
        {"temperature": 5, "top_p": 1e-30},
        {"temperature": 5, "top_k": 1},
        {"temperature": 5, "min_p": 1},
        {"stop": ["a", "b"], "n": 1, "top_k": -1, "logprob_start_len": -1, "data_parallel_rank": 0},
    ],
    ids=str,
)
async def test_settings_that_amount_to_greedy(client, expected, fields):
    assert (await client.complete(request(**fields))).output_ids == expected


@pytest.mark.parametrize("penalty", ["frequency_penalty", "presence_penalty", "repetition_penalty"])
async def test_penalties_arrive(client, penalty):
    plain = await client.complete(request(max_new_tokens=60))
    penalized = await client.complete(request(max_new_tokens=60, **{penalty: 2}))
    assert len(set(penalized.output_ids)) > len(set(plain.output_ids))


def chain_of_references(length):
    definitions = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(length)}
    return json.dumps({"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": {"type": "null"}}})


async def test_the_deepest_grammars_that_are_let_in_do_not_crash_it(client):
    rules = "".join(f'r{i}: "a" r{i + 1}\n' for i in range(990))
    for fields in ({"json_schema": chain_of_references(995)}, {"ebnf_grammar": f'start: r0\n{rules}r990: "b"'}):
        assert (await client.complete(request(**fields))).output_ids


BAD_REQUESTS = [
    ({"request_id": ""}, "request_id"),
    ({"request_id": "bystander"}, "bystander is already in use"),
    ({"prompt": []}, "input_ids is empty"),
    ({"prompt": [1, 259]}, "input_ids has token 259"),
    (
        {"prompt": [1] * 500_007},
        "500007 tokens, which leaves no room for output in the context length of 500000",
    ),
    ({"stop_token_ids": [259]}, "stop_token_ids"),
    ({"stop_token_ids": range(259), "min_new_tokens": 1}, "min_new_tokens"),
    ({"max_new_tokens": 0}, "max_new_tokens"),
    ({"min_new_tokens": 9}, "min_new_tokens"),
    *(({"logit_bias": bias}, "logit_bias") for bias in ({"259": 1}, {"-1": 1}, {"a": 1}, {"1": math.nan})),
    *(({"temperature": value}, "temperature") for value in (-1, math.nan, math.inf)),
    *(({name: value}, name) for name in ("top_p", "min_p") for value in (-0.1, 1.1, math.nan)),
    *(({name: value}, name) for name in ("frequency_penalty", "presence_penalty") for value in (3, math.nan)),
    *(({"repetition_penalty": value}, "repetition_penalty") for value in (0, math.nan, math.inf)),
    ({"top_k": -2}, "top_k"),
    ({"n": 9}, "holds only 8"),
    ({"json_schema": chain_of_references(3000)}, "1000 rules or references"),
    ({"n": 129}, "n is 129"),
    *(({name: "("}, name) for name in ("regex", "json_schema", "ebnf_grammar", "structural_tag")),
    ({"json_schema": '{"$ref": "#/$defs/absent"}'}, "json_schema"),
    ({"regex": "a", "min_new_tokens": 1, "stop_token_ids": [67]}, "min_new_tokens"),
    ({"custom_params": {"a": 1}}, "custom_params"),
    ({"top_logprobs_num": -1}, "top_logprobs_num"),
    ({"token_ids_logprob": [1]}, "token_ids_logprob"),
    ({"logprob_start_len": 0}, "logprob_start_len"),
    ({"mm_inputs": {"items": [{}]}}, "mm_inputs"),
    ({"kv_bootstrap_info": {}}, "kv_bootstrap_info"),
    ({"encode_bootstrap_info": {}}, "encode_bootstrap_info"),
    ({"data_parallel_rank": 1}, "data_parallel_rank"),
]


async def test_bad_requests_are_refused_by_name_and_disturb_no_other(client, expected):
    bystander = client.endless("bystander")
    await client.until_load(running=1, waiting=0)
    for fields, message in BAD_REQUESTS:
        assert message in await refusal(client.complete(request(**fields)), StatusCode.INVALID_ARGUMENT)
    assert (await client.complete(request())).output_ids == expected
    assert await client.abort("bystander")
    await refusal(read_all(bystander), StatusCode.ABORTED)


async def test_abort_frees_the_request_and_its_id_at_once(client, expected):
    call = client.endless("a")
    await call.read()
    assert await client.abort("a")
    load = await client.load()
    assert (load.num_total_reqs, load.num_used_tokens) == (0, 0)
    assert not await client.abort("a")
    assert (await client.complete(request(request_id="a"))).output_ids == expected
    await refusal(read_all(call), StatusCode.ABORTED)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_cancelled_call_frees_the_request(client, stream):
    call = client.endless("a", stream)
    await client.until_load(running=1, waiting=0)
    call.cancel()
    await client.until_load(running=0, waiting=0)


async def test_a_full_worker_reports_its_load_and_refuses_more(client):
    calls = [client.endless(str(i), stream=False) for i in range(8)]
    await client.until_load(running=4, waiting=4)
    await refusal(client.complete(request()), StatusCode.RESOURCE_EXHAUSTED)

    load = await client.load()
    assert (load.num_total_reqs, load.max_running_requests, load.utilization) == (8, 4, 1)
    assert load.num_waiting_uncached_tokens == 4 * len(PROMPT)
    assert load.max_total_num_tokens == 2**30 // (2 * 2 * 2 * 16 * 4)
    assert 0 < load.token_usage == load.num_used_tokens / load.max_total_num_tokens
    info = await client.stub.GetServerInfo(pb.GetServerInfoRequest())
    assert (info.active_requests, info.server_args["device"]) == (8, "cpu")
    for call in calls:
        call.cancel()


@pytest.mark.parametrize("stream", [False, True])
async def test_each_choice_has_its_own_seed_and_they_share_the_prompt(client, stream):
    fields = {"prompt": [7 + stream] * 40, "temperature": 2}
    responses = await read_all(client.stub.Generate(request(n=3, sampling_seed=5, stream=stream, **fields)))
    outputs, cached = [[], [], []], {}
    for response in responses:
        outputs[response.chunk.index] += response.chunk.token_ids
        if response.HasField("complete"):
            cached[response.complete.index] = response.complete.cached_tokens
            outputs[response.complete.index] += [] if stream else response.complete.output_ids
    assert outputs == [(await client.complete(request(sampling_seed=seed, **fields))).output_ids for seed in (5, 6, 7)]
    assert cached == {0: 0, 1: 32, 2: 32}


async def test_aborting_the_parent_stops_every_choice(client):
    call = client.stub.Generate(request(request_id="parent", n=6, max_new_tokens=None))
    await client.until_load(running=4, waiting=2)
    await refusal(client.complete(request(n=3)), StatusCode.RESOURCE_EXHAUSTED)
    assert await client.abort("parent")
    assert (await client.load()).num_total_reqs == 0
    await refusal(read_all(call), StatusCode.ABORTED)


async def test_logprobs_match_transformers(client, tiny, expected):
    found = (await client.complete(request(return_logprob=True, top_logprobs_num=3))).output_logprobs
    best = reference(tiny)(torch.tensor([[*PROMPT, *expected[:-1]]])).logits[0, -8:].log_softmax(-1).topk(3)
    assert found.token_ids == expected and [row.token_ids for row in found.top_logprobs] == best.indices.tolist()
    assert list(found.token_logprobs) == pytest.approx(best.values[:, 0].tolist(), abs=1e-4)
    assert list(found.top_logprobs[-1].values) == pytest.approx(best.values[-1].tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"regex": "[a-cé]{3}-[0-9]"}, "[a-cé]{3}-[0-9]"),
        ({"regex": "a{1,9}", "min_new_tokens": 20}, "a{9}"),
        ({"ebnf_grammar": 'root ::= ("yes" | "no") "!"'}, "(yes|no)!"),
        (
            {"json_schema": '{"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}'},
            r"\[(true|false), (true|false)\]",
        ),
    ],
)
async def test_a_constraint_holds_for_each_choice_beside_a_free_request(client, tiny, expected, fields, pattern):
    constrained = read_all(client.stub.Generate(request(n=3, temperature=5, max_new_tokens=40, **fields)))
    responses, free = await asyncio.gather(constrained, client.complete(request()))
    tokenizer = Tokenizer.from_file(str(tiny / "tokenizer.json"))
    assert free.output_ids == expected and len(responses) == 3
    for response in responses:
        assert re.fullmatch(pattern, tokenizer.decode(list(response.complete.output_ids)))
        assert (response.complete.finish_reason, response.complete.matched_token_id) == ("stop", EOS)


async def test_kv_events_follow_the_cache_from_a_snapshot_to_a_flush(client):
    async def flush():
        assert (await client.stub.FlushCache(common_pb2.FlushCacheRequest())).success

    await flush()
    await client.complete(request([9] * 33, max_new_tokens=1))
    events = client.stub.SubscribeKvEvents(common_pb2.SubscribeKvEventsRequest())
    snapshot = await events.read()
    cleared, stored = snapshot.events
    assert cleared.HasField("cleared") and not stored.stored.HasField("parent_block_hash")
    assert [block.token_ids for block in stored.stored.blocks] == [[9] * 16] * 2 and snapshot.snapshot.blocks == 2

    assert (await client.complete(request([9] * 16 + [8] * 17, max_new_tokens=1))).cached_tokens == 16
    assert (await client.load()).cache_hit_rate > 0
    await flush()
    branch, end = await events.read(), await events.read()
    assert branch.events[0].stored.parent_block_hash == stored.stored.blocks[0].block_hash
    assert [block.token_ids for block in branch.events[0].stored.blocks] == [[8] * 16]
    assert end.events[0].HasField("cleared")
    assert [batch.sequence_number - snapshot.sequence_number for batch in (branch, end)] == [1, 2]
    assert (await client.complete(request([9] * 33))).cached_tokens == 0
    events.cancel()


async def test_the_triton_path_serves_the_same_tokens_and_says_so(launch, tiny, expected):
    client = await launch.healthy(
        "--model", tiny, "--kernels", "triton", "--admin-key", "hidden", env={"TRITON_INTERPRET": "0"}
    )
    assert (await client.complete(request())).output_ids == expected
    info = await client.stub.GetServerInfo(pb.GetServerInfoRequest())
    assert info.server_args["kernels"] == "triton" and "hidden" not in str(info)
    assert info.max_total_num_tokens == 64 * 2048, "by default, a CPU has room for a full batch and no more"


async def test_model_info(client, roomy):
    info = await client.stub.GetModelInfo(pb.GetModelInfoRequest())
    assert (info.served_model_name, info.tokenizer_path) == ("tiny", str(roomy.resolve()))
    assert (info.max_context_length, info.vocab_size, info.eos_token_ids) == (500_000, 259, [EOS])
    assert (info.architectures, info.model_dtype) == (["LlamaForCausalLM"], "float32")
    assert await client.standard_health() == "SERVING"


async def test_the_tokenizer_is_a_flat_zip_without_weights(client, roomy):
    chunks = await read_all(client.stub.GetTokenizer(common_pb2.GetTokenizerRequest()))
    data = b"".join(chunk.data for chunk in chunks)
    assert chunks[-1].sha256 == hashlib.sha256(data).hexdigest()
    archive = zipfile.ZipFile(io.BytesIO(data))
    files = {path.name: path.read_bytes() for path in roomy.iterdir() if path.suffix != ".safetensors"}
    assert {name: archive.read(name) for name in archive.namelist()} == files
