"""Builds the Dockerfile's targets with buildah, which needs no daemon, on a base that needs no image registry."""

import ast
import hashlib
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

from tests.support.processes import ROOT
from tests.support.programs import require_program

STORAGE = ROOT / ".engines" / "images"
BUILDAH = ["buildah", "--root", STORAGE / "layers", "--runroot", STORAGE / "run"]

# In place of python:3.11-slim. Unpacking the packages takes a fraction of the time that installing them does.
BASE_PACKAGES = "base-files ca-certificates coreutils dash grep libc-bin libstdc++6 netbase passwd python3-venv tzdata"
BASE_SETUP = """
    echo root:x:0:0::/root:/bin/sh > /etc/passwd
    echo root:x:0: > /etc/group
    cp /usr/share/libc-bin/nsswitch.conf /etc
    cat /usr/share/ca-certificates/mozilla/*.crt > /etc/ssl/certs/ca-certificates.crt
    python3 -m venv /usr/local
"""
PIP_SOURCES = ("index-url", "extra-index-url", "find-links")


def run(*command):
    result = subprocess.run(list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


def buildah(*arguments):
    return run(*BUILDAH, *arguments)


def build_images(services, scratch):
    """Each image is named after its target. Returns the base's name."""
    buildah("rm", "--all")  # what a killed run left in this storage
    base = _make_base(scratch)
    builds = {service["build"]["target"]: service["build"] for service in services.values() if "build" in service}
    # With a name, the wheel's stage is not pruned.
    for options in (builds["control-plane"] | {"target": "wheel"}, *builds.values()):
        _build(options, base, scratch)
    buildah("rmi", "--prune")
    return base


def _make_base(scratch):
    """Debian 12, whose Python is 3.11. It is kept until its recipe changes."""
    name = "base-" + hashlib.sha256((BASE_PACKAGES + BASE_SETUP).encode()).hexdigest()[:12]
    if f"localhost/{name}" not in buildah("images", "--format", "{{.Name}}").split():
        mmdebstrap = require_program("mmdebstrap", "apt-get install mmdebstrap")
        root = scratch / "base"
        run(mmdebstrap, "--variant=extract", f"--include={BASE_PACKAGES}", "bookworm", root)
        run("chroot", root, "/bin/sh", "-ec", BASE_SETUP)
        container = buildah("from", "scratch")
        buildah("add", container, root, "/")
        buildah("config", "--env", "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", container)
        buildah("commit", "--rm", container, name)
    return name


def _build(options, base, scratch):
    target, settings = options["target"], _pip_settings()
    arguments = options.get("args", {}) | {"BASE_IMAGE": base}
    if settings.keys() & PIP_SOURCES:  # a machine with its own mirror may not reach PyTorch's index
        arguments.setdefault("TORCH_INDEX_URL", "")
    buildah(
        *("build", "--layers", "--pull-never", "--isolation", "chroot", "--target", target, "--tag", target),
        *(f"--build-arg={name}={value}" for name, value in arguments.items()),
        *_pip_mounts(settings, scratch),
        *("--file", Path(options["context"], options["dockerfile"]), options["context"]),
    )


def _pip_settings():
    """What `pip install` goes by on this machine, from its files and from the environment."""
    listed = dict(line.split("=", 1) for line in run(sys.executable, "-m", "pip", "config", "list").splitlines())
    return {
        key.removeprefix(section): ast.literal_eval(value)
        for section in ("global.", "install.", ":env:.")  # the last one wins
        for key, value in listed.items()
        if key.startswith(section) and key.removeprefix(section) in (*PIP_SOURCES, "cert", "proxy", "trusted-host")
    }


def _pip_mounts(settings, scratch):
    """The settings, and the files that they name. As mounts, they stay out of the images."""
    config = scratch / "pip.conf"
    config.write_text("[global]\n" + "".join(f"{key} = {' '.join(text.split())}\n" for key, text in settings.items()))
    paths = set()
    for key, text in settings.items():
        for url in map(urlsplit, text.split()):
            if url.scheme in ("", "file") and url.path.startswith("/") and (path := Path(url.path)).exists():
                paths.add(path.parent if key.endswith("index-url") else path)  # an index links to files beside it
    return [f"--volume={config}:/etc/pip.conf:ro", *(f"--volume={path}:{path}:ro" for path in sorted(paths))]
