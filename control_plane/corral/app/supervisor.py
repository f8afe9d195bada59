"""Starting the processes that serve the port, replacing those that die, and stopping them."""

import asyncio
import logging
import socket
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from corral.app.processes.channel import Channel, ChannelClosed
from corral.app.processes.counters import Counters, size_for
from corral.app.settings import Settings
from corral.app.wiring import ControlPlane
from corral.domain.errors import StartupError
from corral.drivers.local import describe_exit
from corral.jobs.periodic import repeat, stop
from corral.store.database import Changes
from corral.telemetry.merging import MergedMetrics
from corral.telemetry.metrics import Metric, counter, single
from corral_common.shm import scratch_folder

log = logging.getLogger(__name__)

_COMMAND = (sys.executable, "-P", "-m", "corral.app.router_process")
_ANSWER_SECS = 3.0
# A process that dies sooner than this after its start is replaced after a pause that grows.
_SOUND_SECS, _MAX_PAUSE_SECS = 30.0, 30.0
# After its grace period, for a process's last writes.
_EXIT_SECS = 20.0
_ABORT_SECS = 5.0
# A second apart. Counting looks, and not time, spares the processes when the whole machine has been paused.
_MAX_FROZEN_LOOKS = 30


@dataclass
class _Child:
    process: asyncio.subprocess.Process
    channel: Channel
    started_at: float = field(default_factory=time.monotonic)
    frozen_looks: int = 0

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            self.process.kill()


