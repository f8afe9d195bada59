"""`corral deployments`, and deployments in the other commands."""

import json
import sys

import pytest

from tests.support.corral import content
from tests.support.deployments import ENGINE, deploy, put, scripted, wait_deployment
from tests.support.processes import CORRAL, Process, run_corral

COMMAND = ("--", *ENGINE, "--port", "{port}")


@pytest.fixture
def cli(corral):
    def run(*arguments, code=0):
        # The server is given by its variable, since an option after `--` would go to the engine.
        result = run_corral("deployments", *arguments, env={"CORRAL_SERVER": corral.url})
        assert result.returncode == code, result.stderr
        return result.stderr if code else result.stdout

    return run


def words(text):
    return " ".join(text.split())


def test_a_deployment_is_created_scaled_and_removed(corral, cli):
    assert "No deployments yet" in cli()
    assert "chat was created" in cli("create", "chat", "--wait", *COMMAND, "--answer", "a b")
    assert content(corral.chat("chat")) == "a b"
    assert "already exists" in cli("create", "chat", *COMMAND, code=1)
    watching = Process([*CORRAL, "deployments", "--watch", "--server", corral.url])
    try:
        watching.expect(r"chat +ready +1/1 +1 +command +test-model")
        assert json.loads(cli("scale", "chat", 2, "--wait", "--json"))["state"] == "succeeded"
        watching.expect(r"chat +ready +2/2")
    finally:
        watching.kill()
    first, second = (one["name"] for one in corral.get("/deployments/chat")["replicas"])
    assert cli("logs", "chat").count("starting with the answer a b") == 2
    assert first not in cli("logs", "chat", second)
    assert "replica of chat" in corral.cli("workers").stdout
    jobs = corral.cli("jobs", "--deployment", "chat").stdout
    assert "deployment:scale succeeded deployment chat" in words(jobs) and "register" not in jobs

    cli("scale", "chat", "--min", 2, "--max", 3, "--idle-secs", 90)
    cli("scale", "chat", "--max", 4)
    assert corral.get("/deployments/chat")["spec"]["replicas"] == {"min": 2, "max": 4, "idle_secs": 90}
    assert "regular 2 2 2 to 4" in words(cli("get", "chat"))
    assert "chat was removed" in cli("remove", "chat", "--force", "--wait")
    assert corral.get("/deployments")["total"] == 0


def test_a_rollout_is_shown_rolled_back_and_restarted(corral, cli, tmp_path):
    deploy(corral, scripted())
    assert "no earlier revision" in cli("rollback", "chat", code=1)
    rollout = put(corral, scripted("--answer", "two", "--start-after", tmp_path / "go"))
    assert "Rollout: revision 2 from 1, starting its canary; 0 new replica(s) ready" in cli("get", "chat")
    (tmp_path / "go").touch()
    corral.finish(rollout)
    assert "was rolled back, and is at revision 3" in cli("rollback", "chat", "--revision", 1, "--wait")
    assert content(corral.chat("chat")) == "one"
    assert json.loads(cli("restart", "chat", "--json"))["revision"] == 4
    assert corral.get("/deployments/chat")["revisions"][0]["cause"] == "restarted"


def test_a_failure_exits_1_with_its_log_lines_and_no_escape_sequence(corral, cli):
    script = r"import sys; sys.exit('\x1b[31mfirst\x1b[0m\nsecond \x1b]0;title\x07')"
    failure = cli("create", "bad", "--wait", "--", sys.executable, "-S", "-c", script, code=1)
    wait_deployment(corral, "bad", status="failing")
    ended = corral.get("/deployments/bad")["ended_replicas"][0]["name"]
    job = corral.cli("jobs", "get", corral.get("/jobs?deployment=bad")["jobs"][-1]["id"]).stdout
    for shown in (failure, cli("get", "bad"), cli("logs", "bad", ended), job):
        assert "first\nsecond" in "\n".join(map(str.strip, shown.split("\n")))
        assert shown.replace("\n", "").isprintable()
    assert len(cli().splitlines()) == 2
    cli("scale", "bad", 0)
    wait_deployment(corral, "bad", status="stopped")
    assert cli("logs", "bad").count("==>") == 1


def test_bad_input_names_its_cause(corral, cli):
    cases = {
        "create x": (2, "Give --engine and --model, or a command"),
        "create x --engine vllm --model m": (1, "--local-engines vllm"),
        "create x --engine vllm --model m --namespace llm": (2, "--image"),
        "create x --replicas 1 --max 2 -- program": (2, "--max is for autoscaling"),
        "create x --min 3 --max 2 -- program": (1, "above max"),
        "get ../workers": (2, "a name has up to 64"),
        "scale split": (2, "Give a number"),
        "scale split --max 2": (2, "needs --role, with one of prefill, decode"),
        "scale split --role decode --min 0": (2, "needs --max"),
        "logs split nobody": (1, "no replica 'nobody'"),
        "restart splat": (1, "Did you mean 'split'"),
    }
    put(corral, scripted(roles={"prefill": {"replicas": 0}, "decode": {"replicas": 0}}), "split")
    for line, (code, cause) in cases.items():
        assert cause in cli(*line.split(), code=code), line
    assert corral.get("/deployments")["total"] == 1
