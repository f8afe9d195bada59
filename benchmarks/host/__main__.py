"""The worker's CPU time for a token and for a step, and its waits on the device, beside another version's."""

import asyncio
import os
import re
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import click
import psutil

from benchmarks.routing.report import paired_ratio, spread
from benchmarks.worker_client import Answer, generate, wait_until_serving
from tests.support.processes import ROOT, Process
from tests.support.tiny_model import write_tiny_model

_STREAMS, _NEW_TOKENS, _CONTEXT = 256, 200, 1600


@contextmanager
def _start(checkout: Path, model: Path, measure: str, *flags: str) -> Iterator[tuple[Any, str]]:
    path = os.pathsep.join(str(checkout / folder) for folder in ("workers", "common", "protos"))
    command = [sys.executable, "-m", "benchmarks.host.worker", measure, "--model", model, "--port", 0, "--threads", 1]
    process = Process([*command, "--max-running-requests", _STREAMS, *flags], {"PYTHONPATH": path})
    try:
        address = process.expect(r"listening on grpc://(\S+)\n")[1]
        asyncio.run(wait_until_serving(address, lambda: process.is_running))
        yield process, address
    finally:
        process.kill()


def _stream(address: str, streams: int, prompt_tokens: int, new_tokens: int, **sampling: float) -> list[Answer]:
    """The prompts differ only at their end, so that the prefix cache saves a long wait for their prefills."""
    prompts = [[3] * (prompt_tokens - 1) + [number] for number in range(streams)]
    return asyncio.run(generate(address, [(prompt, {"max_new_tokens": new_tokens, **sampling}) for prompt in prompts]))


def _full_steps(process: Any, size: int) -> list[float]:
    return [float(value) for value in re.findall(rf"step of {size}: (\S+)", process.output)]


def _token_micros(process: Any, address: str) -> float:
    before = sum(psutil.Process(process.pid).cpu_times()[:2])
    answers = _stream(address, _STREAMS, 8, _NEW_TOKENS, temperature=0)
    secs = sum(psutil.Process(process.pid).cpu_times()[:2]) - before
    tokens, messages = (sum(len(getattr(answer, name)) for answer in answers) for name in ("tokens", "arrivals"))
    click.echo(f"{secs / tokens * 1e6:.1f} µs a token, with {tokens / messages:.2f} tokens a message", err=True)
    return float(secs / tokens * 1e6)


def _step_millis(process: Any, address: str) -> float:
    earlier = len(_full_steps(process, _STREAMS))
    _stream(address, _STREAMS, _CONTEXT - 32, 64, temperature=0)
    return statistics.mean(_full_steps(process, _STREAMS)[earlier:]) * 1e3


def _waits(process: Any, address: str) -> float:
    _stream(address, 2, 8, 12, top_p=0.9)
    return statistics.median(_full_steps(process, 2))


@click.command()
@click.option("--baseline", type=click.Path(exists=True, path_type=Path), help="A checkout of release 0.1.")
@click.option("--runs", type=click.IntRange(1), default=5)
def main(baseline: Path | None, runs: int) -> None:
    checkouts = {"this version": ROOT} | ({"baseline": baseline.resolve()} if baseline else {})
    parts = [
        ("CPU time for a streamed token, µs", "nothing", (), _token_micros, runs, 0.25),
        ("Scheduling a step and building its batch, ms", "scheduling", (), _step_millis, runs, 0.2),
        ("Waits on the device in a step with top-p", "waits", ("--kernels", "triton"), _waits, 1, None),
    ]
    with tempfile.TemporaryDirectory() as folder:
        model = write_tiny_model(Path(folder))
        for title, measure, flags, run, count, target in parts:
            with ExitStack() as stack:
                workers = [stack.enter_context(_start(path, model, measure, *flags)) for path in checkouts.values()]
                results = list(zip(*([run(*worker) for worker in workers] for _ in range(count)), strict=True))
            click.echo(title)
            for name, values in zip(checkouts, results, strict=True):
                click.echo(f"  {name:<14}{spread(values, 2)}")
            if baseline and target:
                click.echo(f"  {'ratio':<14}{paired_ratio(results[0], results[1], target)}")


if __name__ == "__main__":
    main()
