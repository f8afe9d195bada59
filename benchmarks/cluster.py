"""Large fleets, propagation, a runner's death and chaos, on real PostgreSQL and Redis servers."""

import gc
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import click
import psutil

from benchmarks.control_plane import show
from tests.support.chaos import Chaos
from tests.support.cluster import Cluster
from tests.support.corral import MODEL
from tests.support.http_engine import HttpEngine
from tests.support.processes import Process
from tests.support.servers import Postgres, Redis
from tests.support.tiny_model import write_tiny_model
from tests.support.waiting import wait_for

_PORTS = 100


@contextmanager
def cluster(**counts: int) -> Iterator[Any]:
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Postgres()) as postgres,
        closing(Redis()) as redis,
        closing(Cluster(Path(folder), postgres.url, redis.url, **counts)) as started,
    ):
        yield started


def apply_fleet(urls: list[str], size: int) -> tuple[float, float]:
    """Seconds from the PUT until every worker is ready, and the resident MB of Corral's processes by then."""
    document = {"pools": {"all": {"workers": [f"{url}/shard{{1..{size // len(urls)}}}" for url in urls]}}}
    with cluster() as running:
        started = time.perf_counter()
        applied = running.api.accept("PUT", "/fleet", document)
        while not running.api.job(applied)["finished_at"]:
            time.sleep(0.25)
        elapsed = time.perf_counter() - started
        memory = sum(psutil.Process(process.pid).memory_info().rss for process in running.started) / 1e6
        assert running.api.get("/workers?status=ready")["total"] == size, running.api.job(applied)
        return elapsed, memory


def propagate(running: Any, alias: str) -> float:
    """Milliseconds from sending a change to the API until both routers act on it."""
    started = time.perf_counter()
    running.api.ok("PUT", f"/models/{MODEL}", {"aliases": [alias]})
    for router in running.routers:
        while alias not in router.model_names():
            time.sleep(0.002)
    return (time.perf_counter() - started) * 1000


def take_over(running: Any) -> float:
    """Seconds from killing a runner in the middle of a step until another has finished its job."""
    with closing(HttpEngine().start()) as engine:
        engine.gate.clear()
        engine.routes["/health"] = lambda request: engine.pass_gate()
        accepted = running.api.post_worker(engine.url, health={"timeout_secs": 200})
        wait_for(lambda: engine.probes)
        doomed, running.runners[0] = running.runners[0], running.start("jobs")
        doomed.kill()
        killed = time.perf_counter()
        engine.routes.clear()
        running.api.finish(accepted)
        return time.perf_counter() - killed


@click.group()
def main() -> None:
    pass


@main.command()
@click.argument("sizes", nargs=-1, type=int)
def scale(sizes: tuple[int, ...]) -> None:
    engines = Process([sys.executable, "-m", "benchmarks.live_engines", _PORTS])
    try:
        urls = engines.expect(r"engines: (.*)\n")[1].split()
        results = []
        for size in sizes or (1000, 10_000):
            results.append(apply_fleet(urls, size))
            (secs, memory), (first_secs, first_memory) = results[-1], results[0]
            ratios = f"{secs / first_secs:.1f} x the first's time, {memory / first_memory:.1f} x its memory"
            click.echo(f"{size} workers applied and ready in {secs:.1f} s, with {memory:.0f} MB ({ratios})")
    finally:
        engines.kill()


@main.command()
def latency() -> None:
    with cluster(routers=2) as running, closing(HttpEngine().start()) as engine:
        running.api.add(engine.url)
        times = [propagate(running, f"alias-{number}") for number in range(300)]
        median, p99 = statistics.median(times), statistics.quantiles(times, n=100)[-1]
        click.echo(f"a change reaches both routers: median {median:.0f} ms, p99 {p99:.0f} ms (target 200 ms)")
        show("a killed runner's job has finished", [take_over(running) for _ in range(3)], "s", 15)


@main.command()
@click.option("--faults", default=1000, show_default=True)
@click.option("--seed", default=1, show_default=True)
def chaos(faults: int, seed: int) -> None:
    Process.forks = True  # so that most of the run is not spent on starting processes
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as model:
        run = Chaos(Path(folder), write_tiny_model(Path(model)), seed)
        gc.freeze()  # a full collection, with torch loaded, would stop every engine at once
        counts = run.run(faults)
    click.echo("Every invariant held: " + ", ".join(f"{count} {name}" for name, count in sorted(counts.items())))


if __name__ == "__main__":
    main()