class Supervisor:
    def __init__(self, settings: Settings, listener: socket.socket) -> None:
        self._settings, self._listener = settings, listener
        self._memory = tempfile.TemporaryFile(dir=scratch_folder())  # noqa: SIM115
        self._memory.truncate(size_for(settings.router_processes))
        self._counters = Counters(self._memory.fileno(), settings.router_processes)
        self._children: dict[int, _Child] = {}
        self._keepers: list[asyncio.Task[None]] = []
        self._plane: ControlPlane | None = None
        self._serving: set[int] = set()
        self._started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._merged, self._scraping, self._restarts = MergedMetrics(), asyncio.Lock(), 0

    async def __aenter__(self) -> Self:
        """The processes load their code while this one opens the database."""
        for row in range(self._settings.router_processes):
            await self._spawn(row)
        return self

    async def __aexit__(self, *_: object) -> None:
        await stop(self._keepers)
        for child in self._children.values():
            child.kill()
            await child.process.wait()
        self._memory.close()

    async def start(self, plane: ControlPlane) -> None:
        """Returns once they all serve. Raises `StartupError` if one cannot."""
        self._plane = plane
        plane.fleet.database.on_commit(self._on_own_commit)
        self._keepers = [asyncio.create_task(self._keep(row)) for row in self._children]
        self._keepers.append(asyncio.create_task(repeat(self._kill_frozen, 1)))
        await self._started

    async def stop(self) -> int:
        """Returns the number of requests that are still open."""
        await stop(self._keepers)
        self._listener.close()
        for row, child in self._children.items():
            if row not in self._responsive:
                with suppress(ProcessLookupError):
                    child.process.terminate()
        return sum((await self._ask_all("stop")).values())

    def abort(self) -> None:
        for child in self._children.values():
            child.channel.tell("abort")
            asyncio.get_running_loop().call_later(_ABORT_SECS, child.kill)

    async def wait(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.shutdown_grace_period_secs + _EXIT_SECS):
                await asyncio.gather(*(child.process.wait() for child in self._children.values()))

    async def _spawn(self, row: int) -> None:
        own_end, its_end = socket.socketpair()
        descriptors = its_end.fileno(), self._listener.fileno(), self._memory.fileno()
        with its_end:
            arguments = map(str, (row, self._settings.router_processes, *descriptors))
            # In a session of its own, so that Ctrl-C reaches only the supervisor.
            process = await asyncio.create_subprocess_exec(
                *_COMMAND, *arguments, pass_fds=descriptors, start_new_session=True
            )
        channel = Channel(
            {
                "ready": lambda: self._record_ready(row),
                "failed": self._record_failure,
                "committed": self._on_commit,
                "catch_up": lambda: self._nudge_all(is_awaited=True),
                "metrics": self._metrics,
            }
        )
        self._children[row] = _Child(process, channel)
        await channel.open(own_end)

    async def _keep(self, row: int) -> None:
        pause = 0.0
        while True:
            child = self._children[row]
            child.channel.tell("start", self._settings)
            ending = describe_exit(await child.process.wait())
            self._serving.discard(row)
            self._counters.clear(row)
            self._merged.retire(child.process.pid)
            if not self._started.done():
                await child.channel.closed.wait()
                await asyncio.sleep(0)  # for its last message
                self._record_failure(f"A router process {ending} as it started")
            if self._started.exception():
                return
            log.warning("Router process %d (pid %d) %s, and is replaced", row + 1, child.process.pid, ending)
            is_sound = time.monotonic() - child.started_at > _SOUND_SECS
            await asyncio.sleep(0 if is_sound else pause)
            pause, self._restarts = min(2 * pause + 0.5, _MAX_PAUSE_SECS) if not is_sound else 0, self._restarts + 1
            await self._spawn_with_retries(row)

    async def _spawn_with_retries(self, row: int) -> None:
        while True:
            try:
                return await self._spawn(row)
            except OSError as error:
                log.error("Router process %d cannot be started: %s", row + 1, error)
                await asyncio.sleep(_ANSWER_SECS)

    async def _kill_frozen(self) -> None:
        for row in self._serving:
            child = self._children[row]
            child.frozen_looks = child.frozen_looks + 1 if self._counters.is_frozen(row) else 0
            if child.frozen_looks == _MAX_FROZEN_LOOKS:
                log.error("Router process %d (pid %d) has stopped responding", row + 1, child.process.pid)
                child.kill()

    @property
    def _responsive(self) -> list[int]:
        return [row for row in self._serving if not self._counters.is_frozen(row)]

    def _record_ready(self, row: int) -> None:
        self._serving.add(row)
        if len(self._serving) == len(self._children) and not self._started.done():
            self._started.set_result(None)

    def _record_failure(self, message: str) -> None:
        if not self._started.done():
            self._started.set_exception(StartupError(message))
        elif not self._started.exception():
            log.error("A router process could not start: %s", message)

    def _on_own_commit(self, changes: Changes) -> None:
        if changes.revision is not None:
            self._nudge_all(is_awaited=False)

    def _on_commit(self, has_snapshot: bool, due_jobs: Mapping[str, float]) -> None:
        assert self._plane
        if has_snapshot:
            self._plane.fleet.feed.nudge()
            self._nudge_all(is_awaited=False)
        # With Redis, the process has woken a runner itself.
        if self._plane.runner and not self._settings.redis_url:
            for job_id, delay_secs in due_jobs.items():
                self._plane.runner.dispatch(job_id, delay_secs)

    def _nudge_all(self, *, is_awaited: bool) -> None:
        for row in self._serving:
            self._children[row].channel.tell("nudge", is_awaited)

    async def _metrics(self) -> list[Metric]:
        from corral.telemetry.exposition import gather  # late, to keep start-up quick and small

        assert self._plane
        # One at a time, so that no counter goes back between two scrapes.
        async with self._scraping:
            theirs = await self._ask_all("own_metrics")
            own = gather(self._plane.app.metrics)
            own.append(single("corral_router_processes", "The processes that serve the port.", len(self._responsive)))
            own.append(counter("corral_router_restarts_total", "Those that were replaced.", (), {(): self._restarts}))
            return self._merged.merge(own, theirs)

    async def _ask_all(self, call: Literal["stop", "own_metrics"]) -> dict[int, Any]:
        """By pid, from those that answer in time."""
        answers = {}

        async def ask(child: _Child) -> None:
            with suppress(ChannelClosed, TimeoutError):
                answers[child.process.pid] = await asyncio.wait_for(child.channel.ask(call), _ANSWER_SECS)

        await asyncio.gather(*(ask(self._children[row]) for row in self._responsive))
        alive = {self._children[row].process.pid for row in self._serving}
        return {pid: answer for pid, answer in answers.items() if pid in alive}
