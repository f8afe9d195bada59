import json
import os
import pty
import subprocess

import pytest

from tests.support.corral import MODEL
from tests.support.ports import HeldPort
from tests.support.processes import CORRAL, environment, run_corral


def ok(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_workers_life_from_the_shell(corral, http_engine):
    engine = http_engine("vllm", api_key="key")
    assert "No workers yet" in ok(corral.cli("workers"))
    options = ("--label", "zone=b", "--api-key-env", "ENGINE_KEY", "--wait")
    added = corral.cli("workers", "add", engine.url, *options, env={"ENGINE_KEY": "key"})
    assert "is ready" in ok(added)
    assert "[8/8] activate succeeded" in added.stderr

    heading, row = ok(corral.cli("workers", "list")).splitlines()
    assert heading.split()[:3] == ["ID", "URL", "STATUS"]
    short_id, *rest = row.split()
    assert rest[:5] == [engine.url, "ready", "regular", "vllm", MODEL]

    ok(corral.cli("workers", "update", short_id, "--priority", 0, "--label", "rack=1", "--remove-label", "zone"))
    worker = json.loads(ok(corral.cli("workers", "--json", "get", engine.authority)))
    assert (worker["priority"], worker["labels"], worker["has_api_key"]) == (0, {"rack": "1"}, True)

    drained = corral.cli("workers", "drain", engine.url, "--reason", "repair", "--wait")
    assert "safe to stop" in ok(drained)
    assert "Warning" in drained.stderr, "without a terminal it warns, and does not ask"
    assert "repair" in ok(corral.cli("workers", "--status", "drained"))
    assert json.loads(ok(corral.cli("workers", "resume", short_id, "--wait", "--json")))["state"] == "succeeded"
    assert "was removed" in ok(corral.cli("workers", "remove", short_id, "--wait"))
    workflows = [row.split()[1] for row in ok(corral.cli("jobs")).splitlines()[1:]]
    assert workflows == ["remove", "resume", "drain", "update", "register"]


def test_a_failed_job_is_a_failed_command_and_can_be_retried(corral, http_engine):
    engine = http_engine(api_key="key")
    failed = corral.cli("workers", "add", engine.url, "--wait")
    assert failed.returncode == 1
    assert "it wants an api_key" in failed.stderr.splitlines()[-1]
    job_id = ok(corral.cli("jobs", "list", "--state", "failed", "--worker", engine.url)).splitlines()[1].split()[0]
    assert "failed: it wants an api_key" in ok(corral.cli("jobs", "get", job_id))

    engine.stop()
    ok(corral.cli("jobs", "retry", job_id))
    assert "cancelled" in ok(corral.cli("jobs", "cancel", job_id))
    engine.api_key = None
    engine.start()
    assert "succeeded" in ok(corral.cli("jobs", "retry", job_id, "--wait"))


@pytest.mark.parametrize(("reply", "exit_code", "status"), [(b"n\n", 1, "ready"), (b"y\n", 0, "drained")])
def test_on_a_terminal_it_asks_before_the_last_worker_goes(corral, http_engine, reply, exit_code, status):
    worker_id = corral.add(http_engine().url)
    keyboard, terminal = pty.openpty()
    os.write(keyboard, reply)
    command = [*CORRAL, "workers", "drain", worker_id, "--wait", "--server", corral.url]
    result = subprocess.run(command, stdin=terminal, stdout=terminal, stderr=terminal, env=environment())
    assert (result.returncode, corral.worker(worker_id)["status"]) == (exit_code, status)
    os.close(keyboard)
    os.close(terminal)


def test_mistakes_are_one_line(start_corral, cleanup):
    corral, nobody = start_corral("--admin-key", "secret"), HeldPort()
    cleanup.callback(nobody.close)
    key = {"CORRAL_ADMIN_KEY": "secret"}
    for result, words in [
        (corral.cli("workers"), "CORRAL_ADMIN_KEY"),
        (corral.cli("workers", env={"CORRAL_ADMIN_KEY": "wrong"}), "CORRAL_ADMIN_KEY"),
        (corral.cli("workers", "drain", "nothing", env=key), "No worker matches 'nothing'"),
        (corral.cli("jobs", "get", "abc", env=key), "No job matches 'abc'"),
        (corral.cli("workers", "add", "gpu1", env=key), "needs a scheme or a port"),
        (run_corral("jobs", env={"CORRAL_SERVER": nobody.authority}), "Cannot reach Corral"),
    ]:
        assert result.returncode == 1
        (line,) = result.stderr.splitlines()
        assert words in line
