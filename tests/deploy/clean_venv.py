"""A new venv that holds only what its packages declare, made without the network.

Dependencies are linked from the tests' own environment, since unpacking PyTorch again would take minutes. pip then
checks them against the declared ranges, and what is not declared is not there.
"""

import subprocess
import sysconfig
import tomllib
import venv
from functools import cache
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from tests.support.processes import ROOT, environment


class CleanVenv:
    def __init__(self, folder):
        self._folder, prefix = folder, folder / "venv"
        venv.create(prefix, symlinks=True)
        self._python = prefix / "bin" / "python"
        self._packages = Path(sysconfig.get_path("purelib", "venv", {"base": prefix}))
        #: The command, run away from the checkout.
        self.corral = ["env", "-u", "PYTHONPATH", "-C", folder, prefix / "bin" / "corral"]
        # Only pip sees these, as it would in a build environment.
        self._tools = folder / "tools"
        build_system = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]
        _link(["pip", *build_system["requires"]], self._tools)

    def python(self, *arguments, path=""):
        command, env = [self._python, *arguments], environment({"PYTHONPATH": path})
        done = subprocess.run(command, cwd=self._folder, env=env, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def pip(self, *arguments):
        self.python("-m", "pip", "--isolated", "--disable-pip-version-check", *arguments, path=self._tools)

    def build_wheel(self, source):
        self.pip("wheel", "--no-index", "--no-build-isolation", "--no-deps", "--wheel-dir", self._folder, source)
        (wheel,) = self._folder.glob("*.whl")
        return wheel

    def link_dependencies(self, wheel, extra=""):
        (built,) = metadata.distributions(path=[str(wheel)])
        _link(built.requires, self._packages, extra)

    def install(self, requirement):
        self.pip("install", "--no-index", "--no-build-isolation", "--no-compile", requirement)


def _link(requirements, folder, extra=""):
    found = {}
    _collect(requirements, extra, found)
    for distribution in found.values():
        site = Path(distribution.locate_file(""))
        for path in {_whole(site, file.parent) or file for file in distribution.files if file.parts[0] != ".."}:
            if (site / path).exists() and not (folder / path).exists():
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).symlink_to(site / path)


def _collect(requirements, extra, found):
    for requirement in map(Requirement, requirements):
        if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
            for wanted in {"", *requirement.extras}:
                if (requirement.name, wanted) not in found:
                    distribution = found[requirement.name, wanted] = metadata.distribution(requirement.name)
                    _collect(distribution.requires or [], wanted, found)


@cache
def _whole(site, folder):
    """The outermost package around a folder, which one link can stand for. Namespaces are shared, so they cannot."""
    if not folder.parts:
        return None
    return _whole(site, folder.parent) or (folder if (site / folder / "__init__.py").exists() else None)
