"""Running an operator's program from --hooks-dir, never through a shell."""

import asyncio
import os
import signal
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from corral import host
from corral.child_processes import signal_group, start_recorded
from corral.domain.declarations import Program
from corral.domain.errors import InvalidRequest

MAX_OUTPUT_BYTES = 16 << 20
_KEPT_OUTPUT_BYTES = 64 << 10
_POLL_SECS = 0.05
_TERMINATE_SECS = 3.0


class BadProgram(InvalidRequest):
    code = "bad_program"


@dataclass(frozen=True)
class Exit:
    #: Negative for a signal. None if Corral ended it.
    status: int | None
    is_too_long: bool
    #: The end of its stdout and stderr.
    output: str


@dataclass(frozen=True)
class HooksDir:
    path: Path | None = None

    def find(self, name: str) -> Path:
        if self.path is None:
            raise BadProgram("exec steps are refused, since this Corral process was started without --hooks-dir")
        root = Path(os.path.realpath(self.path))
        file = Path(os.path.realpath(root / name))
        if not file.is_relative_to(root):
            raise BadProgram(f"{name!r} leads outside --hooks-dir")
        if not os.access(file, os.F_OK) or not file.is_file():
            raise BadProgram(f"--hooks-dir has no program {name!r}. Arguments go in args")
        if not os.access(file, os.X_OK):
            raise BadProgram(f"{name!r} in --hooks-dir is not executable: chmod +x it")
        return file


class Programs:
    def __init__(self, hooks_dir: HooksDir, pid_dir: Path) -> None:
        self._hooks_dir = hooks_dir
        self._pid_dir = pid_dir

    async def run(self, program: Program, stdin: bytes, key: str, timeout_secs: float) -> Exit:
        """Cancelling this ends the program's process group. What it leaves running when it exits is left alone."""
        file, pid_file = self._hooks_dir.find(program.program), self._pid_dir / f"{key}.pid"
        await _end_orphan(pid_file)
        env = {name: value for name, value in os.environ.items() if not name.startswith("CORRAL_")}
        # Files, since a pipe would stay open for as long as a server that the program starts.
        with tempfile.TemporaryFile() as source, tempfile.TemporaryFile() as sink:
            source.write(stdin)
            source.seek(0)
            try:
                process = start_recorded(
                    [str(file), *program.args],
                    partial(_record_pid, pid_file),
                    stdin=source,
                    stdout=sink,
                    stderr=sink,
                    cwd=self._hooks_dir.path,
                    env=env | {"CORRAL_IDEMPOTENCY_KEY": key},
                )
            except OSError as error:
                pid_file.unlink(missing_ok=True)
                advice = "Its first line must be #! and an interpreter, and end without a carriage return"
                raise BadProgram(f"{program.program} cannot be started: {error.strerror}. {advice}") from None
            try:
                deadline = time.monotonic() + timeout_secs
                while True:
                    status, size = process.poll(), os.fstat(sink.fileno()).st_size
                    if status is not None or size > MAX_OUTPUT_BYTES or time.monotonic() > deadline:
                        tail = os.pread(sink.fileno(), _KEPT_OUTPUT_BYTES, max(size - _KEPT_OUTPUT_BYTES, 0))
                        return Exit(status, size > MAX_OUTPUT_BYTES, tail.decode(errors="replace"))
                    await asyncio.sleep(_POLL_SECS)
            finally:
                if process.returncode is None:
                    await _end_group(process.pid, lambda: process.poll() is None)
                pid_file.unlink(missing_ok=True)


def _record_pid(pid_file: Path, pid: int) -> None:
    pid_file.parent.mkdir(parents=True, exist_ok=True)
    pid_file.write_text(f"{pid} {host.start_time(pid)} {host.kernel().boot_id}")


async def _end_orphan(pid_file: Path) -> None:
    """A run of the same step may have outlived a crash of Corral, and two must not run at once."""
    try:
        pid, started, boot_id = pid_file.read_text().split(" ")  # noqa: ASYNC240
    except (FileNotFoundError, ValueError):
        return
    if boot_id == host.kernel().boot_id and host.is_running(int(pid), started):
        await _end_group(int(pid), lambda: bool(host.is_running(int(pid), started)))


async def _end_group(leader: int, is_running: Callable[[], bool]) -> None:
    try:
        signal_group(leader, signal.SIGTERM)
        for _ in range(round(_TERMINATE_SECS / _POLL_SECS)):
            if is_running():
                await asyncio.sleep(_POLL_SECS)
    finally:
        signal_group(leader, signal.SIGKILL)
