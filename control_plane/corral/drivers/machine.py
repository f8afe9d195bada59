"""What this machine gives a replica: ports, GPUs and an environment."""

import os
import random
import shutil
import socket
import subprocess
import sys
from collections.abc import Collection, Mapping
from pathlib import Path

from corral.drivers.base import CannotStart

# Below the range that the kernel gives to outgoing connections, so that none takes a port while an engine loads.
_PORTS = range(20_000, 30_000)
_PORT_TRIES = 200
_WITHHELD_ENDINGS = ("_KEY", "_URL", "_REGISTER", "_BOOTSTRAP_PORT", "_METRICS_PORT")
_WITHHELD = ("PGPASSWORD", "PGPASSFILE", "PGSSLKEY", "OTEL_EXPORTER_OTLP_HEADERS", "OTEL_EXPORTER_OTLP_TRACES_HEADERS")
GPUS_VARIABLE = "CUDA_VISIBLE_DEVICES"


def environment(secret_variables: Collection[str] = ()) -> dict[str, str]:
    """A replica needs none of Corral's secrets, must not register itself, and cannot share a port."""

    def is_withheld(name: str) -> bool:
        is_own = name.startswith("CORRAL_") and name.endswith(_WITHHELD_ENDINGS)
        return is_own or name in _WITHHELD or name in secret_variables

    return {name: value for name, value in os.environ.items() if not is_withheld(name)}


def find_program(name: str) -> str:
    """Also beside Corral's own Python, whose environment may not have been activated."""
    folders = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
    if found := shutil.which(name, path=folders):
        return found
    problem = "is not an executable file" if os.sep in name else "is not on Corral's PATH"
    advice = ". No shell is used, so each argument is an item of its own" if " " in name else ""
    raise CannotStart(f"the program {name[:200]!r} {problem}{advice}")


def free_port(host: str, taken: Collection[int]) -> int:
    """`taken` has those of replicas that may not have bound theirs yet."""
    problem = None
    for port in random.sample(_PORTS, _PORT_TRIES):
        if port not in taken and not (problem := _bind_problem(host, port)):
            return port
    raise CannotStart(f"no port from {_PORTS[0]} to {_PORTS[-1]} can be bound on {host}: {problem}")


def require_port(host: str, port: int, taken: Mapping[int, str]) -> int:
    advice = "Leave --port out, and Corral picks a free one for each replica"
    if not 1 <= port <= 65535:
        raise CannotStart(f"--port {port} is no port that Corral could reach. {advice}")
    if problem := f"{taken[port]} has it" if port in taken else _bind_problem(host, port):
        raise CannotStart(f"the port {port} is taken ({problem}). {advice}")
    return port


def free_gpus(count: int, taken: Mapping[str, str]) -> tuple[str, ...]:
    """`taken` gives each GPU's replica."""
    gpus = _list_gpus() if count else []
    free = [gpu for gpu in gpus if gpu not in taken]
    if len(free) < count:
        users = f", since {', '.join(sorted(set(taken.values()))[:4])} have the others" if taken else ""
        raise CannotStart(f"it needs {count} GPU(s), and {len(free)} of this machine's {len(gpus)} are free{users}")
    return tuple(free[:count])


def _list_gpus() -> list[str]:
    if (visible := os.environ.get(GPUS_VARIABLE)) is not None:
        return list(dict.fromkeys(gpu for gpu in visible.replace(",", " ").split() if gpu != "-1"))
    try:
        query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []


def _bind_problem(host: str, port: int) -> str | None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        return os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
    return None
