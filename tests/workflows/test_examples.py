"""The fleet files in examples/, as they are but for ports, the model and the time of the watch."""

import os
import subprocess
from contextlib import closing

from tests.support.corral import content, steps
from tests.support.ports import HeldPort
from tests.support.processes import BIN, ROOT, environment
from tests.support.tiny_model import write_tiny_model
from tests.support.traffic import traffic
from tests.support.waiting import wait_for

UPGRADE, GATE = ROOT / "examples/rolling-upgrade", ROOT / "examples/gated-registration"


def test_a_rolling_upgrade_outlives_a_crash_and_stops_at_damaged_weights(
    start_corral, tiny_model, receiver, tmp_path, cleanup
):
    env = {"PATH": f"{BIN}:{os.environ['PATH']}", "TMPDIR": tmp_path}
    ports = [cleanup.enter_context(closing(HeldPort())).port for _ in range(3)]

    def restart_worker(*arguments):
        subprocess.run([UPGRADE / "hooks/restart_worker.py", *map(str, arguments)], env=environment(env), check=True)

    def pids():
        return {file.stem: file.read_text() for file in tmp_path.glob("corral-example-workers-*/*.pid")}

    def start_control_plane():
        return start_corral("--only", "api,jobs", "--hooks-dir", UPGRADE / "hooks", env=env)

    for port in ports:
        cleanup.callback(restart_worker, port)
        restart_worker(port, tiny_model)
    # The router is a process of its own, or killing Corral would cut the clients' connections.
    corral, router = start_control_plane(), start_corral("--only", "router", "--policy", "round_robin")
    text = (UPGRADE / "fleet.yaml").read_text().replace("50051..50053", ",".join(map(str, ports)))
    (tmp_path / "fleet.yaml").write_text(text.replace("secs: 20,", "secs: 2, max_latency_ratio: 1000,"))
    applied = corral.cli("apply", tmp_path / "fleet.yaml", "--wait", env={"SLACK_HOOK": receiver.hook})
    assert applied.returncode == 0, applied.stderr
    wait_for(router.model_names)
    chat = {"model": "chat", "temperature": 0, "max_tokens": 3}

    with traffic(router, content(router.chat(**chat)), clients=1, **chat) as more_requests:
        before = pids()
        accepted = corral.run("upgrade", pool="chat", params={"model": str(tiny_model)})
        wait_for(lambda: sum(pid != before[port] for port, pid in pids().items()) == 2, timeout=180)
        corral.kill()
        more_requests()
        corral = start_control_plane()
        wait_for(lambda: len(corral.children(accepted)) == 3, timeout=180)
        corral.finish(accepted)
        assert set(pids().values()).isdisjoint(before.values())
        assert [steps(child)["soak"]["state"] for child in corral.children(accepted)] == ["succeeded"] * 3
        assert receiver.requests == []

        before, damaged = pids(), write_tiny_model(tmp_path / "damaged", seed=1)
        job = corral.finish(corral.run("upgrade", pool="chat", params={"model": str(damaged)}), "failed")
        more_requests()  # any that reached the damaged worker would have had another answer
    assert "the check 'same' of chat failed" in job["error"]
    assert sum(pid != before[port] for port, pid in pids().items()) == 1
    assert [worker["status"] for worker in corral.get("/workers")["workers"]] == ["failed", "ready", "ready"]
    assert "2 not reached" in receiver.wait_bodies(3)[-1]["text"]


def test_a_gated_registration(corral, http_engine, receiver):
    env = {"INVENTORY_URL": receiver.hook, "INVENTORY_SECRET": "secret"}
    assert corral.cli("apply", GATE / "fleet.yaml", "--wait", env=env).returncode == 0
    corral.add(http_engine(models=["test"]).url, pool="test")
    accepted = corral.post_worker(http_engine().url, pool="prod")
    wait_for(lambda: corral.events("job.awaiting_approval"))
    assert [body["worker"]["pool"] for body in receiver.bodies] == ["test", "prod"]
    assert corral.model_names() == ["test"]
    assert corral.cli("jobs", "approve", accepted["job_id"], "--reason", "change 1234", "--wait").returncode == 0
    assert corral.chat().status_code == 200
