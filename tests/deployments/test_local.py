"""Replicas as local processes."""

import json
import os
import signal
import subprocess

import psutil
import requests

from tests.support.corral import ADMIN_KEY, MODEL, bearer, content, error
from tests.support.deployments import (
    ALLOW_COMMANDS,
    ENGINE,
    chatting,
    deploy,
    is_alive,
    pids,
    put,
    scripted,
    wait_deployment,
)
from tests.support.ports import HeldPort
from tests.support.waiting import wait_for


def state_of(replica):
    return requests.get(f"http://{replica['url']}/state", timeout=10).json()


def test_from_a_file_to_its_removal(start_corral, database_url):
    corral = start_corral(*ALLOW_COMMANDS, "--database-url", database_url)
    text = json.dumps({"deployments": {"chat": scripted(replicas=2, labels={"team": "a"})}})
    corral.finish(corral.apply(text, wait=True))
    (info,) = corral.get("/deployments")["deployments"]
    assert [info[key] for key in ("name", "revision", "wanted", "ready", "reason")] == ["chat", 1, 2, 2, None]
    workers = corral.get("/workers")["workers"]
    assert [(w["source"], w["deployment"], w["pool"], w["labels"]) for w in workers] == [
        ("deployment", "chat", "chat", {"team": "a"})
    ] * 2
    assert content(corral.chat("chat")) == content(corral.chat(MODEL)) == "one"
    assert corral.model_names() == [MODEL, "chat"]
    exported = corral.get("/fleet")
    assert exported["pools"] == {}
    assert corral.apply(json.dumps(exported), 200, prune=True)["status"] == "unchanged"
    first, second = info["replicas"]
    assert "starting with the answer one" in corral.get(f"/deployments/chat/replicas/{first['name']}/log")["log"]

    with chatting(corral) as answers:
        os.kill(first["pid"], signal.SIGKILL)
        info = wait_deployment(corral, status="ready", condition=lambda info: first["pid"] not in pids(info))
        assert second["pid"] in pids(info)
        assert "signal 9" in info["ended_replicas"][0]["reason"]
        # With no replica left, requests wait for the next.
        corral.finish(corral.accept("POST", "/deployments/chat/scale", {"replicas": 1}))
        (last,) = pids(corral.get("/deployments/chat"))
        os.kill(last, signal.SIGKILL)
        info = wait_deployment(corral, status="ready", revision=1, condition=lambda info: last not in pids(info))
        answers.wait_for_more("one")
    assert answers.keys() == {"one"}

    other = json.dumps({"deployments": {"other": scripted("--model", "other-model")}})
    assert corral.apply(other, 200, dry_run=True)["diff"]["unlisted_settings"] == ["deployment chat"]
    corral.finish(corral.apply(other, prune=True))
    assert not any(map(is_alive, pids(info)))
    assert [one["name"] for one in corral.get("/deployments")["deployments"]] == ["other"]
    assert error(corral.chat("chat"), 404)["code"] == "model_not_found"


def test_replicas_are_adopted_and_a_pid_that_was_used_again_is_left_alone(start_corral, cleanup):
    corral = start_corral(*ALLOW_COMMANDS)
    kept, lost = deploy(corral, scripted(replicas=2))["replicas"]
    corral.kill()
    os.kill(lost["pid"], signal.SIGKILL)
    stranger = subprocess.Popen(["sleep", "600"], start_new_session=True)
    cleanup.callback(stranger.kill)
    record = corral.data_dir / "replicas" / f"{lost['name']}.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"pid": stranger.pid}))

    corral = start_corral(*ALLOW_COMMANDS)
    info = wait_deployment(corral, status="ready", condition=lambda info: info["ended_replicas"])
    assert info["replicas"][0] == kept
    assert len(pids(info) - {kept["pid"], lost["pid"], stranger.pid}) == 1
    assert corral.terminate() == 0
    assert "2 local replica(s) go on running" in corral.output

    corral = start_corral()
    assert "--local-engines" in corral.get("/deployments/chat")["reason"]
    assert content(corral.chat()) == "one"
    removal = corral.accept("DELETE", "/deployments/chat")
    start_corral(*ALLOW_COMMANDS)
    corral.finish(removal)
    assert not any(map(is_alive, pids(info)))
    assert stranger.poll() is None


