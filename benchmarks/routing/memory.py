"""A router's resident memory with many open streams, and over many requests."""

import asyncio
from contextlib import closing

import click
import uvloop

from benchmarks.routing.chats import fresh_chat
from benchmarks.routing.client import Client, Reply, keep_busy
from benchmarks.routing.cpu import CLIENTS
from benchmarks.routing.processes import Router, corral_flags_option, start_engines, start_router
from benchmarks.routing.report import verdict

_MEASURES = ("http-streams", "grpc-streams", "requests")
_WORKERS = 4
_TARGET_MB = 300
#: Slow, so that even 2,000 streams leave the cores some room.
_TOKEN_SECS = 1
_HOLD_SECS = 3
_POINTS = 10


async def hold_streams(router: Router, count: int) -> float:
    """The most memory seen while all the streams are open and have had a token."""
    replies: list[Reply] = []
    with closing(Client(router.port)) as client:
        async with asyncio.timeout(120):
            while len(replies) < count:
                wave = [await client.send(fresh_chat(1000, stream=True)) for _ in range(min(100, count - len(replies)))]
                while not all(reply.first_token_at or reply.ended.is_set() for reply in wave):  # noqa: ASYNC110
                    await asyncio.sleep(0.02)
                replies += wave
        samples = []
        for _ in range(_HOLD_SECS * 4):
            await asyncio.sleep(0.25)
            samples.append(router.resident_mb())
        ended = [reply for reply in replies if reply.ended.is_set()]
        assert not ended, f"{len(ended)} streams ended early, the first with {ended[0]}"
    return max(samples)


def show_streams(name: str, router: Router, protocol: str, count: int) -> None:
    idle, held = router.resident_mb(), uvloop.run(hold_streams(router, count))
    line = f"{name}, {count} open {protocol} streams: {held:.0f} MB, from {idle:.0f} MB idle"
    click.echo(f"{line}  {verdict(held, _TARGET_MB, ' MB')}" if name == "corral" else line)


def show_growth(name: str, router: Router, requests: int) -> None:
    step, sizes = requests // _POINTS, []
    for point in range(1, _POINTS + 1):
        uvloop.run(keep_busy(router.port, CLIENTS, step // 2))
        uvloop.run(keep_busy(router.port, CLIENTS, step - step // 2, stream=True))
        sizes.append(router.resident_mb())
        click.echo(f"{name}, after {point * step:>7} requests: {sizes[-1]:.1f} MB")
    click.echo(f"{name}, over the second half: {sizes[-1] - sizes[_POINTS // 2 - 1]:+.1f} MB")


@click.command()
@click.option("--measure", "measures", type=click.Choice(_MEASURES), multiple=True, default=_MEASURES)
@click.option("--router", "names", type=click.Choice(["corral", "smg"]), multiple=True, default=["corral"])
@click.option("--streams", type=click.IntRange(1), default=2000)
@click.option("--requests", type=click.IntRange(_POINTS), default=200_000, help="Over HTTP; half are streamed.")
@corral_flags_option
def memory(measures: list[str], names: list[str], streams: int, requests: int, corral_flags: list[str]) -> None:
    """Resident memory with open streams, and over many requests."""
    for measure in measures:
        protocol = "grpc" if measure == "grpc-streams" else "http"
        for name in names:
            with (
                start_engines(f"paced_{protocol}", _WORKERS, _TOKEN_SECS) as (urls, _),
                start_router(name, urls, corral_flags if name == "corral" else ()) as router,
            ):
                if measure == "requests":
                    show_growth(name, router, requests)
                else:
                    show_streams(name, router, protocol, streams)
