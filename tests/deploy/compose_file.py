"""The compose file as Compose itself understands it, and the Dockerfile's scripts."""

import json
import re
import subprocess
from graphlib import TopologicalSorter

from tests.support.processes import ROOT, environment
from tests.support.programs import require_program

DOCKERFILE = (ROOT / "Dockerfile").read_text()
#: By the name that it has on the images' PATH.
SCRIPTS = {name: ROOT / source for source, name in re.findall(r"COPY .* (\S+) /usr/local/bin/(\S+)", DOCKERFILE)}


def read_services(*arguments, env=None):
    program = require_program("docker-compose", "install it from conda-forge")
    own = ("COMPOSE_", "API_PORT", "ROUTER_PORT", "HF_TOKEN", "BASE_IMAGE", "TORCH_INDEX_URL")
    inherited = {name: value for name, value in environment().items() if not name.startswith(own)}
    result = subprocess.run(
        [program, "--env-file", "/dev/null", *arguments, "config", "--format", "json"],
        cwd=ROOT,
        env=inherited | {name: str(value) for name, value in (env or {}).items()},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


def start_order(services):
    """Groups of names. Each depends only on those before it."""
    order = TopologicalSorter({name: service.get("depends_on", ()) for name, service in services.items()})
    order.prepare()
    waves = []
    while order.is_active():
        waves.append(order.get_ready())
        order.done(*waves[-1])
    return waves


def health_command(service):
    kind, *command = service["healthcheck"]["test"]
    return ["sh", "-c", *command] if kind == "CMD-SHELL" else command


def seconds(duration):
    return sum(int(count) * {"h": 3600, "m": 60, "s": 1}[unit] for count, unit in re.findall(r"(\d+)(\w)", duration))