def test_a_crash_loop_shows_the_log_and_backs_off(corral):
    job = corral.finish(put(corral, scripted("--crash", "no such model: typo", model="typo")), "failed")
    assert "no such model: typo" in job["error"]
    info = wait_deployment(corral, status="failing", condition=lambda info: len(info["ended_replicas"]) >= 3)
    assert "exited with status 1" in info["reason"]
    assert info["reason"].endswith("starting with the answer one\nno such model: typo")
    refusal = error(corral.chat("chat"), 503)["message"]
    assert "cannot start a replica" in refusal
    assert "no such model" not in refusal
    corral.finish(corral.accept("POST", "/deployments/chat/scale", {"replicas": 0}))
    assert wait_deployment(corral, status="stopped")["reason"] is None
    assert deploy(corral, scripted())["reason"] is None


def test_a_reason_marks_where_it_cuts_a_long_line_of_the_log(corral):
    corral.finish(put(corral, scripted("--crash", "x" * 2000 + " the cause")), "failed")
    reason = wait_deployment(corral, status="failing")["reason"]
    assert reason.endswith("Its log ends:\n…" + "x" * 1190 + " the cause")


def test_a_change_that_leaves_a_model_unserved_says_so(corral):
    idle = scripted(model="idle", replicas={"min": 0, "max": 1, "idle_secs": 1})
    deploy(corral, idle)
    wait_deployment(corral, status="idle")
    assert error(corral.request("PUT", "/deployments/chat", idle, headers={"If-None-Match": "*"}), 412)["code"] == (
        "deployment_exists"
    )
    for method, path, body in (
        ("POST", "/deployments/chat/scale", {"replicas": 0}),
        ("PUT", "/deployments/chat", idle | {"replicas": 0}),
        ("DELETE", "/deployments/chat", None),
    ):
        assert corral.request("PUT", "/deployments/chat", idle).json()["warning"] is None
        wait_deployment(corral, status="idle")
        assert "This leaves idle" in corral.request(method, path, body).json()["warning"]


def test_gpus_ports_and_programs_that_are_missing_give_reasons(start_corral, cleanup):
    corral = start_corral(*ALLOW_COMMANDS, env={"CUDA_VISIBLE_DEVICES": "4,5,7"})
    info = deploy(corral, scripted(gpus=1, replicas=3))
    assert sorted(state_of(one)["env"]["CUDA_VISIBLE_DEVICES"] for one in info["replicas"]) == ["4", "5", "7"]
    port = HeldPort()
    cleanup.callback(port.close)
    cleanup.enter_context(port.listener()).listen()
    for spec, reason in (
        (scripted("--answer", "two", gpus=1, replicas=3), "it needs 1 GPU(s), and 0 of this machine's 3 are free"),
        (scripted("--port", port.port, replicas=3), f"the port {port.port} is taken"),
        (scripted(command=["no-such-engine --fast"], replicas=3), "No shell is used"),
    ):
        assert reason in corral.finish(put(corral, spec), "failed")["error"]
        after = corral.get("/deployments/chat")
        assert reason in after["reason"]
        assert (after["revision"], after["replicas"]) == (1, info["replicas"])

    # With no GPU to spare, one replica makes way for the next.
    with chatting(corral) as answers:
        rollout = {"max_surge": 0, "max_unavailable": 2, "canary": {"secs": 0}}
        info = deploy(corral, scripted("--answer", "two", gpus=1, replicas=3, rollout=rollout))
        answers.wait_for_more("two")
    assert answers.keys() == {"one", "two"}
    assert sorted(gpu for one in info["replicas"] for gpu in one["gpus"]) == ["4", "5", "7"]


