"""Steps that are added to the built-in workflows, and approvals."""

from tests.support.corral import MODEL, bearer, error, steps
from tests.support.waiting import wait_for

GATE = {"name": "sign-off", "before": "activate", "approval": {"message": "Is there a ticket?"}}


def wait_for_approval(corral, count):
    wait_for(lambda: len(corral.events("job.awaiting_approval")) == count)


def test_a_gate_holds_a_worker_until_an_admin_approves(guarded, http_engine):
    corral, engine = guarded, http_engine()
    corral.declare("register", GATE | {"when": {"pool": ["prod", "canary"], "model": MODEL}})
    assert (
        steps(corral.finish(corral.post_worker(http_engine(models=["other"]).url, pool="prod")))["sign-off"]["state"]
        == "skipped"
    )
    accepted = corral.post_worker(engine.url, pool="prod")
    wait_for_approval(corral, 1)
    assert "Is there a ticket?" in corral.wait_worker(accepted["worker_id"], status="pending")["last_error"]

    viewer, approve = bearer(corral.make_key("viewer", "viewer")["key"]), f"/jobs/{accepted['job_id']}/approve"
    for method, path in [("POST", approve), ("PUT", "/workflows/own"), ("POST", "/jobs"), ("PUT", "/notifications/n")]:
        assert corral.request(method, path, {}, viewer).status_code == 403
    lead = bearer(corral.make_key("lead", "admin")["key"])
    assert corral.request("POST", approve, {"reason": "ticket 7"}, lead).status_code == 202
    assert steps(corral.finish(accepted))["sign-off"]["output"] == {"approved_by": "lead", "reason": "ticket 7"}
    assert [event["actor"] for event in corral.events("job.approved")] == ["lead"]
    assert error(corral.request("POST", approve), 409)["code"] == "not_awaiting_approval"
    assert corral.chat().status_code == 200


def test_no_command_leads_around_a_gate(corral, http_engine):
    corral.declare("register", GATE)
    engine = http_engine()
    accepted = corral.post_worker(engine.url)
    worker = f"/workers/{accepted['worker_id']}"
    commands = [
        ("POST", f"/jobs/{accepted['job_id']}/retry", None),
        ("POST", f"{worker}/resume", None),
        ("PUT", worker, {"url": engine.url}),
        ("PATCH", worker, {"api_key": "new"}),
    ]
    for count, command in enumerate([None, *commands], 1):
        accepted = corral.accept(*command) if command else accepted
        wait_for_approval(corral, count)
        job_id = accepted.get("job_id") or accepted["id"]
        assert corral.cli("jobs", "reject", job_id, "--reason", "not today").returncode == 0
        job = corral.finish(accepted, "failed")
        assert (job["error_code"], job["error"]) == ("rejected", "sign-off: rejected by anonymous: not today")
        assert corral.get(worker)["status"] == "failed"


def test_an_approval_outlives_a_crash_and_can_time_out(start_corral, http_engine):
    corral = start_corral()
    corral.declare("register", GATE)
    applied = corral.apply(f"pools: {{a: {{workers: ['{http_engine().url}']}}}}")
    wait_for_approval(corral, 1)
    corral.kill()
    corral = start_corral()
    assert corral.cli("jobs", "approve", applied["job_id"], "--wait").returncode == 0
    corral.declare("register", GATE | {"timeout_secs": 0.2})
    assert corral.finish(corral.post_worker(http_engine().url), "failed")["error_code"] == "step_timeout"


def test_a_files_gate_holds_for_the_files_own_workers(corral, http_engine, receiver):
    receiver.status = 403
    applied = corral.apply(f"""
        pools: {{a: {{workers: ["{http_engine().url}"]}}}}
        workflows:
          register:
            steps: [{{name: inventory, before: activate, http: {{url: "{receiver.hook}"}}}}]
            on_failure: [{{name: page, http: {{url: "{receiver.hook}"}}}}]
    """)
    corral.finish(applied, "failed")
    asked, paged = receiver.bodies
    assert (asked["worker"]["status"], asked["worker"]["models"]) == ("pending", [{"id": MODEL}])
    assert (paged["step"], paged["error"].startswith("inventory: ")) == ("page", True)
    assert [worker["status"] for worker in corral.get("/workers")["workers"]] == ["failed"]


def test_a_step_after_a_removal_is_told_of_the_worker_and_can_be_retried(corral, http_engine, receiver):
    worker_id = corral.add((engine := http_engine()).url)
    corral.declare("remove", {"name": "forget", "http": {"url": receiver.hook}, "retries": 1})
    receiver.replies = [{"status": 500}] * 2
    accepted = corral.accept("DELETE", f"/workers/{worker_id}")
    corral.finish(accepted, "failed")
    assert corral.get("/workers")["total"] == 0
    corral.finish(corral.accept("POST", f"/jobs/{accepted['job_id']}/retry"))
    assert [body["worker"]["url"] for body in receiver.bodies] == [engine.url] * 3


def test_moving_a_serving_worker_to_where_a_gate_applies_waits_for_the_gate(corral, http_engine):
    corral.declare("register", {"name": "sign-off", "approval": {}, "when": {"pool": "prod"}})
    worker_id = corral.add((engine := http_engine()).url, pool="dev")
    for count, (verdict, state, pool) in enumerate([("reject", "failed", "dev"), ("approve", "succeeded", "prod")], 1):
        applied = corral.apply(f"pools: {{prod: {{workers: ['{engine.url}']}}}}")
        wait_for_approval(corral, count)
        corral.wait_worker(worker_id, status="ready", pool="dev")
        corral.accept("POST", f"/jobs/{applied['job_id']}/{verdict}")
        corral.finish(applied, state)
        corral.wait_worker(worker_id, status="ready", pool=pool)
    corral.finish(corral.accept("PATCH", f"/workers/{worker_id}", {"labels": {"zone": "b"}}))


def test_a_worker_that_broke_while_it_waited_for_approval_is_not_admitted(corral, http_engine):
    corral.declare("register", GATE)
    accepted = corral.post_worker((engine := http_engine()).url)
    wait_for_approval(corral, 1)
    engine.answer = ""
    corral.accept("POST", f"/jobs/{accepted['job_id']}/approve")
    assert corral.finish(accepted, "failed")["error"].startswith("verify_again: ")
