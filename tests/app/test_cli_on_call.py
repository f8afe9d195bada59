"""The CLI for scripts and for whoever is on call. It runs in this process, except where it must be interrupted."""

import json
import signal

import pytest
from click.shell_completion import ShellComplete
from click.testing import CliRunner

from corral.app.cli import main
from corral.app.commands.diffs import as_markdown
from tests.support.corral import ADMIN_KEY, MODEL
from tests.support.ports import HeldPort
from tests.support.processes import CORRAL, Process, environment


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", environment({"CORRAL_CONFIG": tmp_path / "corral/config.yaml"}))
    return lambda *words, **env: CliRunner().invoke(main, list(map(str, words)), env=env, catch_exceptions=False)


def test_errors_are_json_and_a_plan_exits_2_only_on_drift(cli, corral, http_engine, tmp_path, cleanup):
    (good := tmp_path / "good.yaml").write_text(f"pools: {{a: {{workers: ['{http_engine().url}']}}}}")
    (bad := tmp_path / "bad.yaml").write_text("pols: {}")
    cleanup.callback((nobody := HeldPort()).close)
    for words, exit_code, code in [
        (["plan", bad], 1, "invalid_fleet"),
        (["plan", tmp_path / "missing.yaml"], 1, "bad_request"),
        (["plan", good, "--prnue"], 1, "usage"),
        (["plan"], 1, "usage"),
        (["plan", good, "--server", nobody.authority], 1, "server_unreachable"),
        (["apply", tmp_path / "missing.yaml"], 2, "usage"),
        (["apply", "--plan", good], 1, "invalid_plan"),
        (["workers", "drain", "nothing"], 1, "worker_not_found"),
        (["rollback"], 1, "nothing_to_roll_back"),
    ]:
        result = cli(*words, "--json", CORRAL_SERVER=corral.url)
        assert (result.exit_code, json.loads(result.stdout)["error"]["code"]) == (exit_code, code), words
    assert cli("--server", corral.url, "plan", good).exit_code == 1
    drifted = cli("plan", good, "--json", CORRAL_SERVER=corral.url)
    assert (drifted.exit_code, json.loads(drifted.stdout)["has_drift"]) == (2, True)


def test_text_in_a_plan_stays_inside_its_code_block():
    diff = {name: [] for name in ("changed", "removed", "unlisted", "models")} | {"unchanged": 0, "warning": None}
    diff["added"] = [{"url": "http://a:1", "fields": {"labels.x": {"new": "\n````\n@everyone"}}}]
    opening, line, closing = as_markdown(diff, None).splitlines()[-3:]
    assert (opening, closing) == ("`````diff", "`````") and "@everyone" in line


def test_lists_dry_runs_and_refresh(cli, corral, http_engine):
    a, b = http_engine(), http_engine()
    a_id, _ = (corral.add(engine.url, labels={"zone": zone}) for engine, zone in ((a, "a"), (b, "b")))

    def out(*words):
        result = cli(*words, CORRAL_SERVER=corral.url)
        assert result.exit_code == 0, result.output
        return result.output

    listed = out("workers", "--selector", "zone=a")
    assert a.url in listed and b.url not in listed
    assert "No workers match" in out("workers", "--pool", "update")
    assert a.url in out("workers", "--json", "get", a_id)
    assert all("takes one NAME=VALUE" in out("workers", "--selector", text) for text in ("zone!=a", "zone=a,gpu=x"))
    both_zones = cli("workers", "drain", "--selector", "zone=a", "--selector", "zone=b", CORRAL_SERVER=corral.url)
    assert both_zones.exit_code == 2 and "all must match" in both_zones.stderr
    assert "Warning" not in out("workers", "drain", a.url, "--dry-run")
    assert f"This can leave {MODEL}" in out("workers", "drain", "--pool", "default", "--dry-run")
    assert "2/2 regular" in out("models") and "topology" in out("models", "get", MODEL)

    a.models = ["renamed"]
    out("workers", "refresh", a.url, "--wait")
    assert corral.worker(a_id)["model_id"] == "renamed"
    out("workers", "drain", a.url, "--reason", "bad\x1b[2J disk", "--wait")
    assert "bad\\x1b[2J disk; by anonymous since" in out("workers")
    assert "Resume it" in cli("workers", "refresh", a.url, CORRAL_SERVER=corral.url).stderr
    assert len(out("events", "--kind", "worker.added", "--worker", b.url).splitlines()) == 2


