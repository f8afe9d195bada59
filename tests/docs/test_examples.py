"""The README's and the manual's examples, run as they are written but for hosts, ports and the model."""

import json
import os
import re
import shlex
import signal
import subprocess
from contextlib import closing, suppress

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
TUTORIAL, IN_GIT = ROOT / "docs/tutorial.md", ROOT / "docs/fleet-in-git.md"
DEFAULT_URL = "http://127.0.0.1:30000"
#: Examples that start servers or need other programs are only parsed here. Other tests run their like.
STARTS_SOMETHING = re.compile(r"corral (serve|up|worker)\b|\b(docker|make|kubectl|pip|pytest) ")


def blocks(language, paths=PAGES):
    return [block for path in paths for block in re.findall(rf"^```{language}\n(.*?)^```", PAGES[path], re.M | re.S)]


def run_shell(script, url, folder, **variables):
    """What it starts in the background ends with it."""
    env = environment({"PATH": f"{BIN}:{os.environ['PATH']}", "CORRAL_SERVER": url, **variables})
    script = script.replace(DEFAULT_URL, url).replace("curl ", "curl --fail-with-body --noproxy '*' ")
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
    [script] = [block for block in blocks("sh", [ROOT / "README.md"]) if ". .venv/bin/activate" in block]
    corral, port = start_corral("--model", tiny_model, "--topology", 1, command="up"), HeldPort()
    cleanup.callback(port.close)
    corral.expect("Ctrl-C stops")
    script = script.replace(". .venv/bin/activate", "").replace("50051", str(port.port))
    printed = run_shell(script.replace(SMOLLM, str(tiny_model)), corral.url, tmp_path, CORRAL_MODEL=tiny_model)
    assert '"object":"chat.completion"' in printed
    assert [worker["status"] for worker in corral.get("/workers")["workers"]] == ["ready", "drained"]


def test_the_tutorial_upgrades_an_engine_with_no_failed_request(tiny_model, tmp_path, cleanup):
    server, first, second = (cleanup.enter_context(closing(HeldPort())) for _ in range(3))
    install, *steps = blocks("sh", [TUTORIAL])
    assert "make setup" in install
    # In place of a reader's pauses: after each step the client, if it runs, gets a few more responses.
    pause = """
        if [ -n "$client" ] && [ ! -e stop ]; then
          touch statuses.log; goal=$(($(wc -l < statuses.log) + 4))
          while [ "$(wc -l < statuses.log)" -lt $goal ]; do kill -0 $client; sleep 0.02; done
          pauses=$((pauses + 1)); corral workers --json > "$TMPDIR/workers-$pauses.json"
        fi
    """
    script = pause.join(steps).replace(SMOLLM, str(tiny_model))
    script = script.replace("corral serve", f"corral serve --port {server.port}")
    script = re.sub(r"\b5005[12]\b", lambda port: str((first if port[0] == "50051" else second).port), script)
    printed = run_shell(script, f"http://{server.authority}", tmp_path, CORRAL_MODEL=tiny_model, TMPDIR=tmp_path)

    assert '"object":"chat.completion"' in printed
    [log] = tmp_path.glob("*/statuses.log")
    assert set(log.read_text().split()) == {"200"}
    listings = [json.loads(path.read_text())["workers"] for path in sorted(tmp_path.glob("workers-*.json"))]
    upgraded = [worker for workers in listings for worker in workers if worker["url"] == f"grpc://{first.authority}"]
    assert [worker["status"] for worker in upgraded] == ["ready", "drained", "ready"]
    assert 0 < upgraded[1]["requests_total"] < upgraded[2]["requests_total"]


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
    corral.declare("upgrade", {"name": "pause", "wait": {"secs": 0}})
    reference_pages = [path for path in PAGES if path not in (TUTORIAL, IN_GIT)]
    scripts = [block for block in blocks("sh", reference_pages) if not STARTS_SOMETHING.search(block)]
    assert len(scripts) > 4
    # Keys last, since one that is made closes inference to the other examples.
    for script in sorted(scripts, key=lambda script: "corral keys" in script):
        run_shell(script.replace("http://gpu1:8000", spare.url), corral.url, tmp_path)


def test_the_fleet_files_and_specs_are_accepted(start_corral, tmp_path):
    # With no job runner, nothing could contact the hosts that they name.
    corral, files = (
        start_corral("--only", "api", "--hooks-dir", tmp_path, "--local-engines=corral", "--deployment-namespaces=llm"),
        [b for b in blocks("yaml") if re.match("pools:|deployments:|models:|workflows:|notifications:", b)],
    )
    assert len(files) > 1
    (tmp_path / "upgrade.sh").touch(0o755)
    variables = {"GPU5_KEY": "key", "PAGER_URL": "http://pager", "SLACK_HOOK": "http://slack", "AUDIT_SECRET": "secret"}
    for text in files:
        (tmp_path / "fleet.yaml").write_text(text)
        result = corral.cli("apply", tmp_path / "fleet.yaml", "--dry-run", env=variables)
        assert result.returncode == 0, result.stderr
    for block in blocks("json"):
        if block.startswith('{"url"'):
            convert(json.loads(block), WorkerRequest)


def test_every_server_command_parses():
    text = "".join(blocks("sh")).replace("\\\n", " ").replace("$CORRAL ", f"{DEFAULT_URL} ")
    lines = re.findall(r"^(?:\w+=\S+ )*corral ((?:serve|up|worker) [^&>\n]*)", text, re.M)
    assert len(lines) > 8
    for name, *arguments in (shlex.split(line, comments=True) for line in lines):
        main.get_command(click.Context(main), name).make_context(name, arguments)


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_every_link_leads_somewhere(path):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[path]):
        file = (path.parent / target).resolve() if target else path
        assert file.exists(), target
        if anchor:
            headings = re.findall(r'^(?:#+ |<a id=")([^"\n]*)', file.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings], anchor


def test_the_settings_page_is_current():
    assert settings_page.PATH.read_text() == settings_page.page(), settings_page.__doc__
