"""Worker processes that `corral up` starts on this machine."""

import asyncio
import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from corral.domain.errors import StartupError

_LISTENING = "listening on "
_STOP_SECS = 10


@dataclass(frozen=True)
class LocalPlan:
    model: str
    count: int
    devices: tuple[str, ...]
    cache_mb: int | None

    def arguments(self, index: int) -> list[str]:
        """One worker's share of the cores, the devices, and each device's cache memory."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        assigned = [self.devices[i % len(self.devices)] for i in range(self.count)]
        options = {
            "--model": self.model,
            "--host": "127.0.0.1",
            "--port": 0,
            "--device": assigned[index],
            "--threads": max(cores // self.count, 1),
        }
        sharing = assigned.count(assigned[index])
        options |= (
            {"--cache-mb": max(self.cache_mb // sharing, 1)} if self.cache_mb else {"--memory-share": 1 / sharing}
        )
        return [f"{flag}={value}" for flag, value in options.items()]


class LocalWorker:
    def __init__(self, name: str, process: asyncio.subprocess.Process, log_path: Path) -> None:
        self.name = name
        self.process = process
        self.log_path = log_path

    @classmethod
    async def start(cls, plan: LocalPlan, index: int, log_dir: Path) -> "LocalWorker":
        log_dir.mkdir(exist_ok=True)  # noqa: ASYNC240
        log_path = log_dir / f"worker-{index + 1}.log"
        with log_path.open("w") as log:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "corral_worker", "--exit-with-stdin", *plan.arguments(index)),
                # The pipe closes however this process ends, and the worker goes with it.
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=log,
                env={name: value for name, value in os.environ.items() if not _is_withheld(name)},
                # Ctrl-C must not reach the worker before its streams have finished.
                start_new_session=True,
            )
        return cls(f"worker {index + 1}", process, log_path)

    async def url(self) -> str:
        assert self.process.stdout
        line = (await self.process.stdout.readline()).decode()
        if not line.startswith(_LISTENING):
            raise await self.failure()
        return line.removeprefix(_LISTENING).strip()

    async def failure(self) -> StartupError:
        """Wait for the process to end, and give its last words."""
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
    """A local worker needs none of Corral's secrets, and must not register itself anywhere."""
    return name.startswith("CORRAL_") and name.endswith(("_KEY", "_URL", "_REGISTER"))
