"""Start-up, idle memory, registration, drain and the UI, each measured on a real `corral serve` process."""

import asyncio
import platform
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import aiohttp
import click
import psutil
import requests

from tests.support.corral import MODEL, Corral
from tests.support.http_engine import HttpEngine
from tests.support.processes import BIN, Process
from tests.support.smg import Smg
from tests.support.waiting import wait_for

_CLIENT_COUNTS = (16, 1)
_IDLE_SECS = 15  # by when the UI is built


@contextmanager
def corral() -> Iterator[Any]:
    with tempfile.TemporaryDirectory() as folder:
        server = Corral(Path(folder))
        try:
            wait_until_up(server.url)
            yield server
        finally:
            server.kill()


@contextmanager
def smg(program: str) -> Iterator[str]:
    server = Smg(program=program)
    try:
        yield server.url
    finally:
        server.kill()


def wait_until_up(url: str) -> None:
    def is_up() -> bool:
        with suppress(requests.ConnectionError):
            return bool(requests.get(f"{url}/liveness", timeout=10).ok)
        return False

    wait_for(is_up)


def start_and_idle() -> tuple[float, float]:
    """Seconds from exec on an empty folder to the first answer, and resident MB a while later."""
    started = time.perf_counter()
    with corral() as server:
        elapsed = time.perf_counter() - started
        time.sleep(_IDLE_SECS)
        return elapsed, psutil.Process(server.pid).memory_info().rss / 1e6


async def register(server_url: str, engine_urls: list[str], clients: int) -> float:
    """Seconds from the first POST until every worker is ready."""
    connector = aiohttp.TCPConnector(limit=clients)
    async with aiohttp.ClientSession(server_url, connector=connector, raise_for_status=True) as session:

        async def post(url: str) -> None:
            async with session.post("/workers", json={"url": url}) as response:
                await response.read()

        async def count_ready() -> int:
            async with session.get("/workers") as response:
                return sum(worker["status"] == "ready" for worker in (await response.json())["workers"])

        started = time.perf_counter()
        async with asyncio.timeout(300):
            await asyncio.gather(*map(post, engine_urls))
            while await count_ready() < len(engine_urls):  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        return time.perf_counter() - started


def confirm_drain(server: Any, engine: Any, worker_id: str, hold_secs: float) -> float:
    """Seconds from letting the last stream end until the worker is `drained` and its job has succeeded."""
    engine.gate.clear()
    stream = server.open_stream()
    drain = server.drain(worker_id)
    time.sleep(hold_secs)
    assert server.worker(worker_id)["status"] == "draining"
    released = time.perf_counter()
    engine.gate.set()
    assert stream.finish().text == engine.answer
    server.finish(drain)
    assert server.worker(worker_id)["status"] == "drained"
    elapsed = time.perf_counter() - released
    server.finish(server.accept("POST", f"/workers/{worker_id}/resume"))
    return elapsed


def notice_hang(server: Any, engine: Any, worker_id: str) -> float:
    """Seconds until a worker is `not_ready`, when it stops answering just after a probe: the slowest case."""
    probes = len(engine.probes)
    wait_for(lambda: len(engine.probes) > probes)
    engine.routes["/health"] = lambda request: asyncio.Event().wait()
    hung = time.perf_counter()
    server.wait_worker(worker_id, status="not_ready")
    elapsed = time.perf_counter() - hung
    engine.routes.clear()
    server.wait_worker(worker_id, status="ready")
    return elapsed


def render_workers_page(urls: list[str], runs: int) -> None:
    with corral() as server:
        sets = [f"{url}/shard{{1..{1000 // len(urls)}}}" for url in urls]
        server.finish(server.accept("PUT", "/fleet", {"pools": {"all": {"workers": sets}}}))
        for query, rows in (("", 50), ("?size=1000", 1000)):
            times = []
            for _ in range(runs):
                started = time.perf_counter()
                page = server.request("GET", f"/ui/workers{query}").content
                times.append((time.perf_counter() - started) * 1000)
                assert page.count(b'name="ids"') == rows
            show(f"page of {rows} of 1000 workers", times, "ms", 300)


def show(name: str, values: list[float], unit: str, target: float | None = None) -> None:
    verdict = "" if target is None else f"  target {target:g} {unit}: {'met' if max(values) <= target else 'MISSED'}"
    median, worst = statistics.median(values), max(values)
    click.echo(f"{name:<34} median {median:7.2f} {unit:<2}  worst {worst:7.2f} {unit:<2}{verdict}")


def compare_registration(urls: list[str], clients: int, runs: int, smg_program: str | None, *, checks: bool) -> None:
    ours, theirs = [], []
    for _ in range(runs):
        with corral() as server:
            if not checks:  # SMG has none
                server.finish(server.accept("PUT", "/fleet", {"models": {MODEL: {"checks": []}}}))
            ours.append(asyncio.run(register(server.url, urls, clients)))
        if smg_program:
            with smg(smg_program) as url:
                theirs.append(asyncio.run(register(url, urls, clients)))
    click.echo("With the default check:" if checks else "With `checks: []`:")
    show(f"{len(urls)} workers, {clients} POST(s) at a time", ours, "s", 5 if len(urls) == 300 else None)
    if theirs:
        show("  the same with SMG", theirs, "s")
        show("  ratio, run by run", [a / b for a, b in zip(ours, theirs, strict=True)], "x", None if checks else 2)


@click.command()
@click.option("--runs", default=5, show_default=True)
@click.option("--workers", default=300, show_default=True)
@click.option(
    "--smg", "smg_program", default=lambda: shutil.which("smg", path=BIN), help="SMG's program, to compare with."
)
def main(runs: int, workers: int, smg_program: str | None) -> None:
    click.echo(f"Python {platform.python_version()}, {psutil.cpu_count()} cores, {runs} runs")
    starts, memories = zip(*(start_and_idle() for _ in range(runs)), strict=True)
    show("serve: start to first answer", list(starts), "s", 3)
    show("serve: idle memory", list(memories), "MB", 150)

    with ExitStack() as stack:
        engines = Process([sys.executable, "-m", "benchmarks.live_engines", workers])
        stack.callback(engines.kill)
        urls = engines.expect(r"engines: (.*)\n")[1].split()
        for clients in _CLIENT_COUNTS:
            compare_registration(urls, clients, runs, smg_program, checks=True)
        compare_registration(urls, _CLIENT_COUNTS[0], runs, smg_program, checks=False)

        render_workers_page(urls[:10], runs * 4)

        server = stack.enter_context(corral())
        engine = HttpEngine().start()
        stack.callback(engine.close)
        worker_id = server.add(engine.url)
        # Held for various times, so that the end falls at every phase of the server's timers.
        drains = [confirm_drain(server, engine, worker_id, 0.1 + run * 0.053) for run in range(runs * 4)]
        show("drain: last request to confirmed", drains, "s", 1)
        show("hung worker to not_ready", [notice_hang(server, engine, worker_id) for _ in range(runs)], "s", 15)


if __name__ == "__main__":
    main()
