"""The driver of `corral up`'s deployment. Its replicas share this machine by a plan, and end with this process."""

import asyncio
import json
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from corral.app.local_workers import LocalPlan
from corral.domain.deployments import Deployment
from corral.domain.errors import StartupError
from corral.drivers import log_files, machine
from corral.drivers.base import Driver, Instance, Launch, Observation
from corral.drivers.local import CORRAL_WORKER, describe_exit

_STOP_SECS = 10


@dataclass
class LocalWorker:
    replica: str
    #: Such as `worker 1`. A replacement takes over its predecessor's.
    name: str
    process: asyncio.subprocess.Process
    log_path: Path
    stopping_since: float | None = None
    #: Its URL once it has bound its port, or None if it exits first.
    url: asyncio.Task[str | None] = field(init=False)

    def __post_init__(self) -> None:
        self.url = asyncio.create_task(self._read_url())

    async def failure(self) -> StartupError:
        """Wait for the process to end, and return the error that it printed, or else its exit status."""
        status = await self.process.wait()
        last_line = (log_files.read_tail(self.log_path) or "").strip().rpartition("\n")[2]
        if last_line.startswith("Error: "):
            return StartupError(last_line.removeprefix("Error: "))
        return StartupError(f"{self.name} ended with status {status}; its log is {self.log_path}")

    def stop(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()
        self.stopping_since = self.stopping_since or time.monotonic()
        if self.process.returncode is None and time.monotonic() - self.stopping_since > _STOP_SECS:
            self.process.kill()

    async def _read_url(self) -> str | None:
        assert self.process.stdout
        line = await self.process.stdout.readline()
        return str(json.loads(line)["url"]) if line else None


class UpDriver(Driver):
    name = "up"
    poll_secs = 0.25

    def __init__(self, plan: LocalPlan, log_dir: Path) -> None:
        self.plan, self.log_dir = plan, log_dir
        #: Each worker, as it is started.
        self.started: asyncio.Queue[LocalWorker] = asyncio.Queue()
        #: That of the deployment which this process has declared. An earlier one may still be stored.
        self.uid: str | None = None
        #: Until then an exit ends `corral up` with the worker's own error, and the controller must not replace it.
        self.has_come_up = False
        self._workers: dict[str, LocalWorker] = {}
        self._logs_begun: set[Path] = set()

    async def observe(self, deployments: Sequence[Deployment]) -> Observation:
        instances = {}
        for replica, worker in self._workers.items():
            log_files.rotate(worker.log_path)
            url, pid = worker.url.result() if worker.url.done() else None, worker.process.pid
            if (status := worker.process.returncode) is None or not (self.has_come_up or worker.stopping_since):
                instances[replica] = Instance("running" if url else "pending", url, pid=pid)
            else:
                instances[replica] = Instance("exited", pid=pid, note=describe_exit(status))
        return Observation(instances)

    async def start(self, launch: Launch) -> None:
        if launch.deployment.uid != self.uid or launch.name in self._workers:
            return
        # Workers beyond the plan, in a restart or after scaling, get the shares of the planned ones in turn.
        planned = [index for index, role in enumerate(self.plan.roles) if role == launch.role]
        noun = self.plan.name(planned[0]).split()[0]
        in_use = {worker.name for worker in self._workers.values() if worker.process.returncode is None}
        number = next(number for number in count(1) if f"{noun} {number}" not in in_use)
        log_path = self.log_dir / f"{noun}-{number}.log"
        self.log_dir.mkdir(exist_ok=True)
        with log_path.open("a") as log:
            if log_path not in self._logs_begun:
                log.truncate(0)
                self._logs_begun.add(log_path)
            process = await asyncio.create_subprocess_exec(
                *CORRAL_WORKER,
                *("--exit-with-stdin", "--print-json"),
                *self.plan.arguments(planned[(number - 1) % len(planned)]),
                # The worker exits when this pipe closes, so it never outlives this process.
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=log,
                env=machine.environment(launch.secret_variables),
                # Ctrl-C must not reach the worker before its streams have finished.
                start_new_session=True,
            )
        self._workers[launch.name] = LocalWorker(launch.name, f"{noun} {number}", process, log_path)
        self.started.put_nowait(self._workers[launch.name])

    async def stop(self, name: str) -> None:
        self._workers[name].stop()
        if self._workers[name].process.returncode is not None:
            del self._workers[name]

    async def read_log(self, name: str) -> str | None:
        return log_files.read_tail(self._workers[name].log_path)

    async def close(self) -> None:
        self.uid, workers = None, list(self._workers.values())
        for worker in workers:
            worker.stop()
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*(worker.process.wait() for worker in workers)), _STOP_SECS)
        for worker in workers:
            if worker.process.returncode is None:
                worker.process.kill()
                await worker.process.wait()
