"""Worker processes that `corral up` starts on this machine."""

import asyncio
import json
import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from corral.domain.errors import StartupError
from corral.domain.specs import Role

_COMMAND = (sys.executable, "-P", "-m", "corral_worker", "--exit-with-stdin", "--print-json")
_STOP_SECS = 10
MAX_WORKERS = 64
_ROLES: dict[str, Role] = {"e": "encode", "p": "prefill", "d": "decode"}


def parse_topology(text: str) -> tuple[Role, ...]:
    """Each worker's role, from `2` or `2e1p1d`. Raises `ValueError`."""
    counts: dict[Role, int]
    parts = re.findall(r"([0-9]+)([epd])", text.lower())
    if text.isdecimal():
        counts = {"regular": int(text)}
    elif parts and "".join(map("".join, parts)) == text.lower() and len({letter for _, letter in parts}) == len(parts):
        counts = dict.fromkeys(_ROLES.values(), 0) | {_ROLES[letter]: int(count) for count, letter in parts}
        if missing := [role for role, count in counts.items() if not count and role != "encode"]:
            raise ValueError(f"{text!r} has no {' and no '.join(missing)} worker, so it could serve nothing")
    else:
        raise ValueError(f"{text!r} is neither a number of workers nor a count for each role, such as 1p1d or 2e1p1d")
    if not 1 <= sum(counts.values()) <= MAX_WORKERS:
        raise ValueError(f"{text!r} is not from 1 to {MAX_WORKERS} workers")
    return tuple(role for role, count in counts.items() for _ in range(count))


@dataclass(frozen=True)
class LocalPlan:
    model: str
    roles: tuple[Role, ...]
    devices: tuple[str, ...]
    cache_mb: int | None
    message_mb: int

    @property
    def count(self) -> int:
        return len(self.roles)

    def name(self, index: int) -> str:
        role = self.roles[index]
        return f"{'worker' if role == 'regular' else role} {self.roles[: index + 1].count(role)}"

    def arguments(self, index: int) -> list[str]:
        """One worker's share of the cores, the devices, and each device's cache memory."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        assigned = [self.devices[i % len(self.devices)] for i in range(self.count)]
        role = self.roles[index]
        options = {
            "--model": self.model,
            "--role": role,
            "--host": "127.0.0.1",
            "--port": 0,
            "--grpc-max-message-mb": self.message_mb,
            "--device": assigned[index],
            "--threads": max(cores // self.count, 1),
        }
        if role in ("encode", "prefill"):
            options["--bootstrap-port"] = 0  # the router learns which one it got
        if role != "encode":  # which has no KV cache
            caches = [device for device, other in zip(assigned, self.roles, strict=True) if other != "encode"]
            sharing = caches.count(assigned[index])
            options |= (
                {"--cache-mb": max(self.cache_mb // sharing, 1)} if self.cache_mb else {"--memory-share": 1 / sharing}
            )
        return [f"{flag}={value}" for flag, value in options.items()]


class LocalWorker:
    def __init__(self, name: str, role: Role, process: asyncio.subprocess.Process, log_path: Path) -> None:
        self.name = name
        self.role = role
        self.process = process
        self.log_path = log_path

    @classmethod
    async def start(cls, plan: LocalPlan, index: int, log_dir: Path) -> "LocalWorker":
        log_dir.mkdir(exist_ok=True)  # noqa: ASYNC240
        name = plan.name(index)
        log_path = log_dir / f"{name.replace(' ', '-')}.log"
        with log_path.open("w") as log:
            process = await asyncio.create_subprocess_exec(
                *_COMMAND,
                *plan.arguments(index),
                # The worker exits when this pipe closes, so it never outlives this process.
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=log,
                env={name: value for name, value in os.environ.items() if not _is_withheld(name)},
                # Ctrl-C must not reach the worker before its streams have finished.
                start_new_session=True,
            )
        return cls(name, plan.roles[index], process, log_path)

    async def url(self) -> str:
        """Wait until the worker has bound its port. Raises `StartupError` if it exits first."""
        assert self.process.stdout
        if not (line := await self.process.stdout.readline()):
            raise await self.failure()
        return str(json.loads(line)["url"])

    async def failure(self) -> StartupError:
        """Wait for the process to end, and return the error that it printed, or else its exit status."""
        status = await self.process.wait()
        last_line = self.log_path.read_text(errors="replace").strip().rpartition("\n")[2]
        if last_line.startswith("Error: "):
            return StartupError(last_line.removeprefix("Error: "))
        return StartupError(f"{self.name} ended with status {status}; its log is {self.log_path}")

    async def stop(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()
        with suppress(TimeoutError):
            await asyncio.wait_for(self.process.wait(), _STOP_SECS)
        if self.process.returncode is None:
            self.process.kill()
            await self.process.wait()


def _is_withheld(name: str) -> bool:
    """A local worker needs none of Corral's secrets, must not register itself, and cannot share a port."""
    return name.startswith("CORRAL_") and name.endswith(
        ("_KEY", "_URL", "_REGISTER", "_BOOTSTRAP_PORT", "_METRICS_PORT")
    )
