"""From tokens to the client's answer, with every stage at once."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral.domain.workers import ServedModel
from corral.engines.inference import Finish, Tokens
from corral.gateway.apis.chat import ChatApi
from corral.gateway.generation.output import Choice, joined
from corral.gateway.generation.preprocess import preprocess
from corral.gateway.generation.prompts import Preprocessor
from corral.prompts import bundle
from corral.prompts.tokenizer import Tokenizer
from tests.support.corral import HELLO
from tests.support.tool_samples import HARMONY, SAMPLES, TOOLS


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer(bundle.from_folder(tiny_model))


def feed(prepared, chunks):
    choice, deltas = Choice(prepared, 0, prepared.prompts[0]), []
    for event in [*map(Tokens, chunks), Finish("length", 0)]:
        if not choice.finish_reason:
            deltas.append(choice.read(event))
    return choice, deltas


@settings(derandomize=True, max_examples=400, deadline=None)
@given(
    sample=st.sampled_from([*SAMPLES, ("harmony", HARMONY)]),
    thought=st.text("aé東 \n<", max_size=6),
    stop=st.lists(st.text('aé東"}<', min_size=1, max_size=3), max_size=2),
    parallel=st.booleans(),
    length=st.integers(1, 500),
    cuts=st.lists(st.integers(0, 500)),
)
def test_streamed_in_any_chunks_equals_unstreamed(tokenizer, sample, thought, stop, parallel, length, cuts):
    parser, text = sample
    model = ServedModel("m", "m", tool_parser=parser, reasoning_parser="qwen3")
    body = json.dumps({"messages": HELLO, "tools": TOOLS, "stop": stop, "parallel_tool_calls": parallel})
    request, new_encoder = ChatApi.decode(body.encode())
    prepared = preprocess(request, Preprocessor(model, tokenizer))
    encoder = new_encoder(prepared)
    text = text if parser == "harmony" else f"<think>{thought}</think>{thought}{text}{thought}"
    ids = tokenizer.encode(text, add_special_tokens=False)[:length]

    choice, deltas = feed(prepared, [ids])
    (whole,) = encoder.whole([choice], [joined(deltas)])["choices"]

    streamed, events = Choice(prepared, 0, prepared.prompts[0]), []
    for event in [*(Tokens(ids[start:end]) for start, end in pairwise([0, *sorted(cuts), 500])), Finish("length", 0)]:
        if not streamed.finish_reason:
            events += encoder.chunk(streamed, streamed.read(event)).split(b"\n\n")[:-1]
    chunks = [json.loads(event.removeprefix(b"data: "))["choices"][0] for event in events]

    for field in ("content", "reasoning_content"):
        assert "".join(chunk["delta"].get(field, "") for chunk in chunks) == (whole["message"][field] or "")
    calls = [(call["index"], call["function"]) for chunk in chunks for call in chunk["delta"].get("tool_calls", ())]
    assert calls == list(enumerate(call["function"] for call in whole["message"].get("tool_calls", ())))
    assert parallel or len(calls) <= 1
    assert [chunks[-1][name] for name in ("finish_reason", "matched_stop")] == [
        whole["finish_reason"],
        whole["matched_stop"],
    ]
    assert streamed.tokens == choice.tokens
