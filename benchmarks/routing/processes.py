"""Routers and engines as real processes, and what the OS says they use."""

import os
import shlex
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import click
import psutil

from benchmarks.routing.chats import MODEL
from tests.support.corral import Corral
from tests.support.processes import CORRAL, Process
from tests.support.smg import Smg
from tests.support.waiting import wait_for

#: The most that Corral may take, as a multiple of the baseline's time.
BASELINE_TARGET = 1.05

corral_flags_option = click.option(
    "--corral-flags",
    default="",
    callback=lambda context, option, value: shlex.split(value),
    help='More flags for `corral serve`, as in "--policy least_load".',
)


class Router:
    def __init__(self, server: Any) -> None:
        self.server = server
        self.pid: int = server.pid
        #: What its clients send.
        self.key = ""
        self.port = int(server.url.rpartition(":")[2])

    def cpu_secs(self) -> float:
        """User and system time so far, of children that have ended too."""
        times = [process.cpu_times() for process in self._tree()]
        return float(sum(used.user + used.system + used.children_user + used.children_system for used in times))

    def resident_mb(self) -> float:
        return float(sum(process.memory_info().rss for process in self._tree()) / 1e6)

    def _tree(self) -> list[Any]:
        root = psutil.Process(self.pid)
        return [root, *root.children(recursive=True)]


@contextmanager
def start_router(name: str, urls: Sequence[str], flags: Sequence[object] = ()) -> Iterator[Router]:
    """`corral`, `baseline` or `smg`, with all these workers ready."""
    arguments = [*flags, "--worker-urls", *urls]
    with ExitStack() as stack:
        if name == "smg":
            server = Smg(*arguments)
        else:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            server = Corral(folder, *arguments, program=CORRAL if name == "corral" else _baseline())
        stack.callback(server.kill)
        stack.callback(_kill_children, server.pid)
        wait_for(lambda: _count_ready(server) == len(urls), lambda: f"the workers of {name}:\n{server.output}", 300)
        if name == "smg" and urls[0].startswith("grpc"):
            server.wait_models([MODEL])
        yield Router(server)


@contextmanager
def start_engines(module: str, *arguments: object) -> Iterator[tuple[list[str], Any]]:
    """The engines' URLs, and their process."""
    process = Process([sys.executable, "-m", f"benchmarks.routing.engines.{module}", *arguments])
    try:
        yield process.expect(r"engines: (.*)\n")[1].split(), process
    finally:
        process.kill()


def load_polling(secs: int) -> list[object]:
    return ["--load-monitor-interval", secs]


def _kill_children(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        (parent := psutil.Process(pid)).suspend()  # or it would replace them
        for child in parent.children():
            child.kill()


def _baseline() -> list[str]:
    if not (program := os.environ.get("BASELINE")):
        raise click.UsageError("Set BASELINE to the `corral` program of the version to compare with.")
    return [program]


def _count_ready(server: Any) -> int:
    time.sleep(0.25)  # listing a large fleet all the time would slow its registration
    return sum(worker["status"] == "ready" for worker in server.request("GET", "/workers").json()["workers"])
