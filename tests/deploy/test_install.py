"""Corral as a user installs it, outside the checkout."""

import re
import subprocess

import pytest

from tests.deploy.clean_venv import CleanVenv
from tests.support.corral import HELLO
from tests.support.processes import ROOT
from tests.support.programs import require_program

# Some modules are loaded only when first used, so serving alone would not miss their dependencies.
IMPORT_EVERYTHING = """
import importlib, importlib.util, pkgutil, sys, corral
assert corral.__file__.startswith(sys.prefix), corral.__file__
assert importlib.util.find_spec("torch") is None
for module in pkgutil.walk_packages(corral.__path__, "corral."):
    try:
        if module.name != "corral.__main__":
            importlib.import_module(module.name)
    except ModuleNotFoundError as error:
        if error.name not in ("kubernetes_asyncio", "opentelemetry"):  # of extras
            raise
"""


@pytest.fixture
def git_url(tmp_path):
    """A repository of the working tree, so that changes are tried before they are committed."""
    repository = tmp_path / "corral.git"
    git = [require_program("git", "install git"), "-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "init", "--quiet", "--bare", repository], check=True)
    for command in (["add", "--all"], ["commit", "--quiet", "--no-gpg-sign", "--no-verify", "--message", "All"]):
        subprocess.run([*git, "--git-dir", repository, "--work-tree", ROOT, *command], cwd=ROOT, check=True)
    return f"git+{repository.as_uri()}"


def check_serving(corral, engine):
    page = corral.request("GET", "/ui/workers")
    assert page.status_code == 200
    assets = re.findall(r'"(/ui/static/[^"]+)"', page.text)
    assert {".css", ".js"} <= set(re.findall(r"\.\w+", " ".join(assets)))
    assert [asset for asset in assets if not corral.request("GET", asset).ok] == []
    corral.add(engine.url)  # which needs the tables that the migrations make
    assert corral.chat().ok
    assert corral.terminate() == 0


def test_from_git_from_a_wheel_and_with_the_worker_extra(tmp_path, git_url, start_corral, http_engine, tiny_model):
    clean, engine = CleanVenv(tmp_path), http_engine()
    wheel = clean.build_wheel(ROOT)
    clean.link_dependencies(wheel)

    clean.install(git_url)
    check_serving(start_corral(program=clean.corral, folder="from-git"), engine)
    clean.pip("uninstall", "--yes", "corral")

    clean.install(wheel)
    clean.python("-c", IMPORT_EVERYTHING)
    check_serving(start_corral(program=clean.corral, folder="from-wheel"), engine)

    clean.link_dependencies(wheel, "worker")
    clean.install(f"{wheel}[worker]")
    corral = start_corral("--model", tiny_model, "--topology", 1, command="up", program=clean.corral, folder="up")
    corral.expect("Ctrl-C stops", timeout=280)
    answer = corral.openai().chat.completions.create(model=str(tiny_model), messages=HELLO, max_tokens=4, temperature=0)
    assert answer.usage.completion_tokens == 4
    assert corral.terminate() == 0
