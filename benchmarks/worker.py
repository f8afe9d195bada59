"""Corral's own worker on a CPU: its speed beside other engines', and its memory over many requests."""

import asyncio
import statistics
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from random import Random
from typing import Any

import aiohttp
import click
import psutil
from huggingface_hub import snapshot_download

from benchmarks.control_plane import corral, show
from tests.engines.gguf_model import write_gguf
from tests.real_vllm import servers
from tests.support.ports import HeldPort
from tests.support.processes import BIN, Process, WorkerProcess
from tests.support.programs import require_program
from tests.support.reference import SMOLLM, user
from tests.support.tiny_model import write_tiny_model

_AT_ONCE, _NEW_TOKENS = 16, 128
_THREADS = psutil.cpu_count()
_STATIC, _OURS = "transformers generate", "corral worker"


def questions() -> Iterator[list[str]]:
    """A batch for each run, new to every cache, that no answer ends within the limit."""
    for run in count():
        yield [f"Story {run}.{i}: write a long story about a horse, in ten chapters." for i in range(_AT_ONCE)]


async def post_all(url: str, path: str, bodies: list[dict[str, Any]]) -> int:
    """The tokens that were generated."""
    connector, timeout = aiohttp.TCPConnector(limit=_AT_ONCE), aiohttp.ClientTimeout(total=None)
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout, raise_for_status=True) as session:

        async def post(body: dict[str, Any]) -> int:
            async with session.post(path, json=body) as response:
                return int((await response.json())["usage"]["completion_tokens"])

        return sum(await asyncio.gather(*map(post, bodies)))


def static_batch() -> Any:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(SMOLLM, padding_side="left")
    model: Any = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)

    def generate(texts: list[str], tokens: int) -> int:
        inputs = tokenizer.apply_chat_template(
            list(map(user, texts)), add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        model.generate(**inputs, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False)
        return len(texts) * tokens

    return generate


def start_vllm(stack: ExitStack) -> str:
    """With all cores, and room for the whole batch."""
    servers.ENVIRONMENT["OMP_NUM_THREADS"] = _THREADS
    vllm = servers.VllmHttp(servers.smollm(), "vLLM", "--max-num-seqs", _AT_ONCE)
    stack.callback(vllm.close)
    return str(vllm.wait_ready().url)


def start_engines(stack: ExitStack, peers: Collection[str]) -> dict[str, str]:
    worker = WorkerProcess(SMOLLM, "--threads", _THREADS)
    stack.callback(worker.kill)
    urls = {_OURS: worker.url}
    if "vllm" in peers:
        urls["vLLM"] = start_vllm(stack)
    if "others" not in peers:
        return urls
    folder = Path(snapshot_download(SMOLLM, allow_patterns=["model.safetensors", "config.json", "tokenizer*.json"]))
    gguf = write_gguf(folder, Path(stack.enter_context(tempfile.TemporaryDirectory())) / "model.gguf")
    llama = require_program("llama-server", "install llama.cpp")
    commands = {
        "transformers serve": [
            BIN / "transformers",
            "serve",
            SMOLLM,
            "--device",
            "cpu",
            "--dtype",
            "float32",
            "--continuous-batching",
        ],
        "llama.cpp": [
            llama,
            "--model",
            gguf,
            "--parallel",
            _AT_ONCE,
            "--ctx-size",
            256 * _AT_ONCE,
            "--threads",
            _THREADS,
        ],
    }
    for name, command in commands.items():
        port = HeldPort()
        stack.callback(port.close)
        stack.callback(Process([*command, "--host", port.host, "--port", port.port]).kill)
        urls[name] = port.authority
    return urls


@click.group()
def main() -> None:
    pass


@main.command()
@click.option("--runs", default=3, show_default=True)
@click.option(
    "--peer",
    "peers",
    type=click.Choice(("vllm", "others", "none")),
    multiple=True,
    default=("vllm", "others"),
    help="The others are transformers serve and llama.cpp.",
)
def speed(runs: int, peers: Collection[str]) -> None:
    with ExitStack() as stack:
        router = stack.enter_context(corral())
        engines = {_STATIC: static_batch()}
        for name, url in start_engines(stack, peers).items():
            router.add(url, models=[{"id": name}], health={"disable_health_check": True})

            def through_router(texts: list[str], tokens: int, name: str = name) -> int:
                bodies = [{"model": name, "messages": user(t), "max_tokens": tokens, "temperature": 0} for t in texts]
                return asyncio.run(post_all(router.url, "/v1/chat/completions", bodies))

            engines[name] = through_router
        rates: dict[str, list[float]] = {name: [] for name in engines}
        for run, texts in zip(range(runs + 1), questions(), strict=False):
            for name, generate in engines.items():
                started = time.perf_counter()
                tokens = generate(texts, _NEW_TOKENS if run else 4)  # the first run only warms up
                if run:
                    rates[name].append(tokens / (time.perf_counter() - started))
                    click.echo(f"run {run}, {name}: {tokens} tokens, {rates[name][-1]:.0f} a second")
    for name, theirs in rates.items():
        ratio = statistics.median(ours / other for ours, other in zip(rates[_OURS], theirs, strict=True))
        click.echo(
            f"{name:<22} median {statistics.median(theirs):4.0f} tokens a second; ours is {ratio:.2f} times that"
        )


@main.command()
@click.option("--requests", default=10_000, show_default=True)
def memory(requests: int) -> None:
    """Every prompt is new, so the prefix cache fills, and then evicts."""
    with ExitStack() as stack:
        router, random = stack.enter_context(corral()), Random(0)
        worker = WorkerProcess(write_tiny_model(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        stack.callback(worker.kill)
        model, sizes = router.worker(router.add(worker.url))["model_id"], []
        for tenth in range(1, 11):
            prompts = (random.choices(range(3, 259), k=160) for _ in range(requests // 10))
            bodies = [{"model": model, "prompt": prompt, "max_tokens": 8} for prompt in prompts]
            asyncio.run(post_all(router.url, "/v1/completions", bodies))
            sizes.append(psutil.Process(worker.pid).memory_info().rss / 1e6)
            click.echo(f"after {tenth * len(bodies)} requests: {sizes[-1]:.1f} MB")
    show("growth after the first tenth", [sizes[-1] - sizes[0]], "MB")


if __name__ == "__main__":
    main()
