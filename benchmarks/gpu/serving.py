"""The real worker on an 8B-shaped model: mixed lengths with sampling over gRPC, whole and as prefill and decode.

`--size tiny` runs the same on a CPU, in Triton's interpreter. It exits 1 if a request fails or a result is wrong.
"""

import asyncio
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from random import Random
from typing import Any

import click
import numpy as np
import psutil

from benchmarks.worker_client import Answer, Ask, Prefill, generate, wait_until_serving

_VOCAB_USED = 200
_SAMPLINGS: list[dict[str, Any]] = [
    {"temperature": 0.8, "top_p": 0.95},
    {"temperature": 0},
    {"top_k": 50, "min_p": 0.05, "repetition_penalty": 1.1},
    {"top_p": 0.9, "frequency_penalty": 0.5, "logprobs": True},
]
#: The share of the difference that another prompt makes, up to which a difference is taken for rounding.
_TOLERANCE = 0.25


@dataclass(frozen=True)
class Size:
    device: str
    requests: int
    median_prompt: int
    longest_prompt: int
    new_tokens: int
    long_probe: int
    kv_bytes: int  # of a token


_SIZES = {"8b": Size("cuda", 256, 700, 100_000, 256, 5000, 131_072), "tiny": Size("cpu", 5, 12, 40, 3, 140, 128)}


@dataclass(frozen=True)
class Worker:
    address: str
    process: Any
    as_prefill: Prefill


@contextmanager
def start_worker(model: str, size: Size, *flags: str) -> Iterator[Worker]:
    command = [sys.executable, "-m", "corral_worker", "--model", model, "--port", "0", "--exit-with-stdin"]
    command += ["--device", size.device, "--max-running-requests", str(size.requests), "--log-level", "warning", *flags]
    started = time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            address = process.stdout.readline().strip().removeprefix("listening on grpc://")
            info = asyncio.run(wait_until_serving(address, lambda: process.poll() is None))
            found: dict[str, Any] = dict(info.server_args.items())
            click.echo(
                f"{found['role']} worker on {found['device']} with {found['kernels']} kernels: ready after "
                f"{time.perf_counter() - started:.0f} s, with a cache of {info.max_total_num_tokens:,} tokens"
            )
            port, buffer_mb = int(found["disaggregation_bootstrap_port"] or 0), int(found["transfer_buffer_mb"])
            yield Worker(
                address, psutil.Process(process.pid), Prefill(address, port, (buffer_mb << 20) // size.kv_bytes)
            )
        finally:
            process.kill()


def probes(size: Size, seed: int = 0) -> list[Ask]:
    """A short prompt and a long one, which end alike for every seed. The bias fixes their output.

    The long one is a few runs of one token each, since attention would average many random tokens to nothing.
    """
    random = Random(seed)
    short = random.choices(range(_VOCAB_USED), k=40)
    long = [token for token in random.sample(range(_VOCAB_USED), 7) for _ in range(size.long_probe // 7)]
    fields = {
        "temperature": 0,
        "logit_bias": {"7": 100.0},
        "logprobs": True,
        "max_new_tokens": min(size.new_tokens, 32),
    }
    return [([*prompt, 7], fields) for prompt in (short, long)]


def mixed_load(size: Size, longest_prompt: int) -> list[Ask]:
    random = Random(1)
    lengths = [
        min(round(size.median_prompt * random.lognormvariate(0, 1)) + 1, longest_prompt)
        for _ in range(size.requests - 3)
    ]
    return [
        (
            random.choices(range(_VOCAB_USED), k=length),
            _SAMPLINGS[number % len(_SAMPLINGS)]
            | {"max_new_tokens": random.randint(size.new_tokens // 2 + 1, size.new_tokens)},
        )
        for number, length in enumerate([longest_prompt, *lengths])
    ]


def run_load(
    name: str, size: Size, longest_prompt: int, worker: Worker, prefill: Prefill | None = None
) -> list[Answer]:
    """Returns the answers to the probes, which run in the middle of the load."""
    asks = mixed_load(size, longest_prompt)
    middle = len(asks) // 2
    asks[middle:middle] = probes(size)
    own_cpu_before = time.process_time()
    cpu_before, started = sum(worker.process.cpu_times()[:2]), time.perf_counter()
    answers = asyncio.run(generate(worker.address, asks, prefill))
    cpu_secs, secs = sum(worker.process.cpu_times()[:2]) - cpu_before, time.perf_counter() - started
    if [len(answer.tokens) for answer in answers] != [fields["max_new_tokens"] for _, fields in asks]:
        raise click.ClickException(f"{name}: an answer has another length than was asked for")
    tokens = sum(len(answer.tokens) for answer in answers)
    gaps = np.concatenate([np.diff(answer.arrivals) for answer in answers]) * 1e3
    click.echo(
        f"{name}: {len(asks)} requests with {sum(len(prompt) for prompt, _ in asks):,} prompt tokens in {secs:.1f} s, "
        f"{tokens / secs:,.0f} new tokens a second\n"
        f"  first token: median {np.median([answer.arrivals[0] for answer in answers]):.2f} s; "
        f"gaps: median {np.median(gaps):.1f} ms, p99 {np.percentile(gaps, 99):.1f} ms; "
        f"host CPU time: {cpu_secs / tokens * 1e6:,.0f} µs a new token; "
        f"this client took {(time.process_time() - own_cpu_before) / secs:.0%} of a core"
    )
    return answers[middle : middle + 2]


def difference(answer: Answer, reference: Answer) -> float:
    return float(np.abs(np.subtract(answer.logprobs, reference.logprobs)).mean())


@click.command()
@click.option("--size", "size_name", type=click.Choice(list(_SIZES)), default="8b", show_default=True)
def main(size_name: str) -> None:
    size, verdicts = _SIZES[size_name], []
    with tempfile.TemporaryDirectory() as model:
        # In a process of its own, so that this one holds none of the GPU's memory when the worker sizes its cache.
        subprocess.run([sys.executable, "-m", "benchmarks.gpu.checkpoint", model, size_name], check=True)
        with start_worker(
            model, size, "--kernels", "torch", "--cache-mb", "2048", "--context-length", str(2 * size.long_probe)
        ) as worker:
            references, controls = (asyncio.run(generate(worker.address, probes(size, seed))) for seed in (0, 1))

        def check(answers: list[Answer]) -> None:
            for name, answer, reference, control in zip(("short", "long"), answers, references, controls, strict=True):
                ours, others = difference(answer, reference), difference(control, reference)
                verdicts.append(ours <= _TOLERANCE * others)
                click.echo(
                    f"  a {name} prompt's logprobs differ from the PyTorch kernels' by {ours:.4f}, "
                    f"and another prompt's by {others:.4f}: {'right' if verdicts[-1] else 'WRONG'}"
                )

        with start_worker(model, size, "--kernels", "triton") as worker:
            check(run_load("whole requests", size, size.longest_prompt, worker))
        half = ("--kernels", "triton", "--memory-share", "0.5", "--role")
        with (
            start_worker(model, size, *half, "prefill", "--bootstrap-port", "0") as prefill,
            start_worker(model, size, *half, "decode") as decode,
        ):
            check(run_load("prefill and decode", size, size.longest_prompt // 4, decode, prefill.as_prefill))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
