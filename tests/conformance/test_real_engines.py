"""Both clients against Corral's own worker and llama.cpp, with SmolLM2 in both, so that they must agree."""

import json
from contextlib import ExitStack
from pathlib import Path

import anthropic
import openai
import pytest
from huggingface_hub import snapshot_download

from tests.conformance.conftest import Served
from tests.engines.gguf_model import write_gguf
from tests.support.corral import steps
from tests.support.ports import HeldPort
from tests.support.processes import Process, WorkerProcess
from tests.support.programs import require_program
from tests.support.reference import SMOLLM, user
from tests.support.smg import Smg

QUESTION = user("What is the capital of France?")
GREEDY = {"messages": QUESTION, "temperature": 0, "max_tokens": 20}
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris"]}},
    "required": ["city"],
    "additionalProperties": False,
}
ANSWER = "The capital of France is Paris."


@pytest.fixture(scope="module")
def engines(shared_corral, tmp_path_factory):
    program = require_program("llama-server", "install llama.cpp, for example from conda-forge")
    folder = Path(snapshot_download(SMOLLM, allow_patterns=["model.safetensors", "config.json", "tokenizer*.json"]))
    model = write_gguf(folder, tmp_path_factory.mktemp("gguf") / "model.gguf")
    with ExitStack() as stack:
        stack.callback(model.unlink)
        port, worker = HeldPort(), WorkerProcess(SMOLLM, "--served-model-name", "own")
        stack.callback(port.close)
        stack.callback(worker.kill)
        options = ["--alias", "llama.cpp", "--ctx-size", 4096, "--parallel", 2, "--threads", 1, "--metrics"]
        stack.callback(Process([program, "--model", model, *options, "--host", port.host, "--port", port.port]).kill)
        for url in (worker.url, port.authority):
            shared_corral.add(url)
        yield {name: Served(shared_corral, name) for name in ("own", "llama.cpp")}


@pytest.fixture(params=["own", "llama.cpp"])
def real(request, engines):
    return engines[request.param]


def test_the_answer_streamed_and_not(real):
    for answer in real.both_chats(**GREEDY):
        (choice,), usage = answer.choices, answer.usage
        assert (choice.message.content, choice.finish_reason) == (ANSWER, "stop")
        assert (usage.prompt_tokens, usage.completion_tokens) == (37, 8)


def test_two_engines_with_the_same_weights_pass_for_peers(engines, shared_corral, start_corral):
    corral = start_corral()
    checks = [{"name": "same", "compare": "peers"}, {"name": "capital", "messages": QUESTION, "expect": "Paris"}]
    corral.finish(corral.apply(json.dumps({"models": {"mixed": {"checks": checks}}})))
    for name in engines:
        [worker] = shared_corral.get(f"/workers?model={name}")["workers"]
        job = corral.finish(corral.post_worker(worker["url"], models=[{"id": "mixed"}]))
    assert [check["outcome"] for check in steps(job)["verify"]["output"]["checks"]] == ["passed", "passed"]


def test_stops_choices_and_bias(real):
    for answer in real.both_chats(**GREEDY, stop="ce is"):
        assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("The capital of Fran", "stop")
    assert [choice.message.content for choice in real.chat(**GREEDY, n=2).choices] == [ANSWER] * 2
    (token,) = real.post("/v1/tokenize", prompt=" Paris").json()["tokens"]
    assert (
        real.chat(QUESTION, max_tokens=2, logit_bias={token: 100}).choices[0].message.content.split() == ["Paris"] * 2
    )


def test_a_seed_repeats_and_a_token_prompt_equals_its_text(real):
    def text(prompt, seed):
        return real.complete(prompt, temperature=1, max_tokens=8, seed=seed).choices[0].text

    tokens = real.post("/v1/tokenize", prompt="Once upon a café").json()["tokens"]
    assert real.post("/v1/detokenize", tokens=tokens).json() == {"text": "Once upon a café"}
    assert text("Once upon a café", 1) == text(tokens, 1) != text(tokens, 2)


def test_anthropics_client(real):
    counted = real.messages.count_tokens(model=real.model, messages=QUESTION).input_tokens
    for message in real.both_messages(QUESTION, extra_body={"temperature": 0}):
        assert ([block.text for block in message.content], message.stop_reason) == ([ANSWER], "end_turn")
        usage = message.usage
        assert (usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens) == (counted, 8) == (37, 8)


def test_logprobs_agree(engines):
    own, other = (served.chat(**GREEDY, logprobs=True).choices[0].logprobs.content[:7] for served in engines.values())
    assert [entry.token for entry in own] == [entry.token for entry in other]
    assert [entry.logprob for entry in own] == pytest.approx([entry.logprob for entry in other], abs=0.02)


def test_a_schema(real):
    wanted = {"format": {"type": "json_schema", "schema": CITY}}
    for message in real.both_messages(QUESTION, output_config=wanted, extra_body={"temperature": 0}):
        assert json.loads(message.content[0].text.strip("`json\n")) == {"city": "Paris"}


def test_a_prompt_that_is_too_long_raises_each_clients_exception(real):
    long = [{"role": "user", "content": "1" * 9000}]
    with pytest.raises(openai.BadRequestError, match="context"):
        real.chat(long)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        real.both_messages(long)


def test_loads_are_read(engines):
    loads = engines["own"].corral.get("/get_loads")
    assert (len(loads["loads"]), loads["failed"]) == (2, [])


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "visit"}}])
def test_the_own_worker_is_made_to_call_a_tool(engines, choice):
    parameters = {"$ref": "#/$defs/City", "$defs": {"City": CITY}}
    tools = [{"type": "function", "function": {"name": "visit", "parameters": parameters}}]
    for answer in engines["own"].both_chats(QUESTION, tools=tools, tool_choice=choice, parallel_tool_calls=False):
        (call,) = answer.choices[0].message.tool_calls
        assert (call.function.name, call.function.arguments) == ("visit", '{"city": "Paris"}')


def test_the_own_worker_refuses_a_bad_grammar_and_reports_its_cache(engines):
    served = engines["own"]
    with pytest.raises(openai.BadRequestError, match="regex is invalid"):
        served.chat(extra_body={"regex": "("})
    served.corral.ok("POST", "/flush_cache?model=own")
    assert [answer.usage.prompt_tokens_details.cached_tokens for answer in served.both_chats(**GREEDY)] == [0, 32]


def test_smg_serves_the_right_text_from_the_own_worker(engines, cleanup):
    smg = Smg("--enable-igw")
    cleanup.callback(smg.kill)
    smg.post_worker(engines["own"].corral.get("/workers?model=own")["workers"][0]["url"])
    smg.wait_models(["own"])
    client = openai.OpenAI(base_url=f"{smg.url}/v1", api_key="unused", max_retries=0)
    whole = client.chat.completions.create(model="own", n=2, **GREEDY)
    assert [choice.message.content for choice in whole.choices] == [ANSWER] * 2
    chunks = client.chat.completions.create(model="own", stream=True, **GREEDY)
    assert "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices) == ANSWER
