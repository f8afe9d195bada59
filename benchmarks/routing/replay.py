"""Real traffic, replayed through each router onto simulated engines of its own."""

import asyncio
import gc
import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import click
import msgspec
import numpy as np
import uvloop

from benchmarks.routing.chats import chat
from benchmarks.routing.client import Client, Reply
from benchmarks.routing.engines.simulated import Tally
from benchmarks.routing.plot import draw
from benchmarks.routing.processes import (
    BASELINE_TARGET,
    Router,
    corral_flags_option,
    load_polling,
    start_engines,
    start_router,
)
from benchmarks.routing.report import verdict
from benchmarks.routing.trace import Row, read_rows

ENGINES = 8
SPEEDUP = 15
#: The trace comes in bursts, about this many of its seconds apart.
_BURST_SECS = 3
#: In real seconds, at p99. A simulated request waits 15 times as long.
_TOO_LATE_SECS = 0.02
#: For the mean and the p99, as multiples of each peer's.
_TARGETS = {"smg": (0.6, 1.0), "baseline": (BASELINE_TARGET, BASELINE_TARGET)}
_COLUMNS = ("mean", "p50", "p99", "inside", "mean", "hits", "failed", "client", "engines")


@dataclass(frozen=True)
class Setting:
    first_row: int = 6000
    routers: int = 1
    label: str = ""
    #: Departures from the usual EngineModel.
    engine: dict[str, float] = field(default_factory=dict)

    def title(self, rows: int) -> str:
        return ", ".join(filter(None, [f"Rows {self.first_row:,} to {self.first_row + rows - 1:,}", self.label]))


SETTINGS = {
    "base": Setting(),
    "other-rows": Setting(first_row=2000),
    "two-routers": Setting(routers=2, label="2 routers"),
    "slow-decode": Setting(label="slowing decode", engine={"slowdown": 0.1}),
    "small-caches": Setting(label="small caches", engine={"cache_blocks": 400}),
    "fast-engines": Setting(label="fast engines", engine={"cache_blocks": 8000, "prefill_tokens_per_sec": 12_000}),
}
#: Each one's program and flags.
_CONTENDERS = {
    "corral": ("corral", []),
    "baseline": ("baseline", []),
    "smg": ("smg", []),
    "round-robin": ("smg", ["--policy", "round_robin"]),
}


@dataclass
class Fleet:
    routers: list[Router]
    engines: Any


@dataclass
class Result:
    """Of the whole answers, in the trace's seconds; the delays are in real ones."""

    first_token_secs: list[float]
    #: The same as the engines saw it: without the time spent in the router and on the way.
    engine_secs: list[float]
    total_secs: list[float]
    failures: list[Reply]
    hit_share: float
    client_delays: list[float]
    engine_delays: list[float]


@contextmanager
def start_fleet(name: str, setting: Setting, corral_flags: list[str]) -> Iterator[Fleet]:
    program, own_flags = _CONTENDERS[name]
    flags = [*load_polling(1), *own_flags, *(corral_flags if program != "smg" else ())]
    with ExitStack() as stack:
        urls, engines = stack.enter_context(start_engines("simulated", ENGINES, SPEEDUP, json.dumps(setting.engine)))
        yield Fleet([stack.enter_context(start_router(program, urls, flags)) for _ in range(setting.routers)], engines)


async def send_rows(fleet: Fleet, rows: list[Row], bodies: list[bytes], start: float) -> list[tuple[float, Reply]]:
    """When each row was due, and its reply. A row is sent whether or not earlier ones have been answered."""
    dues = [start + (row.timestamp - rows[0].timestamp) / 1000 / SPEEDUP for row in rows]
    with ExitStack() as stack:
        clients = [stack.enter_context(closing(Client(router.port))) for router in fleet.routers]
        asking = []
        for index, (due, body) in enumerate(zip(dues, bodies, strict=True)):
            if (wait := due - time.monotonic()) > 0.001:
                await asyncio.sleep(wait)
            asking.append(asyncio.create_task(clients[index % len(clients)].ask(body)))
        return list(zip(dues, await asyncio.gather(*asking), strict=True))


def collect(fleet: Fleet, rows: list[Row], sent: list[tuple[float, Reply]]) -> Result:
    fleet.engines.terminate()
    tally = msgspec.json.decode(fleet.engines.expect(r"tally: (.*)\n")[1], type=Tally)
    whole: list[Reply] = []
    failures: list[Reply] = []
    for row, (_, reply) in zip(rows, sent, strict=True):
        (whole if reply.is_whole(row.output_length) else failures).append(reply)
    assert whole, f"Every request failed, the first with {failures[0]}"
    return Result(
        first_token_secs=[(reply.first_token_at - reply.sent_at) * SPEEDUP for reply in whole],
        engine_secs=tally.waits,
        total_secs=[(reply.ended_at - reply.sent_at) * SPEEDUP for reply in whole],
        failures=failures,
        hit_share=tally.cached_tokens / tally.prompt_tokens,
        client_delays=[reply.sent_at - due for due, reply in sent],
        engine_delays=tally.delays,
    )


