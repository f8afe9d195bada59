"""The compose file as Compose itself understands it, and the Dockerfile's scripts."""

import json
import re
import subprocess

from tests.support.processes import ROOT, environment
from tests.support.programs import require_program

DOCKERFILE = (ROOT / "Dockerfile").read_text()
#: By the name that it has on the images' PATH.
SCRIPTS = {name: ROOT / source for source, name in re.findall(r"COPY .* (\S+) /usr/local/bin/(\S+)", DOCKERFILE)}


def read_services(*arguments, env=None):
    program = require_program("docker-compose", "install it from conda-forge")
    own = ("COMPOSE_", "API_PORT", "ROUTER_PORT", "HF_TOKEN")
    result = subprocess.run(
        [program, "--env-file", "/dev/null", *arguments, "config", "--format", "json"],
        cwd=ROOT,
        env={name: value for name, value in environment(env).items() if not name.startswith(own)},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]
