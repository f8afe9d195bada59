"""Rollouts under traffic, with scripted engines."""

import json
import re

import psutil
import pytest

from tests.support.corral import content, error, steps
from tests.support.deployments import ALLOW_COMMANDS, chatting, deploy, pids, put, scripted, wait_deployment
from tests.support.waiting import wait_for

BRIEF = {"canary": {"percent": 25, "secs": 1}}
ENDLESS = {"canary": {"percent": 25, "secs": 3600}}


def in_phase(phase):
    return lambda info: info["rollout"] and info["rollout"]["phase"] == phase


def test_a_revision_surges_takes_its_share_and_replaces_the_rest(corral):
    old = deploy(corral, scripted(replicas=2))
    rollout = put(corral, scripted("--answer", "two", replicas=2, rollout=ENDLESS))
    info = wait_deployment(corral, revision=2, ready=3, condition=in_phase("canary"))
    assert pids(old) < pids(info)
    assert sorted(content(corral.chat()) for _ in range(20)) == ["one"] * 15 + ["two"] * 5

    with chatting(corral) as answers:
        # Only the rollout's settings change, so the same canary goes on.
        edit = put(corral, scripted("--answer", "two", replicas=2, rollout=BRIEF))
        assert corral.finish(rollout, "cancelled")["error_code"] == "superseded"
        while not corral.job(edit)["finished_at"]:
            seen = corral.get("/deployments/chat")
            assert seen["ready"] >= 2
            assert len(seen["replicas"]) <= 3
        answers.wait_for_more("two")
    assert answers.keys() == {"one", "two"}
    assert steps(corral.finish(edit))["watch_canary"]["output"]["new"]["requests"] >= 5
    new = corral.get("/deployments/chat")
    assert (new["revision"], new["status"], new["reason"]) == (3, "ready", None)
    assert pids(info) & pids(new) == pids(info) - pids(old)

    assert pids(deploy(corral, scripted("--answer", "two", replicas=3))) > pids(new)
    corral.finish(corral.accept("POST", "/deployments/chat/rollback", {"revision": 1}))
    back = corral.get("/deployments/chat")
    assert (content(corral.chat()), back["revision"], back["wanted"]) == ("one", 5, 3)
    assert [one["outcome"] for one in back["revisions"]] == ["succeeded"] * 3 + ["superseded", "succeeded"]
    corral.finish(corral.accept("POST", "/deployments/chat/restart"))
    assert not pids(corral.get("/deployments/chat")) & pids(back)


def test_a_revision_that_fails_real_requests_is_rolled_back_and_no_client_sees_it(corral):
    old = deploy(corral, scripted(replicas=2))
    # A refusal counts as unanswered at once, and as a failure only when another replica has answered.
    refused = "it failed|unanswered"
    with chatting(corral) as answers:
        for arguments, reason in (
            (("--status", 500), refused),
            (("--status", 400), refused),
            (("--status", 503), refused),
            (("--secs", 0.6), "s to begin"),
            (("--crash", "out of memory"), "out of memory"),
        ):
            spec = scripted(*arguments, replicas=2, rollout={"canary": {"percent": 50, "secs": 1}})
            job = corral.finish(corral.apply(json.dumps({"deployments": {"chat": spec}})), "failed")
            assert job["error_code"] == "rollout_failed"
            assert "rolled back to revision 1" in job["error"]
            assert re.search(reason, job["error"])
            info = corral.get("/deployments/chat")
            assert (info["revision"], info["spec"], info["replicas"]) == (1, old["spec"], old["replicas"])
            assert re.search(reason, info["reason"])
    assert answers.keys() == {"one"}
    assert len(corral.events("deployment.rolled_back")) == 5


def test_a_watch_that_is_shorter_than_the_time_between_reports_still_sees_its_requests(corral):
    deploy(corral, scripted())
    with chatting(corral):
        # Refusals open no circuit, so no router reports early.
        for status in (400, 413, 422):
            spec = scripted("--status", status, rollout={"canary": {"percent": 50, "secs": 0.1}})
            assert steps(corral.finish(put(corral, spec), "failed"))["watch_canary"]["state"] == "failed"


def test_a_request_that_every_revision_refuses_is_not_held_against_the_canary(corral):
    deploy(corral, scripted("--status", 400))
    with chatting(corral, pause_secs=0.5) as answers:
        deploy(corral, scripted("--status", 400, "--answer", "two", rollout=BRIEF))
    assert {status for status, _ in answers} == {400}


