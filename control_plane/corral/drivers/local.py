"""Replicas as processes on this machine. They outlive Corral, which finds them again by their records."""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from corral import host
from corral.child_processes import signal_group, start_recorded
from corral.domain.deployment_rights import DeploymentRights
from corral.domain.deployment_specs import most_replicas
from corral.domain.deployments import Deployment
from corral.drivers import log_files, machine, presets
from corral.drivers.base import CannotStart, Driver, Instance, Launch, Observation
from corral.drivers.presets import EngineCommand

CORRAL_WORKER = (sys.executable, "-P", "-m", "corral_worker")
#: From SIGTERM to SIGKILL. A replica has been drained by then.
STOP_SECS = 15.0
_MAX_SHARING = 8


class Record(msgspec.Struct, frozen=True):
    """A pid alone could be another process's by now."""

    pid: int
    start_time: str | None
    boot_id: str
    namespaces: str
    url: str
    ports: tuple[int, ...]
    bootstrap_port: int | None
    gpus: tuple[str, ...]


@dataclass
class _Process:
    record: Record
    #: Set if this Corral process started it. Only then can its exit status be known.
    child: subprocess.Popen[bytes] | None = None
    was_running: bool = False
    stopping_since: float | None = None
    #: How it ended.
    ending: str | None = None


