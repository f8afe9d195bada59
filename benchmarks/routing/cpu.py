"""A router's CPU time for a request and for a streamed token."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import click
import uvloop

from benchmarks.routing.client import keep_busy
from benchmarks.routing.processes import BASELINE_TARGET, Router, corral_flags_option, start_engines, start_router
from benchmarks.routing.report import paired_ratio, spread

CLIENTS = 32
_WORKERS = 4
_TOKEN_SECS = 0.01
#: The most that Corral may take, as a multiple of SMG's time.
_TARGETS = {"http-request": 1.1, "http-token": 1.1, "grpc-token": 1.3}


def request_micros(router: Router, requests: int, *, tokens: int = 1, stream: bool = False) -> float:
    before = router.cpu_secs()
    uvloop.run(keep_busy(router.port, CLIENTS, requests, tokens=tokens, stream=stream, key=router.key))
    return (router.cpu_secs() - before) / requests * 1e6


def token_micros(router: Router, tokens: int) -> float:
    """What a long stream costs beyond a stream of one token, for each further token."""
    short = request_micros(router, CLIENTS * 8, stream=True)
    long = request_micros(router, CLIENTS, tokens=tokens, stream=True)
    return (long - short) / (tokens - 1)


def alternate(routers: dict[str, Router], measure: Callable[[Router], float], runs: int) -> dict[str, list[float]]:
    """After a run each to warm up, the routers take turns at going first."""
    for router in routers.values():
        measure(router)
    results: dict[str, list[float]] = {name: [] for name in routers}
    for run in range(runs):
        for name in reversed(routers) if run % 2 else routers:
            results[name].append(measure(routers[name]))
    return results


@click.command()
@click.option("--measure", "measures", type=click.Choice(list(_TARGETS)), multiple=True, default=list(_TARGETS))
@click.option(
    "--router", "names", type=click.Choice(["corral", "baseline", "smg"]), multiple=True, default=["corral", "smg"]
)
@click.option("--runs", type=click.IntRange(1), default=5)
@click.option("--requests", type=click.IntRange(500), default=3000, help="Unstreamed requests in a run.")
@click.option("--tokens", type=click.IntRange(50), default=300, help="Tokens in each stream of a run.")
@click.option("--pids", is_flag=True, help="Print each router's process id, for a profiler.")
@corral_flags_option
def cpu(
    measures: list[str], names: list[str], runs: int, requests: int, tokens: int, pids: bool, corral_flags: list[str]
) -> None:
    """CPU time for a request, and for a token."""
    click.echo(f"Router CPU time in µs, {CLIENTS} clients: median (range) of {runs} run(s)")
    for measure in measures:
        protocol, unit = measure.split("-")
        with ExitStack() as stack:
            urls, _ = stack.enter_context(start_engines(f"paced_{protocol}", _WORKERS, _TOKEN_SECS))
            flags = {"corral": corral_flags, "baseline": corral_flags, "smg": []}
            routers = {name: stack.enter_context(start_router(name, urls, flags[name])) for name in names}
            if pids:
                click.echo(", ".join(f"{name} has pid {router.pid}" for name, router in routers.items()))
            if unit == "request":
                results = alternate(routers, partial(request_micros, requests=requests), runs)
            else:
                results = alternate(routers, partial(token_micros, tokens=tokens), runs)
        line = f"{measure:<14}" + "".join(f"{name} {spread(values):<20}" for name, values in results.items())
        for peer, target in {"smg": _TARGETS[measure], "baseline": BASELINE_TARGET}.items():
            if {"corral", peer} <= results.keys():
                line += f"\n  corral / {peer}: {paired_ratio(results['corral'], results[peer], target)}"
        click.echo(line)
