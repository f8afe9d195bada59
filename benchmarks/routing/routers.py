"""Four routers against one: how well they place, and what a request costs them."""

import gc
import json
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import click
import numpy as np
import uvloop

from benchmarks.routing import replay
from benchmarks.routing.cpu import alternate, request_micros
from benchmarks.routing.processes import Router, load_polling, start_engines, start_router
from benchmarks.routing.report import paired_ratio, spread, verdict
from benchmarks.routing.trace import Row, read_rows, spread_out
from tests.support.metrics import metric
from tests.support.servers import Postgres, Redis
from tests.support.waiting import wait_for

_ROUTERS = 4
_LAYOUTS = ("one", "processes", "redis", "redis-stops", "unshared")
_MIN_HITS, _MAX_MEAN, _MAX_CPU = 0.9, 1.1, 1.15


@contextmanager
def _start(layout: str, urls: list[str], stop_after_secs: float) -> Iterator[list[Router]]:
    flags, servers = load_polling(1), _ROUTERS if layout.startswith("redis") else 1
    with ExitStack() as stack:
        if servers > 1:
            redis, postgres = stack.enter_context(closing(Redis())), stack.enter_context(closing(Postgres()))
            flags += ["--redis-url", redis.url, "--database-url", postgres.new_database(), "--secret-key", "k" * 32]
        elif layout != "one":
            flags += ["--router-processes", _ROUTERS, *(["--disable-shared-placement"] if layout == "unshared" else [])]
        routers = [stack.enter_context(start_router("corral", urls, flags)) for _ in range(servers)]
        if layout not in ("one", "unshared"):
            wait_for(lambda: all(metric(one.server, "corral_router_peers") == _ROUTERS - 1 for one in routers))
        if layout == "redis-stops":
            (timer := threading.Timer(stop_after_secs, redis.stop)).start()
            stack.callback(timer.cancel)
        yield routers


def _replay(layout: str, rows: list[Row], bodies: list[bytes]) -> tuple[replay.Result, float, float]:
    """Also the batches of hints and their bytes, for each request."""
    secs = (rows[-1].timestamp - rows[0].timestamp) / 1000 / replay.SPEEDUP
    with (
        start_engines("simulated", replay.ENGINES, replay.SPEEDUP, json.dumps({})) as (urls, engines),
        _start(layout, urls, secs / 2) as routers,
    ):
        gc.freeze()  # a full collection would make the client late
        fleet = replay.Fleet(routers, engines)
        sent = uvloop.run(replay.send_rows(fleet, rows, bodies, time.monotonic() + 0.1))
        batches, size = (
            sum(metric(one.server, name) for one in routers) / len(rows)
            for name in ("corral_hints_sent_total", "corral_hint_bytes_sent_total")
        )
        return replay.collect(fleet, rows, sent), batches, size


@click.command()
@replay.trace_option
@click.option("--layout", "layouts", type=click.Choice(_LAYOUTS), multiple=True, default=_LAYOUTS)
@click.option("--first-row", type=click.IntRange(0), default=replay.Setting.first_row)
@click.option("--rows", "count", type=click.IntRange(1), default=2500)
@click.option("--spread-out", "is_spread", is_flag=True, help="Space out the requests that have one timestamp.")
def routers(trace: Path, layouts: list[str], first_row: int, count: int, is_spread: bool) -> None:
    """The replay through one router, then through four: as processes of one server, and as servers on Redis."""
    if not (rows := read_rows(trace, first_row, count)):
        raise click.UsageError(f"The trace has no row {first_row}.")
    rows = spread_out(rows) if is_spread else rows
    bodies = replay.bodies_of(rows)
    runs = {layout: _replay(layout, rows, bodies) for layout in layouts}
    replay.show({layout: result for layout, (result, _, _) in runs.items()})
    for layout, (result, batches, size) in runs.items():
        if layout == "one" or "one" not in runs:
            continue
        hits = result.hit_share / runs["one"][0].hit_share
        mean = float(np.mean(result.first_token_secs) / np.mean(runs["one"][0].first_token_secs))
        line = f"{layout} / one: hits {hits:.2f}, mean {mean:.2f}; {batches:.1f} batches and {size:.0f} B a request"
        if layout in ("processes", "redis"):
            line += f". Hits: target {_MIN_HITS}: {'met' if hits >= _MIN_HITS else 'MISSED'}"
            line += f". Mean: {verdict(mean, _MAX_MEAN)}"
        click.echo(line)


@click.command()
@click.option("--runs", type=click.IntRange(1), default=7)
@click.option("--requests", type=click.IntRange(500), default=6000, help="Requests in a run.")
def processes(runs: int, requests: int) -> None:
    """CPU time for a request with four processes and their supervisor, against one process."""
    with ExitStack() as stack:
        urls, _ = stack.enter_context(start_engines("paced_http", 4, 0.01))
        servers = {
            f"{count} process(es)": stack.enter_context(start_router("corral", urls, ["--router-processes", count]))
            for count in (1, _ROUTERS)
        }
        results = alternate(servers, partial(request_micros, requests=requests), runs)
    click.echo(f"Corral's CPU time for a request, in µs: median (range) of {runs} run(s)")
    for name, values in results.items():
        click.echo(f"{name:<16}{spread(values)}")
    one, four = results.values()
    click.echo(f"{'ratio':<16}{paired_ratio(four, one, _MAX_CPU)}")