def bodies_of(rows: list[Row]) -> list[bytes]:
    return [chat([{"role": "user", "content": row.prompt()}], row.output_length, stream=True) for row in rows]


def run(names: list[str], setting: Setting, rows: list[Row], corral_flags: list[str]) -> dict[str, Result]:
    """These contenders at the same time, shifted so that their bursts do not compete for the cores."""
    bodies = bodies_of(rows)
    shift = _BURST_SECS / SPEEDUP / len(names)

    async def send_all(fleets: list[Fleet]) -> list[list[tuple[float, Reply]]]:
        start = time.monotonic() + 0.1
        return await asyncio.gather(
            *(send_rows(fleet, rows, bodies, start + index * shift) for index, fleet in enumerate(fleets))
        )

    with ExitStack() as stack:
        fleets = [stack.enter_context(start_fleet(name, setting, corral_flags)) for name in names]
        gc.freeze()  # a full collection would make the client late
        sent = uvloop.run(send_all(fleets))
        return {name: collect(fleet, rows, some) for name, fleet, some in zip(names, fleets, sent, strict=True)}


def show(results: dict[str, Result]) -> None:
    click.echo(f"{'':<12}{'first token, s':^36}{'last, s':>9}{'':18}{'late, p99 ms':>18}")
    click.echo(f"{'':<12}{''.join(f'{column:>9}' for column in _COLUMNS)}")
    for name, result in results.items():
        secs = [np.mean(result.first_token_secs), *np.percentile(result.first_token_secs, [50, 99])]
        secs += [np.mean(result.engine_secs), np.mean(result.total_secs)]
        late = [np.percentile(delays, 99) for delays in (result.client_delays, result.engine_delays)]
        cells = [f"{value:.2f}" for value in secs] + [f"{result.hit_share:.1%}", str(len(result.failures))]
        cells += [f"{value * 1000:.1f}" for value in late]
        warning = "  DISTORTED: the machine is too busy" if max(late) > _TOO_LATE_SECS else ""
        click.echo(f"{name:<12}{''.join(f'{cell:>9}' for cell in cells)}{warning}")
        if result.failures:
            click.echo(f"  the first failure: {result.failures[0]}")
    if any(result.failures for result in results.values()):
        click.echo("No verdict: the times leave out the requests that failed.")
        return
    for peer, (mean_target, p99_target) in _TARGETS.items():
        if {"corral", peer} <= results.keys():
            ours, theirs = results["corral"].first_token_secs, results[peer].first_token_secs
            mean, p99 = np.mean(ours) / np.mean(theirs), np.percentile(ours, 99) / np.percentile(theirs, 99)
            click.echo(
                f"corral / {peer}: mean {mean:.2f}, {verdict(float(mean), mean_target)};"
                f" p99 {p99:.2f}, {verdict(float(p99), p99_target)}"
            )


trace_option = click.option(
    "--trace",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    required=True,
    envvar="TRACE",
    show_envvar=True,
    help="Mooncake's conversation trace, from FAST25-release/traces/ in github.com/kvcache-ai/Mooncake.",
)


@click.command()
@trace_option
@click.option("--setting", "settings", type=click.Choice(list(SETTINGS)), multiple=True, default=list(SETTINGS))
@click.option("--router", "names", type=click.Choice(list(_CONTENDERS)), multiple=True, default=["corral", "smg"])
@click.option("--first-row", type=click.IntRange(0), help="In place of each setting's own.")
@click.option("--rows", "count", type=click.IntRange(1), default=2500)
@click.option("--in-turn", is_flag=True, help="Run the routers one after another, not at the same time.")
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), help="An SVG file to write.")
@corral_flags_option
def replay(
    trace: Path,
    settings: list[str],
    names: list[str],
    first_row: int | None,
    count: int,
    in_turn: bool,
    plot: Path | None,
    corral_flags: list[str],
) -> None:
    """Time to first token on a trace of real chats.

    Times are in the trace's seconds. "inside" is the mean as the engines saw it, without the router's own delay.
    "late" is by how many real milliseconds the client sent requests, and the engines first tokens, behind time.
    """
    panels = {}
    for key in settings:
        setting = SETTINGS[key] if first_row is None else replace(SETTINGS[key], first_row=first_row)
        if not (rows := read_rows(trace, setting.first_row, count)):
            raise click.UsageError(f"The trace has no row {setting.first_row}.")
        title = setting.title(len(rows))
        click.echo(f"\n{title}")
        results: dict[str, Result] = {}
        for group in [[name] for name in names] if in_turn else [names]:
            results |= run(group, setting, rows, corral_flags)
        show(results)
        panels[title] = {name: result.first_token_secs for name, result in results.items()}
    if plot:
        plot.write_text(draw(panels))
