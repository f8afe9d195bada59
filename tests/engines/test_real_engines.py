from contextlib import AsyncExitStack

import pytest

from corral.domain.address import parse_address
from corral.domain.workers import Endpoint
from corral.engines import catalog
from corral.engines.http import HttpPool
from tests.engines.gguf_model import write_gguf
from tests.support.corral import steps
from tests.support.ports import HeldPort
from tests.support.processes import BIN, Process
from tests.support.programs import require_program
from tests.support.reference import SMOLLM, greedy, user


@pytest.fixture
def start_server(cleanup):
    def start(*command):
        port = HeldPort()
        cleanup.callback(port.close)
        cleanup.callback(Process([*command, "--host", port.host, "--port", port.port]).kill)
        return port.authority

    return start


def streamed(client, **request):
    chunks = client.chat.completions.create(**request, stream=True)
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def test_transformers_serve(corral, start_server):
    question = "What is the capital of France?"
    expected, *_ = greedy(question, 12)
    address = start_server(BIN / "transformers", "serve", SMOLLM, "--device", "cpu", "--dtype", "float32")
    worker = corral.worker(corral.add(address))
    assert (worker["runtime_type"], worker["model_id"]) == ("generic", SMOLLM)

    client = corral.openai()
    request = {"model": SMOLLM, "messages": user(question), "temperature": 0, "max_tokens": 12}
    assert client.chat.completions.create(**request).choices[0].message.content == expected
    assert streamed(client, **request) == expected


def test_llama_cpp(corral, start_server, tiny_model, tmp_path):
    program = require_program("llama-server", "install llama.cpp, for example from conda-forge")
    model = write_gguf(tiny_model, tmp_path / "tiny.gguf")
    options = (
        "--alias",
        "tiny,small",
        "--ctx-size",
        256,
        "--parallel",
        1,
        "--threads",
        1,
        "--api-key",
        "key",
    )
    worker = corral.worker(corral.add(start_server(program, "--model", model, *options), api_key="key"))
    assert worker["runtime_type"] == "llamacpp"
    assert worker["engine_version"]
    assert worker["models"][0]["context_length"] == 256
    assert sorted(corral.model_names()) == ["small", "tiny"]

    # The weights are random, so a grammar, which only llama.cpp knows of, supplies the words.
    client, request = (
        corral.openai(),
        {"messages": user("Hi"), "extra_body": {"grammar": 'root ::= "Hello there"'}},
    )
    assert client.chat.completions.create(model="tiny", **request).choices[0].message.content == "Hello there"
    assert streamed(client, model="small", **request) == "Hello there"

    corral.finish(corral.accept("PATCH", f"/workers/{worker['id']}", {"api_key": "typo"}), "failed")
    assert streamed(client, model="tiny", **request) == "Hello there"


async def test_llama_cpp_shows_its_progress_and_its_embedding_models_are_checked(
    corral, start_server, tiny_model, tmp_path
):
    program = require_program("llama-server", "install llama.cpp, for example from conda-forge")
    command = (program, "--model", write_gguf(tiny_model, tmp_path / "tiny.gguf"), "--ctx-size", 256, "--threads", 1)
    address = start_server(*command, "--alias", "chat")
    for one in (address, start_server(*command, "--alias", "embedder", "--embeddings", "--pooling", "mean")):
        [checked] = steps(corral.finish(corral.post_worker(one)))["verify"]["output"]["checks"]
        assert checked["outcome"] == "passed"

    async with AsyncExitStack() as stack:
        stack.push_async_callback((pool := HttpPool("/health")).close)
        engine = catalog.connect(Endpoint(parse_address(f"http://{address}")), "llamacpp", pool)
        idle = await engine.read_progress()
        assert idle == await engine.read_progress()
        assert corral.chat("chat", grammar='root ::= "Hello"').status_code == 200
        assert await engine.read_progress() not in (idle, None)


def test_a_llama_cpp_reranker_is_admitted(corral, start_server, tiny_model, tmp_path):
    program = require_program("llama-server", "install llama.cpp, for example from conda-forge")
    model = write_gguf(tiny_model, tmp_path / "tiny.gguf")
    corral.add(start_server(program, "--model", model, "--ctx-size", 256, "--threads", 1, "--reranking"))
