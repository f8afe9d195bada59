#!/usr/bin/env python3
"""Stops the local `corral worker` on a port, and starts a new one. It is safe to run twice, as a hook must be.

As a hook, it reads the worker and the `model` param from stdin. By hand: restart_worker.py PORT [MODEL].
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

RUN_DIR = Path(tempfile.gettempdir()) / f"corral-example-workers-{os.getuid()}"


def is_worker(pid: int, port: str) -> bool:
    with suppress(OSError):
        return f"\0--port\0{port}\0" in Path(f"/proc/{pid}/cmdline").read_text()
    return False


def stop(port: str) -> None:
    with suppress(FileNotFoundError):
        pid = int((RUN_DIR / f"{port}.pid").read_text())
        if is_worker(pid, port):
            os.kill(pid, signal.SIGTERM)
        while is_worker(pid, port):
            time.sleep(0.1)


def start(port: str, model: str) -> None:
    command = ["corral", "worker", "--port", port, "--model", model, "--served-model-name", "chat"]
    # A session and a log of its own, so that it outlives this hook.
    with (RUN_DIR / f"{port}.log").open("a") as log:
        worker = subprocess.Popen(
            [*command, "--threads", "1", "--cache-mb", "256"], stdout=log, stderr=log, start_new_session=True
        )
    (RUN_DIR / f"{port}.pid").write_text(str(worker.pid))
    print(f"started {model} on port {port}")


def main() -> None:
    if sys.argv[1:]:
        port, model = sys.argv[1], "".join(sys.argv[2:3])
    else:
        told = json.load(sys.stdin)
        port, model = str(urlsplit(told["worker"]["url"]).port), told["params"]["model"]
    RUN_DIR.mkdir(mode=0o700, exist_ok=True)
    stop(port)
    if model:
        start(port, model)


if __name__ == "__main__":
    main()
