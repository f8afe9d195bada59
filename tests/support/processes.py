"""Real processes, with their output in a file."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import forking
from tests.support.waiting import wait_for

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
CORRAL = [str(BIN / "corral")]


def environment(extra=None):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("CORRAL_")}
    # A developer's own current context must not get the tests' commands.
    inherited["CORRAL_CONFIG"] = os.devnull
    return inherited | {"PYTHONUNBUFFERED": "1"} | {name: str(value) for name, value in (extra or {}).items()}


def run_corral(*arguments, env=None):
    command = [*CORRAL, *map(str, arguments)]
    start = forking.start if Process.forks else subprocess.Popen
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        process = start(command, env=environment(env), stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr)
        try:
            code = process.wait(180)
        finally:
            process.kill()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(command, code, stdout.read(), stderr.read())


class Process:
    #: Set by the tests, and not by the benchmarks, which measure whole starts.
    forks = False

    def __init__(self, command, env=None, *, cwd=ROOT, user=None):
        self._log = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        command = list(map(str, command))
        options = {"stdin": subprocess.DEVNULL, "stdout": self._log, "stderr": self._log, "cwd": cwd}
        if self.forks and user is None:
            self.popen = forking.start(command, environment(env), **options)
        else:
            self.popen = subprocess.Popen(command, env=environment(env), user=user, **options)
        self.pid = self.popen.pid

    @property
    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    @property
    def is_running(self):
        return self.popen.poll() is None

    def expect(self, pattern, timeout=120):
        def found():
            was_running = self.is_running
            match = re.search(pattern, self.output)
            assert match or was_running, f"The process ended before printing {pattern!r}:\n{self.output}"
            return match

        return wait_for(found, lambda: f"{pattern!r} in:\n{self.output}", timeout)

    def signal(self, number):
        self.popen.send_signal(number)

    def wait(self):
        return self.popen.wait(60)

    def terminate(self):
        self.signal(signal.SIGTERM)
        return self.wait()

    def kill(self):
        self.popen.kill()
        self.wait()


class WorkerProcess(Process):
    """Corral's own worker."""

    def __init__(self, model, *arguments):
        super().__init__([*CORRAL, "worker", "--model", model, "--port", 0, "--threads", 1, *arguments])
        self.url = self.expect(r"listening on (\S+)\n")[1]