class LocalDriver(Driver):
    name = "local"
    poll_secs = 0.25

    def __init__(self, engines: tuple[str, ...], listen_host: str, records: Path, logs: Path) -> None:
        self.allowed, self._host = engines, listen_host
        self._records, self._logs = records, logs
        self._processes: dict[str, _Process] = {}
        self._kernel = host.kernel()

    @property
    def running(self) -> int:
        return sum(process.ending is None for process in self._processes.values())

    async def observe(self, deployments: Sequence[Deployment]) -> Observation:
        return await asyncio.to_thread(self._observe)

    async def start(self, launch: Launch) -> None:
        if refusal := DeploymentRights(local_engines=self.allowed).refusal(launch.spec):
            raise CannotStart(refusal[1])
        try:
            await asyncio.to_thread(self._start, launch)
        except FileExistsError:
            pass  # another process has started it
        except OSError as error:
            cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
            raise CannotStart(f"its program cannot be started: {cause}") from None

    async def stop(self, name: str) -> None:
        process = self._processes[name]
        if self._has_ended(process):
            self._record_path(name).unlink(missing_ok=True)
            del self._processes[name]
            await asyncio.to_thread(log_files.prune, self._logs, {*self._processes})
        elif process.stopping_since is None:
            process.stopping_since = time.monotonic()
            signal_group(process.record.pid, signal.SIGTERM)
        elif time.monotonic() - process.stopping_since > STOP_SECS:
            signal_group(process.record.pid, signal.SIGKILL)

    async def read_log(self, name: str) -> str | None:
        return await asyncio.to_thread(log_files.read_tail, self._log_path(name))

    def _observe(self) -> Observation:
        names = {path.stem for path in self._records.glob("*.json")}
        for name in names - self._processes.keys():
            # A record that a power cut has left empty is of a process that has ended.
            with suppress(FileNotFoundError, msgspec.DecodeError):
                self._processes[name] = _Process(msgspec.json.decode(self._record_path(name).read_bytes(), type=Record))
        instances = {}
        for name, process in self._processes.items():
            record, has_ended = process.record, self._has_ended(process)
            log_files.rotate(self._log_path(name))
            instances[name] = Instance(
                "exited" if has_ended else "running",
                record.url,
                record.bootstrap_port,
                record.pid,
                record.gpus,
                process.ending,
            )
        return Observation(instances)

    def _has_ended(self, process: _Process) -> bool:
        if process.ending is None:
            process.ending = self._ending(process)
            # An engine's helpers may hold its GPU. If it ended unseen, its group's number may be another's by now.
            if (
                process.ending
                and process.was_running
                and host.start_time(process.record.pid) in (None, process.record.start_time)
            ):
                signal_group(process.record.pid, signal.SIGKILL)
            process.was_running = process.ending is None
        return process.ending is not None

    def _ending(self, process: _Process) -> str | None:
        record = process.record
        if process.child:
            return None if (status := process.child.poll()) is None else describe_exit(status)
        is_same_kernel = (record.boot_id, record.namespaces) == (self._kernel.boot_id, self._kernel.namespaces)
        if not is_same_kernel:
            return "ended with its machine or container"
        return None if record.start_time and host.is_running(record.pid, record.start_time) else "has exited"

    def _start(self, launch: Launch) -> None:
        spec, role = launch.spec, launch.role
        others = {name: process.record for name, process in self._processes.items() if process.ending is None}
        wanted_gpus = spec.by_role[role].gpus
        gpus = machine.free_gpus(wanted_gpus or 0, {gpu: name for name in others for gpu in others[name].gpus})
        taken = {port: name for name in others for port in others[name].ports}
        fixed = presets.fixed_port(spec, role)
        port = machine.free_port(self._host, taken) if fixed is None else machine.require_port(self._host, fixed, taken)
        command = EngineCommand(spec, role, self._host, port, machine.free_port(self._host, {*taken, port}))
        program, *arguments = command.words([*CORRAL_WORKER, *_sharing_options(launch)])
        env = machine.environment(launch.secret_variables) | command.variables
        env |= {} if wanted_gpus is None else {machine.GPUS_VARIABLE: ",".join(gpus)}
        env |= {presets.NIXL_HOST_VARIABLE: self._host} if command.uses_nixl else {}
        env.setdefault("PYTHONUNBUFFERED", "1")  # or a crash would lose the log's last lines
        url, ports = presets.url_of(spec.engine_kind, self._host, port), (port, command.bootstrap_port)

        def record_of(pid: int) -> Record:
            identity = pid, host.start_time(pid), self._kernel.boot_id, self._kernel.namespaces
            return Record(*identity, url, ports, command.registered_bootstrap_port, gpus)

        child = self._spawn(launch.name, [machine.find_program(program), *arguments], env, record_of)
        self._processes[launch.name] = _Process(record_of(child.pid), child, was_running=True)

    def _spawn(
        self, name: str, words: list[str], env: dict[str, str], record_of: Callable[[int], Record]
    ) -> subprocess.Popen[bytes]:
        self._logs.mkdir(parents=True, exist_ok=True)
        with self._log_path(name).open("ab") as log:
            options = {"env": env, "stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            try:
                return start_recorded(words, lambda pid: self._write_record(name, record_of(pid)), **options)
            except OSError as error:
                if not isinstance(error, FileExistsError):
                    self._record_path(name).unlink(missing_ok=True)
                raise

    def _write_record(self, name: str, record: Record) -> None:
        self._records.mkdir(exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=self._records) as draft:
            draft.write(msgspec.json.encode(record))
            draft.flush()
            # link() fails if the file exists, so of two processes that start a replica only one runs it.
            os.link(draft.name, self._record_path(name))

    def _record_path(self, name: str) -> Path:
        return self._records / f"{name}.json"

    def _log_path(self, name: str) -> Path:
        return self._logs / f"{name}.log"


def describe_exit(status: int) -> str:
    return (
        f"exited with status {status}"
        if status >= 0
        else f"was ended by signal {-status} ({signal.strsignal(-status)})"
    )


def _sharing_options(launch: Launch) -> list[str]:
    """With no GPU of its own, Corral's worker leaves memory for the deployment's other replicas."""
    spec = launch.spec
    if launch.role == "encode" or spec.by_role[launch.role].gpus:
        return []
    caches = [
        most_replicas(one.replicas) + spec.rollout.max_surge for role, one in spec.by_role.items() if role != "encode"
    ]
    return ["--memory-share", f"{1 / min(max(sum(caches), 1), _MAX_SHARING):.3f}"]
