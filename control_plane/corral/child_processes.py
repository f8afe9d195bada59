"""Starting a program only once its pid is on record, so that no crash leaves one running that nobody knows of."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

# Waits for one byte, then becomes the program. If the parent dies first, the pipe closes and nothing is run.
_GATE = """
import os, signal, sys
gate, report = int(sys.argv[1]), int(sys.argv[2])
if not os.read(gate, 1):
    sys.exit("Corral stopped before it had recorded this process")
os.close(gate)
os.set_inheritable(report, False)
for number in (signal.SIGPIPE, signal.SIGXFSZ):
    signal.signal(number, signal.SIG_DFL)
try:
    os.execv(sys.argv[3], sys.argv[3:])
except OSError as error:
    os.write(report, str(error.errno).encode())
"""


def start_recorded(command: Sequence[str], record: Callable[[int], None], **options: Any) -> subprocess.Popen[bytes]:
    """In a session of its own. It blocks for a few milliseconds, and raises what `record` or the exec raises."""
    (gate, opener), (errors, report) = os.pipe(), os.pipe()
    with open(opener, "wb", buffering=0) as opening, open(errors, "rb") as failure:  # noqa: PTH123
        try:
            gated = [sys.executable, "-I", "-S", "-c", _GATE, str(gate), str(report), *command]
            process = subprocess.Popen(gated, pass_fds=(gate, report), start_new_session=True, **options)
        finally:
            os.close(gate)
            os.close(report)
        try:
            record(process.pid)
            opening.write(b"1")
            if number := failure.read():
                raise OSError(int(number), os.strerror(int(number)))
        except BaseException:
            process.kill()
            process.wait()
            raise
    return process


def signal_group(leader: int, number: signal.Signals) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)