def test_watching_prints_each_change_until_ctrl_c(corral, http_engine, cleanup):
    commands = (["workers"], ["events", "--json", "--limit", 1])
    workers, events = watchers = [Process([*CORRAL, *words, "--watch", "--server", corral.url]) for words in commands]
    for watcher in watchers:
        cleanup.callback(watcher.kill)
    worker_id = corral.add(http_engine().url)
    workers.expect(" ready ")
    events.expect("job.succeeded")
    corral.finish(corral.accept("DELETE", f"/workers/{worker_id}"))
    workers.expect("is no longer listed")
    stored = [event["id"] for event in corral.get("/events")["events"]][::-1]
    events.expect(rf'"id": {stored[-1]},.*\n')
    printed = [json.loads(line)["id"] for line in events.output.splitlines()]
    assert printed == stored[stored.index(printed[0]) :] and len(printed) > 3
    workers.signal(signal.SIGINT)
    assert workers.wait() == 0


def test_a_context_gives_its_key_only_to_its_own_server(cli, guarded):
    assert "server" in cli("contexts", "set", "prod").stderr
    cli("contexts", "set", "prod", "--server", guarded.url, "--admin-key-env", "PROD_KEY")
    assert "PROD_KEY, which is not set" in cli("workers", "--context", "prod").stderr
    assert "prod" in cli("workers", "--context", "prdo").stderr
    cli("contexts", "use", "prod")
    assert cli("workers", PROD_KEY=ADMIN_KEY).exit_code == 0
    assert "needs a key" in cli("workers", "--server", guarded.url, PROD_KEY=ADMIN_KEY).stderr
    assert cli("workers", "--context", "prod", PROD_KEY=ADMIN_KEY, CORRAL_SERVER="unused").exit_code == 0
    assert completions(["workers", "--context"], "p") == completions(["contexts", "use"], "") == ["prod"]
    cli("contexts", "remove", "prod")
    assert json.loads(cli("contexts", "--json").stdout) == {"current": None, "contexts": {}}

    assert cli("workers", "--server", guarded.url, CORRAL_ADMIN_KEY=f"\ufeff{ADMIN_KEY}\r\n").exit_code == 0
    two_lines = cli("workers", "--server", guarded.url, CORRAL_ADMIN_KEY=f"{ADMIN_KEY}\nmore").stderr
    assert "line break" in two_lines and ADMIN_KEY not in two_lines
    wrapped = cli("workers", "--server", f"127.0.0.1:{guarded.port + 65_536}", CORRAL_ADMIN_KEY=ADMIN_KEY)
    assert "Port out of range" in wrapped.stderr


def test_a_config_file_may_be_written_by_hand(cli, tmp_path):
    (folder := tmp_path / "corral").mkdir()
    (folder / "config.yaml").write_text("current:\ncontexts:\n")
    assert "No contexts yet" in cli("contexts").stdout
    for written, meant in (("ca.pem", folder / "ca.pem"), ("~/ca.pem", tmp_path / "ca.pem")):
        (folder / "config.yaml").write_text(f"contexts: {{a: {{server: unused, ca_cert_path: {written}}}}}")
        assert f"{meant} cannot be read" in cli("workers", "--context", "a", HOME=str(tmp_path)).stderr


def completions(typed, begun):
    return [one.value for one in ShellComplete(main, {}, "corral", "").get_completions(typed, begun)]


@pytest.mark.parametrize(
    ("typed", "begun", "expected"),
    [
        (["workers"], "dr", "drain"),
        (["jobs"], "", "retry"),
        (["workers", "drain"], "--dr", "--dry-run"),
        (["workers", "--status"], "not", "not_ready"),
        (["jobs", "list", "--state"], "", "failed"),
    ],
)
def test_completion_goes_below_each_group(typed, begun, expected):
    assert expected in completions(typed, begun)
