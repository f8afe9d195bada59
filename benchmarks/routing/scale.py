"""What a request costs Corral with a large fleet, against a small one."""

import time
from contextlib import ExitStack

import click

from benchmarks.routing.cpu import alternate, request_micros
from benchmarks.routing.processes import Router, corral_flags_option, load_polling, start_engines, start_router
from benchmarks.routing.report import paired_ratio, spread
from corral.domain.policies import POLICY_NAMES
from tests.routing.ranks import Placer, words

_FEW = 10
_TARGET = 3
_NEVER_SECS = 86400
_IDLE_SECS = 3


def idle_cores(routers: list[Router]) -> dict[Router, float]:
    time.sleep(1)  # for the last of the registrations
    before = {router: router.cpu_secs() for router in routers}
    time.sleep(_IDLE_SECS)
    return {router: (router.cpu_secs() - before[router]) / _IDLE_SECS for router in routers}


def choice_micros(policy: str, size: int, conversations: int = 2000) -> float:
    """In this process, for conversations' second turns, after a system prompt that every worker holds."""
    placer = Placer(policy, [1] * size)
    prompts = [words("Be brief. ", 300) + words(f"{number} ", 700) for number in range(conversations)]
    for number, prompt in enumerate(prompts):
        placer.choose(prompt, {"x-smg-routing-key": str(number)}).load.in_flight += 1
    started = time.process_time()
    for number, prompt in enumerate(prompts):
        placer.choose(prompt + b"Go on.", {"x-smg-routing-key": str(number)})
    return (time.process_time() - started) / conversations * 1e6


@click.command()
@click.option("--workers", type=click.IntRange(_FEW + 1), default=1000, help="The large fleet's size.")
@click.option("--runs", type=click.IntRange(1), default=5)
@click.option("--requests", type=click.IntRange(500), default=3000, help="Requests in a run.")
@corral_flags_option
def scale(workers: int, runs: int, requests: int, corral_flags: list[str]) -> None:
    """CPU time for a request among 1,000 workers, and among 10."""
    # Probes and polls cost by the second, not by the request.
    flags = ["--disable-health-check", "--model-info-interval-secs", _NEVER_SECS, *load_polling(_NEVER_SECS)]
    with ExitStack() as stack:
        ports, _ = stack.enter_context(start_engines("paced_http", _FEW, 0.01))
        urls = [f"{ports[index % _FEW]}/shard{index}" for index in range(workers)]
        routers = {
            f"{size} workers": stack.enter_context(start_router("corral", urls[:size], [*flags, *corral_flags]))
            for size in (_FEW, workers)
        }
        idle = idle_cores(list(routers.values()))

        def beyond_idle(router: Router) -> float:
            started = time.monotonic()
            micros = request_micros(router, requests)
            return micros - idle[router] * (time.monotonic() - started) / requests * 1e6

        results = alternate(routers, beyond_idle, runs)
    click.echo(f"Corral's CPU time for a request, in µs: median (range) of {runs} run(s)")
    for name, router in routers.items():
        click.echo(f"{name:<14}{spread(results[name]):<22}without the {idle[router]:.1%} of a core that it uses idle")
    small, large = results.values()
    click.echo(f"{'ratio':<14}{paired_ratio(large, small, _TARGET)}")
    click.echo("The choice alone, in µs:")
    for policy in POLICY_NAMES:
        few, many = zip(*([choice_micros(policy, size) for size in (_FEW, workers)] for _ in range(runs)), strict=True)
        click.echo(f"{policy:<20}{spread(few):<18}{spread(many):<18}ratio {paired_ratio(many, few, _TARGET)}")