def test_a_cancel_rolls_back_and_moves_the_requests_that_hang(corral, tmp_path, in_background):
    old, hold = deploy(corral, scripted()), tmp_path / "hold"
    hold.touch()
    rollout = put(corral, scripted("--hold", hold, rollout={"canary": {"percent": 100, "secs": 3600}}))
    canary = wait_deployment(corral, condition=in_phase("canary"))["replicas"][1]
    answer = in_background(corral.chat)
    corral.wait_worker(canary["worker_id"], load=1)
    corral.accept("POST", f"/jobs/{rollout['job_id']}/cancel")
    assert content(answer.result()) == "one"
    info = wait_deployment(corral, status="ready", revision=1, replicas=old["replicas"])
    assert "cancelled" in info["reason"]
    assert error(corral.request("POST", f"/jobs/{rollout['job_id']}/retry"), 409)["code"] == "job_superseded"
    assert error(corral.request("POST", "/deployments/chat/rollback"), 409)["code"] == "nothing_to_roll_back"


def test_an_edit_during_a_rollout_drops_its_canary(corral):
    deploy(corral, scripted(replicas=2))
    with chatting(corral) as answers:
        put(corral, scripted("--answer", "two", replicas=2, rollout=ENDLESS))
        answers.wait_for_more("two")
        info = deploy(corral, scripted("--answer", "three", replicas=2))
    assert answers.keys() == {"one", "two", "three"}
    assert [one["revision"] for one in info["replicas"]] == [3, 3]


def test_a_deployments_name_follows_a_change_of_its_model(corral):
    deploy(corral, scripted("--model", "a"))
    with chatting(corral, model="chat") as answers:
        corral.finish(put(corral, scripted("--model", "b", "--status", 422, rollout=BRIEF)), "failed")
        deploy(corral, scripted("--model", "b", "--answer", "two", rollout=BRIEF))
        answers.wait_for_more("two")
    assert answers.keys() == {"one", "two"}
    assert corral.model_names() == ["b", "chat"]


@pytest.mark.parametrize(("status", "ending", "revision"), [(200, "succeeded", 2), (500, "failed", 1)])
def test_corral_is_killed_in_every_phase(start_corral, tmp_path, status, ending, revision):
    router, corral = start_corral("--only", "api,router"), start_corral(*ALLOW_COMMANDS, "--only", "api,jobs")
    mark, go, hold = ("--note", tmp_path), tmp_path / "go", tmp_path / "hold"
    deploy(corral, scripted(*mark, "--hold", hold, replicas=2))
    wait_for(lambda: router.request("GET", "/readiness").json()["healthy_workers"] == 2)

    def crash():
        corral.kill()
        return start_corral(*ALLOW_COMMANDS, "--only", "api,jobs")

    with chatting(router) as answers:
        spec = scripted(*mark, "--answer", "two", "--status", status, "--start-after", go, replicas=2, rollout=BRIEF)
        rollout = put(corral, spec)
        corral = crash()
        wait_deployment(router, condition=lambda info: len(pids(info) - {None}) == 3)
        corral = crash()
        go.touch()
        wait_deployment(router, condition=lambda info: not in_phase("surge")(info))
        corral = crash()
        wait_deployment(router, condition=lambda info: not in_phase("canary")(info))
        corral = crash()
        router.finish(rollout, ending)
    assert answers.keys() == ({"one", "two"} if status == 200 else {"one"})
    info = wait_deployment(router, status="ready", revision=revision)

    def running():
        return {one.pid for one in psutil.process_iter(["cmdline"]) if str(tmp_path) in (one.info["cmdline"] or ())}

    wait_for(lambda: running() == pids(info))


def test_a_canary_whose_clients_give_up_or_that_is_scaled_away_is_rolled_back(corral, tmp_path):
    deploy(corral, scripted())
    (hold := tmp_path / "hold").touch()
    accepted = put(corral, scripted("--hold", hold, rollout={"canary": {"percent": 100, "secs": 3600}}))
    info = wait_deployment(corral, condition=in_phase("canary"))
    canary = next(one["worker_id"] for one in info["replicas"] if one["revision"] == 2)

    def give_up_once():
        with corral.unanswered_chat():
            wait_for(lambda: corral.worker(canary)["load"])
        wait_for(lambda: not corral.request("GET", f"/workers/{canary}").json().get("load"))

    for _ in range(3):
        give_up_once()
    assert "unanswered" in corral.finish(accepted, "failed")["error"]

    accepted = put(corral, scripted("--answer", "two", rollout=ENDLESS))
    corral.accept("POST", "/deployments/chat/scale", {"replicas": 0})
    assert "scaled to 0" in corral.finish(accepted, "failed")["error"]
    wait_deployment(corral, revision=1, status="stopped")


def test_a_rollback_keeps_the_number_of_replicas_and_twins_are_warned_of(corral):
    deploy(corral, scripted(model="m"))
    deploy(corral, scripted("--answer", "two", model="m"))
    corral.finish(corral.accept("POST", "/deployments/chat/scale", {"replicas": 2}))
    corral.finish(corral.accept("POST", "/deployments/chat/rollback"))
    assert (corral.get("/deployments/chat")["ready"], content(corral.chat("m"))) == (2, "one")
    assert "twin and chat both serve m" in put(corral, scripted(model="m", replicas=0), "twin")["warning"]
