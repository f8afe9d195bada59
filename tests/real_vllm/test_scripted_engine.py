"""The scripted vLLM stands in for the real one in other tests, so their messages must have the same form."""

from contextlib import closing

import grpc
import pytest
from google.protobuf.json_format import MessageToDict
from smg_grpc_proto.generated import vllm_engine_pb2 as pb
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub
from tokenizers import Tokenizer

from tests.real_vllm.servers import CONTEXT_LENGTH, smollm
from tests.real_vllm.test_same_answers import STOP
from tests.support.grpc_engine import GrpcEngine

PROMPT = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
CASES = {
    "eos": {},
    "length": {"max_tokens": 2},
    "eos as the last token": {"max_tokens": 8},
    "stop token": {"stop_token_ids": [STOP]},
    "stop string": {"stop": ["France"]},
    "ignore_eos": {"ignore_eos": True, "max_tokens": 9},
    "no alternatives": {"max_tokens": 2, "logprobs": 0, "prompt_logprobs": 0},
    "alternatives": {"max_tokens": 2, "logprobs": 2, "prompt_logprobs": 2},
    "an unlikely token": {"max_tokens": 1, "logprobs": 2, "logit_bias": {STOP: 100}},
    "too many alternatives": {"logprobs": 21},
    "no tokens": {"max_tokens": 0},
    "least above most": {"max_tokens": 1, "min_tokens": 2},
    "greedy choices": {"n": 2},
    "unknown token": {"logit_bias": {10**6: 1}},
    "unknown stop token": {"stop_token_ids": [10**6]},
    "too hot": {"temperature": 3},
}


@pytest.fixture(scope="module")
def scripted():
    with closing(GrpcEngine(smollm(), "grpc", kind="vllm")) as engine:
        engine.context_length = CONTEXT_LENGTH
        yield engine.start()


def generate(engine, params, stream):
    """The messages, or the status of a refusal."""
    ids = Tokenizer.from_file(str(smollm() / "tokenizer.json")).encode(PROMPT).ids
    request = pb.GenerateRequest(
        request_id="one", tokenized={"input_ids": ids}, sampling_params={"temperature": 0, **params}, stream=stream
    )
    with grpc.insecure_channel(engine.authority) as channel:
        try:
            return list(VllmEngineStub(channel).Generate(request, timeout=120))
        except grpc.RpcError as error:
            return error.code()


def form(value, name=""):
    """Without what only a model can know: logprobs, and the alternatives that follow the chosen token."""
    if isinstance(value, pb.GenerateResponse):
        return form(MessageToDict(value))
    if name == "topLogprobs":
        return [(row.get("tokenIds", [])[:1], len(row.get("values", []))) for row in value]
    if isinstance(value, dict):
        return {key: form(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [form(item) for item in value]
    return float if isinstance(value, float) else value


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("name", CASES)
def test_it_answers_in_the_real_ones_form(vllm, scripted, name, stream):
    real = generate(vllm.grpc, CASES[name], stream)
    if isinstance(real, list):
        ids = [token for message in real for token in message.chunk.token_ids] or list(real[-1].complete.output_ids)
        scripted.answer, scripted.likelier_tokens = ids, 5 if "logit_bias" in CASES[name] else 0
        # The real one joins the tokens that it makes while it is busy sending.
        if stream and len(real) <= len(ids):
            pytest.skip("vLLM joined some chunks")
    assert form(generate(scripted, CASES[name], stream)) == form(real)