def test_arguments_stay_text_and_secrets_stay_behind(start_corral, http_engine):
    secrets = {
        "CORRAL_ADMIN_KEY": ADMIN_KEY,
        "CORRAL_SECRET_KEY": "s" * 40,
        "ENGINE_KEY": "k",
        "PAGER_URL": "http://127.0.0.1:9/",
    }
    corral = start_corral(*ALLOW_COMMANDS, env=secrets | {"OTHER_KEY": "passed on"})
    corral.headers = bearer(ADMIN_KEY)
    notes = ["$(touch x); `id` $HOME *", '{"json": {"port": 1}}', "", "é\n"]
    fleet = {
        "deployments": {"chat": scripted(*(f"--note={note}" for note in notes), command=ENGINE)},
        "pools": {"other": {"workers": [{"url": http_engine(models=["other"]).url, "api_key_env": "ENGINE_KEY"}]}},
        "workflows": {"page": {"steps": [{"name": "page", "http": {"url_env": "PAGER_URL"}}]}},
    }
    corral.finish(corral.apply(json.dumps(fleet)))
    (replica,) = corral.get("/deployments/chat")["replicas"]
    state = state_of(replica)
    assert state["argv"] == [f"--note={note}" for note in notes]
    assert state["env"]["OTHER_KEY"] == "passed on"
    assert not secrets.keys() & state["env"].keys()
    viewer = bearer(corral.make_key("eyes", "viewer")["key"])
    assert corral.request("GET", "/deployments/chat", headers=viewer).ok
    assert corral.request("GET", f"/deployments/chat/replicas/{replica['name']}/log", headers=viewer).status_code == 403


def test_a_replica_stops_only_once_it_is_drained_and_its_helpers_end_with_it(corral, tmp_path, in_background):
    hold = tmp_path / "hold"
    with_helper = ["sh", "-c", 'sleep 600 & exec "$@"', "sh", *ENGINE]
    (replica,) = deploy(corral, scripted("--hold", hold, command=with_helper))["replicas"]
    # One that an operator drains keeps its place. One whose worker is removed is replaced.
    corral.finish(corral.drain(replica["worker_id"]))
    wait_deployment(corral, ready=0, condition=lambda info: "drained by hand" in (info["reason"] or ""))
    wait_for(lambda: "drained" in error(corral.chat(), 503)["message"])
    (helper,) = psutil.Process(replica["pid"]).children()
    corral.accept("DELETE", f"/workers/{replica['worker_id']}")
    (replica,) = wait_deployment(corral, status="ready", ready=1)["replicas"]
    wait_for(lambda: not is_alive(helper.pid))

    hold.touch()
    answer = in_background(corral.chat)
    corral.wait_worker(replica["worker_id"], load=1)
    removal = corral.accept("DELETE", "/deployments/chat")
    assert "no ready worker" in removal["warning"]
    corral.wait_worker(replica["worker_id"], status="draining")
    assert is_alive(replica["pid"])
    hold.unlink()
    assert content(answer.result()) == "one"
    corral.finish(removal)
    assert not is_alive(replica["pid"])


def test_nothing_is_started_without_the_flag(start_corral):
    corral = start_corral("--local-engines", "Corral,llamacpp")
    in_cluster = {"engine": "corral", "model": "m", "kubernetes": {"namespace": "llm", "image": "i"}}
    for spec, flag in (
        (scripted(), "--local-engines command"),
        ({"engine": "vllm", "model": "m"}, "--local-engines vllm"),
        (in_cluster, "--deployment-namespaces llm"),
    ):
        assert flag in error(corral.request("PUT", "/deployments/chat", spec), 400)["message"]
        assert flag in corral.apply(json.dumps({"deployments": {"chat": spec}}), 400)["error"]["message"]
    assert corral.get("/deployments")["total"] == corral.get("/jobs")["total"] == 0


def test_a_process_with_only_the_api_takes_what_another_may_start(start_corral):
    start_corral(*ALLOW_COMMANDS, "--only", "jobs")
    corral = start_corral("--only", "api,router")
    wait_for(lambda: corral.request("PUT", "/deployments/chat", scripted()).status_code == 202)
    (replica,) = wait_deployment(corral, status="ready")["replicas"]
    assert content(corral.chat()) == "one"
    log = corral.get(f"/deployments/chat/replicas/{replica['name']}/log")
    assert (log["log"], log["is_current"]) == ("starting with the answer one\n", True)
