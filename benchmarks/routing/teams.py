"""What the queue, the keys' limits and their usage give, and what they cost."""

import asyncio
import random
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial

import click
import uvloop

from benchmarks.routing.chats import chat
from benchmarks.routing.client import Client, Reply
from benchmarks.routing.cpu import CLIENTS, alternate, request_micros
from benchmarks.routing.engines.slots import PREFILL_SHARE
from benchmarks.routing.processes import Router, start_engines, start_router
from benchmarks.routing.report import paired_ratio, spread, verdict
from benchmarks.routing.trace import CHARS_PER_TOKEN

_ENGINES, _SLOTS, _TOKEN_SECS = 4, 4, 0.005
_BATCH_CLIENTS = 90
# Learning from timing takes some 32 requests on each engine, and then their own queues must empty.
_SETTLING_SECS = 20
#: How the router comes to know the engines' capacity.
_CAPACITIES = ("declared", "from reports", "from timing")
_HIGH_LIMITS = {
    "requests_per_minute": 10**8,
    "tokens_per_minute": 10**11,
    "max_concurrent": 10**5,
    "tokens_per_month": 10**14,
}


@dataclass
class Load:
    """One key's clients. Each sends again `pause_secs` after its answer."""

    key: str
    clients: int
    prompt_tokens: int
    output_tokens: range
    stream: bool
    pause_secs: float = 0
    #: Each reply, with its answer's tokens.
    replies: list[tuple[Reply, int]] = field(default_factory=list)

    async def run(self, port: int, until: float) -> None:
        async def keep_asking(client: Client) -> None:
            while time.monotonic() < until:
                tokens = random.choice(self.output_tokens)
                text = random.randbytes(self.prompt_tokens * CHARS_PER_TOKEN // 2).hex()
                reply = await client.ask(chat([{"role": "user", "content": text}], tokens, stream=self.stream))
                assert reply.is_whole(tokens), f"A broken answer: {reply}"
                self.replies.append((reply, tokens))
                await asyncio.sleep(self.pause_secs * random.uniform(0.5, 1.5))

        with closing(Client(port, key=self.key)) as client:
            await asyncio.gather(*(keep_asking(client) for _ in range(self.clients)))

    def between(self, start: float, end: float) -> list[tuple[Reply, int]]:
        return [(reply, tokens) for reply, tokens in self.replies if start <= reply.ended_at < end]

    def median_secs(self, start: float, end: float) -> float:
        return statistics.median(reply.ended_at - reply.sent_at for reply, _ in self.between(start, end))


@contextmanager
def _fleet(capacity: str) -> Iterator[Router]:
    with ExitStack() as stack:
        urls, _ = stack.enter_context(start_engines("slots", _ENGINES, _SLOTS, _TOKEN_SECS, capacity == "from reports"))
        router = stack.enter_context(start_router("corral", urls))
        for worker in router.server.get("/workers")["workers"] if capacity == "declared" else ():
            router.server.accept("PATCH", f"/workers/{worker['id']}", {"capacity": _SLOTS})
        yield router


def _key(router: Router, name: str, **fields: object) -> str:
    return str(router.server.make_key(name, "inference", **fields)["key"])


def _run(router: Router, loads: list[Load], secs: float, settling_secs: float) -> tuple[float, float]:
    """Returns the span to measure."""
    start = time.monotonic() + settling_secs

    async def run_all() -> None:
        await asyncio.gather(*(load.run(router.port, start + secs) for load in loads))

    uvloop.run(run_all())
    return start, start + secs


def _flood(capacity: str, secs: float, *, stream: bool) -> str:
    with _fleet(capacity) as router:
        chats = Load(_key(router, "chat", priority="interactive"), 1, 100, range(40, 41), stream, pause_secs=0.1)
        batch = Load(_key(router, "batch", priority="batch"), _BATCH_CLIENTS, 100, range(40, 240), stream)
        alone = chats.median_secs(*_run(router, [chats], 3, 0))
        span = _run(router, [chats, batch], secs, _SETTLING_SECS)
    ratio = chats.median_secs(*span) / alone
    busy = sum(batch.prompt_tokens * PREFILL_SHARE + tokens for _, tokens in batch.between(*span)) * _TOKEN_SECS
    share = busy / (secs * _ENGINES * _SLOTS)
    met = "met" if share >= 0.7 else "MISSED"
    return f"latency {ratio:.2f} of alone, {verdict(ratio, 1.5)}; on the batch {share:.0%}, target 70%: {met}"


def _weights(capacity: str, secs: float, *, stream: bool) -> str:
    with _fleet(capacity) as router:
        light = Load(_key(router, "light", weight=1), 45, 1000, range(20, 60), stream)
        heavy = Load(_key(router, "heavy", weight=3), 45, 100, range(20, 60), stream)
        span = _run(router, [light, heavy], secs, _SETTLING_SECS)
    first, second = (sum(one.prompt_tokens + tokens for _, tokens in one.between(*span)) for one in (light, heavy))
    off = abs(second / first / 3 - 1)
    return f"tokens 1 : {second / first:.2f}, off by {off:.0%}, {verdict(100 * off, 10, '%')}"


def _cost(runs: int) -> str:
    with ExitStack() as stack:
        urls, _ = stack.enter_context(start_engines("paced_http", _ENGINES, 0.01))
        routers = {name: stack.enter_context(start_router("corral", urls)) for name in ("limits", "none")}
        routers["limits"].key = _key(routers["limits"], "app", limits=_HIGH_LIMITS)
        routers["none"].key = _key(routers["none"], "app")
        results = alternate(routers, partial(request_micros, requests=3000), runs)
    times = ", ".join(f"{name} {spread(values)}" for name, values in results.items())
    return (
        f"µs for a request, {CLIENTS} clients: {times}; ratio {paired_ratio(results['limits'], results['none'], 1.1)}"
    )


@click.command()
@click.option(
    "--measure",
    "measures",
    type=click.Choice(["flood", "weights", "cost"]),
    multiple=True,
    default=["flood", "weights", "cost"],
)
@click.option("--capacity", "capacities", type=click.Choice(_CAPACITIES), multiple=True, default=_CAPACITIES)
@click.option("--secs", type=click.FloatRange(1), default=15, help="Measured, after the flood has settled.")
@click.option("--runs", type=click.IntRange(1), default=7, help="Of the cost.")
def teams(measures: list[str], capacities: list[str], secs: float, runs: int) -> None:
    """An interactive key beside a batch flood, two keys' shares, and the CPU time that limits take."""
    for name, measure in {"flood": _flood, "weights": _weights}.items():
        for capacity in capacities if name in measures else ():
            for stream in (False, True):
                result = measure(capacity, secs, stream=stream)
                click.echo(f"{name:<8}capacity {capacity:<14}{'streamed' if stream else 'whole':<10}{result}")
    if "cost" in measures:
        click.echo(f"{'cost':<8}{_cost(runs)}")
