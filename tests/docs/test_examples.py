"""The README's and the manual's examples, run as they are written but for hosts, ports and the model."""

import json
import os
import re
import shlex
import signal
import subprocess
from contextlib import suppress

import anthropic
import click
import pytest

from corral.app.cli import main
from corral.domain.decoding import convert
from corral.domain.specs import WorkerRequest
from tests.docs import settings_page
from tests.support.ports import HeldPort
from tests.support.processes import BIN, ROOT, environment
from tests.support.reference import SMOLLM

PAGES = {path: path.read_text() for path in [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]}
DEFAULT_URL = "http://127.0.0.1:30000"
#: Examples that start servers or need other programs are only parsed here. Other tests run their like.
STARTS_SOMETHING = re.compile(r"corral (serve|up|worker)\b|\b(docker|make|kubectl|pip|pytest) ")


def blocks(language):
    return [block for text in PAGES.values() for block in re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)]


def run_shell(script, corral, folder, **variables):
    """What it starts in the background ends with it."""
    env = environment({"PATH": f"{BIN}:{os.environ['PATH']}", "CORRAL_SERVER": corral.url, **variables})
    script = script.replace(DEFAULT_URL, corral.url).replace("curl ", "curl --fail-with-body --noproxy '*' ")
    with (folder / "output").open("w+") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        shell = subprocess.Popen(["bash", "-ec", script], cwd=folder, env=env, start_new_session=True, **streams)
        try:
            status = shell.wait(240)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    printed = (folder / "output").read_text()
    assert status == 0, f"{script}\n{printed}"
    return printed


def test_the_readme_leads_to_an_answer_an_added_worker_and_a_drain(start_corral, tiny_model, tmp_path, cleanup):
    [script] = [block for block in blocks("sh") if ". .venv/bin/activate" in block]
    corral, port = start_corral("--model", tiny_model, "--topology", 1, command="up"), HeldPort()
    cleanup.callback(port.close)
    corral.expect("Ctrl-C stops")
    script = script.replace(". .venv/bin/activate", "").replace("50051", str(port.port))
    printed = run_shell(script.replace(SMOLLM, str(tiny_model)), corral, tmp_path, CORRAL_MODEL=tiny_model)
    assert '"object":"chat.completion"' in printed
    assert [worker["status"] for worker in corral.get("/workers")["workers"]] == ["ready", "drained"]


def test_the_examples_for_a_running_corral(corral, http_engine, grpc_engine, tmp_path):
    chat, spare = http_engine(models=["my-model"]), http_engine()
    corral.add(grpc_engine("m").url)
    corral.add(chat.url)
    for block in blocks("python"):
        client = "anthropic" if "anthropic" in block else corral.openai()
        exec(block.replace(DEFAULT_URL, corral.url), {"anthropic": anthropic, "client": client})
    assert len(chat.requests) == len(blocks("python")) > 1
    pool = {"workers": [{"url": f"{spare.url}/shard1", "labels": {"zone": "b"}}]}
    (tmp_path / "fleet.yaml").write_text(json.dumps({"pools": {"chat": pool}}))
    (tmp_path / "docs").mkdir()
    scripts = [block for block in blocks("sh") if not STARTS_SOMETHING.search(block)]
    assert len(scripts) > 4
    # Keys last, since one that is made closes inference to the other examples.
    for script in sorted(scripts, key=lambda script: "corral keys" in script):
        run_shell(script.replace("http://gpu1:8000", spare.url), corral, tmp_path)


def test_the_fleet_files_and_specs_are_accepted(start_corral, tmp_path):
    # With no job runner, nothing could contact the hosts that they name.
    corral, files = start_corral("--only", "api"), [b for b in blocks("yaml") if re.match("pools:|models:", b)]
    assert len(files) > 1
    for text in files:
        (tmp_path / "fleet.yaml").write_text(text)
        result = corral.cli("apply", tmp_path / "fleet.yaml", "--dry-run", env={"GPU5_KEY": "key"})
        assert result.returncode == 0, result.stderr
    for block in blocks("json"):
        if block.startswith('{"url"'):
            convert(json.loads(block), WorkerRequest)


def test_every_server_command_parses():
    text = "".join(blocks("sh")).replace("\\\n", " ").replace("$CORRAL ", f"{DEFAULT_URL} ")
    lines = re.findall(r"^(?:\w+=\S+ )*corral ((?:serve|up|worker) [^&\n]*)", text, re.M)
    assert len(lines) > 8
    for name, *arguments in (shlex.split(line, comments=True) for line in lines):
        main.get_command(click.Context(main), name).make_context(name, arguments)


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_every_link_leads_somewhere(path):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[path]):
        file = (path.parent / target).resolve() if target else path
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings], anchor


def test_the_settings_page_is_current():
    assert settings_page.PATH.read_text() == settings_page.page(), settings_page.__doc__
