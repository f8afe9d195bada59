"""Single, prefill/decode and encode/prefill/decode topologies under one mixed load of image and text requests."""

import asyncio
import statistics
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from random import Random
from typing import Any

import aiohttp
import click
import psutil

from benchmarks.control_plane import corral
from corral.app.local_workers import parse_topology
from tests.support.pictures import about
from tests.support.reference import SMOLVLM, user
from tests.support.team import register, workers

_NEW_TOKENS = 32


@dataclass(frozen=True)
class Timing:
    has_image: bool
    first_token: float
    gaps: list[float]


async def ask(session: aiohttp.ClientSession, messages: Any, has_image: bool, delay: float) -> Timing:
    await asyncio.sleep(delay)
    # With logprobs, every token is an event, whatever its text.
    body = {"model": SMOLVLM, "messages": messages, "stream": True, "logprobs": True, "temperature": 0}
    started = time.perf_counter()
    limits = {"max_tokens": _NEW_TOKENS, "ignore_eos": True}
    async with session.post("/v1/chat/completions", json=body | limits) as response:
        arrivals = [time.perf_counter() async for line in response.content if b'"logprob"' in line]
    if len(arrivals) != _NEW_TOKENS:
        raise click.ClickException(f"An answer had {len(arrivals)} tokens, not {_NEW_TOKENS}")
    return Timing(has_image, arrivals[0] - started, [later - earlier for earlier, later in pairwise(arrivals)])


async def run_load(url: str, requests: int, every_secs: float, seed: int) -> list[Timing]:
    """Every second request has an image that no cache holds. They arrive at random, the same way for each topology."""
    random, at, calls = Random(seed), 0.0, []
    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout(), raise_for_status=True) as session:
        for index in range(requests):
            question, has_image = f"{seed}.{index}: describe it at length.", index % 2 == 0
            colour = tuple(random.randrange(256) for _ in range(3))
            calls.append(ask(session, about(colour, question=question) if has_image else user(question), has_image, at))
            at += random.expovariate(1 / every_secs)
        return await asyncio.gather(*calls)


def measure(topology: str, device: str, requests: int, every_secs: float) -> list[Timing]:
    counts = Counter[str](parse_topology(topology))
    threads = max((psutil.cpu_count() or 1) // sum(counts.values()), 1)
    with ExitStack() as stack:
        team = stack.enter_context(workers(SMOLVLM, "--device", device, "--threads", threads, **counts))
        server = stack.enter_context(corral())
        register(server, *(worker for members in team.values() for worker in members))
        asyncio.run(run_load(server.url, 2, 0.01, seed=0))
        return asyncio.run(run_load(server.url, requests, every_secs, seed=1))


@click.command()
@click.argument("topologies", nargs=-1)
@click.option("--device", default="auto", show_default=True)
@click.option("--requests", default=20, show_default=True)
@click.option("--every-secs", default=2.5, show_default=True, help="The mean time between requests.")
def main(topologies: tuple[str, ...], device: str, requests: int, every_secs: float) -> None:
    """Time SmolVLM in each of the TOPOLOGIES, by default 1, 1p1d, 1e1p1d and 2e1p1d."""
    click.echo("topology   first token, text / image (median s)   gap between tokens, median / p99 / worst (ms)")
    for topology in topologies or ("1", "1p1d", "1e1p1d", "2e1p1d"):
        timings = measure(topology, device, requests, every_secs)
        text, image = (
            statistics.median(t.first_token for t in timings if t.has_image is kind) for kind in (False, True)
        )
        gaps = sorted(1000 * gap for timing in timings for gap in timing.gaps)
        spread = f"{statistics.median(gaps):.0f} / {gaps[int(len(gaps) * 0.99)]:.0f} / {gaps[-1]:.0f}"
        click.echo(f"{topology:<10} {f'{text:.2f} / {image:.2f}':<38} {spread}")


if __name__ == "__main__":
    main()
