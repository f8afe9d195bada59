"""Whether checks blame workers that are only overloaded, and how many requests they add."""

import asyncio
import json
import time
from contextlib import closing
from pathlib import Path

import click
import msgspec
import numpy as np
import requests
import uvloop

from benchmarks.routing.chats import chat
from benchmarks.routing.client import Client
from benchmarks.routing.engines.simulated import Tally
from benchmarks.routing.processes import start_engines, start_router
from benchmarks.routing.replay import trace_option
from benchmarks.routing.report import verdict
from benchmarks.routing.trace import Row, read_rows

_REPLY_SECS = 1800
_UNSTREAMED_EVERY = 4
_MAX_CHECK_PERCENT = 1
_BLAME = ("worker.quarantined", "worker.check_failed", "check.suspected", "worker.not_ready")


async def send_rows(port: int, rows: list[Row]) -> int:
    """How many failed."""
    start = time.monotonic()

    async def ask(row: Row, *, stream: bool) -> bool:
        body = chat([{"role": "user", "content": row.prompt()}], row.output_length, stream=stream)
        return (await client.ask(body)).is_whole(row.output_length)

    with closing(Client(port, _REPLY_SECS)) as client:
        asking = []
        for index, row in enumerate(rows):
            await asyncio.sleep(start + row.timestamp / 1000 - time.monotonic())
            asking.append(asyncio.create_task(ask(row, stream=index % _UNSTREAMED_EVERY > 0)))
        return (await asyncio.gather(*asking)).count(False)


@click.command()
@trace_option
@click.option("--engines", "count", type=click.IntRange(1), default=5, help="Six would just keep up with the trace.")
@click.option("--minutes", type=click.FloatRange(0, min_open=True), default=60, help="Of the trace, and of real time.")
def overload(trace: Path, count: int, minutes: float) -> None:
    """False quarantines and the share of checks, with default settings, on too few engines.

    Time is not compressed, since checks have real timeouts. One request in four is not streamed.
    """
    rows = [row for row in read_rows(trace, 0, 1_000_000) if row.timestamp < minutes * 60_000]
    with (
        start_engines("simulated", count, 1, json.dumps({})) as (urls, engines),
        start_router("corral", urls) as router,
    ):
        failed = uvloop.run(send_rows(router.port, rows))
        url = f"http://127.0.0.1:{router.port}/events"
        blamed = {kind: requests.get(url, {"kind": kind}, timeout=60).json()["total"] for kind in _BLAME}
        engines.terminate()
        tally = msgspec.json.decode(engines.expect(r"tally: (.*)\n")[1], type=Tally)
    median, p99, longest = np.percentile(tally.waits, [50, 99, 100])
    share = max(100 * checks / (checks + served) for checks, served in zip(tally.checks, tally.requests, strict=True))
    click.echo(
        f"{len(rows):,} requests on {count} engines: {failed} failed, {sum(tally.requests) - len(rows)} sent again"
    )
    click.echo(f"Time to first token: median {median:.1f} s, p99 {p99:.0f} s, longest {longest:.0f} s")
    click.echo(f"Events: {blamed}  {verdict(sum(blamed.values()), 0)}")
    met = verdict(share, _MAX_CHECK_PERCENT, "%")
    click.echo(f"Checks: {sum(tally.checks)}, at most {share:.2f}% of an engine's requests  {met}")
