"""The steps `http` and `exec`."""

import asyncio
import hashlib
import hmac
import json
from contextlib import suppress

import psutil
import pytest
from aiohttp import web

from tests.support.corral import MODEL, error, steps
from tests.support.waiting import wait_for

QUICK = {"retry_delay_secs": 0.01}


@pytest.fixture
def hooks(tmp_path):
    """Writes a shell script into the hooks folder, and gives the step that runs it."""
    (folder := tmp_path / "hooks").mkdir()

    def write(script, name="hook.sh", **fields):
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
        return {"name": "hook", "exec": {"program": name}, **fields}

    write.folder = folder
    return write


def run_one(corral, state="succeeded", **fields):
    """The job of the run's only worker."""
    accepted = corral.run("own", **fields)
    corral.finish(accepted, state)
    [child] = corral.children(accepted)
    return child


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def read_pid(file):
    return int(wait_for(lambda: file.exists() and file.read_text().strip()))


def test_a_webhook_gets_the_job_its_worker_the_params_and_a_signature(start_corral, http_engine, receiver):
    corral = start_corral(env={"HOOK_SECRET": "signing-secret"})
    labels = {"note": '"; rm -rf / #\n<b>'}
    worker_id = corral.add((engine := http_engine()).url, labels=labels, pool="chat")
    step = {"name": "tell", "http": {"url": receiver.hook, "secret_env": "HOOK_SECRET"}, "params": {"c": "step"}}
    corral.declare("own", step, params={"a": "default", "b": "default", "c": None})
    assert error(corral.request("POST", "/jobs", {"workflow": "own"}), 400)["param"] == "params"
    job = run_one(corral, params={"b": {"n": 2}, "c": "run"})

    [body], [request] = receiver.bodies, receiver.requests
    worker = body.pop("worker")
    assert body == {
        "workflow": "own",
        "step": "tell",
        "job_id": job["id"],
        "params": {"a": "default", "b": {"n": 2}, "c": "step"},
    }
    assert {
        "id": worker_id,
        "url": engine.url,
        "pool": "chat",
        "labels": labels,
        "model_id": MODEL,
    }.items() <= worker.items()
    digest = hmac.new(b"signing-secret", request.body, hashlib.sha256).hexdigest()
    assert request.headers["x-corral-signature"] == f"sha256={digest}"


def test_each_status_of_a_webhook(corral, http_engine, receiver, start_receiver):
    corral.add(http_engine().url)
    corral.declare("own", {"name": "tell", "http": {"url": receiver.hook}, "retries": 2, "timeout_secs": 1, **QUICK})
    later = {"status": 202, "headers": {"Retry-After": "0"}}

    async def never(request):
        await asyncio.Event().wait()

    receiver.replies = [{"status": 503}, later, later, later, never, {"status": 202, "text": "taken"}]
    assert steps(run_one(corral))["tell"]["output"] == {"status": 202, "response": "taken"}
    assert (len(receiver.keys), len(set(receiver.keys))) == (6, 1)

    elsewhere = start_receiver()
    for reply, tries in [
        ({"status": 500}, 3),
        ({"status": 409}, 1),
        ({"status": 307, "headers": {"Location": elsewhere.hook}}, 1),
    ]:
        receiver.requests.clear()
        receiver.replies = [reply] * tries
        job = run_one(corral, "failed")
        assert (job["error_code"], len(receiver.requests)) == ("hook_failed", tries)
    assert elsewhere.requests == []
    corral.finish(corral.accept("POST", f"/jobs/{job['parent_id']}/retry"))
    assert (len(receiver.keys), len(set(receiver.keys))) == (2, 1)


def test_an_endless_response_is_bounded(corral, http_engine, receiver):
    async def endless(request):
        response = web.StreamResponse()
        await response.prepare(request)
        with suppress(ConnectionError):
            while True:
                await response.write(b"x" * 65536)
        return response

    corral.add(http_engine().url)
    corral.declare("own", {"name": "tell", "http": {"url": receiver.hook}})
    receiver.replies = [endless]
    assert steps(run_one(corral))["tell"]["output"]["response"] == "x" * 2000


def test_after_a_crash_a_step_goes_on_with_the_same_key(start_corral, http_engine, receiver, hooks):
    corral = start_corral("--hooks-dir", hooks.folder)
    corral.add(http_engine().url)
    script = 'echo "$CORRAL_IDEMPOTENCY_KEY" >> keys; [ -e pid ] && exit 0; echo $$ > pid; sleep 1000'
    corral.declare("own", {"name": "tell", "http": {"url": receiver.hook}}, hooks(script))
    receiver.gate.clear()
    accepted = corral.run("own")
    receiver.wait_bodies(1)
    corral.declare("own", {"name": "edited", "approval": {}})  # which no running job notices
    corral.kill()
    receiver.gate.set()

    corral = start_corral("--hooks-dir", hooks.folder)
    orphan = read_pid(hooks.folder / "pid")
    # The program may be quicker than Corral's own record of it, by which the next run finds it.
    wait_for(lambda: any(file.read_text().startswith(f"{orphan} ") for file in corral.data_dir.rglob("*.pid")))
    corral.kill()
    assert not has_ended(orphan)
    start_corral("--hooks-dir", hooks.folder).finish(accepted)
    assert has_ended(orphan)
    keys = (hooks.folder / "keys").read_text().split()
    assert receiver.keys == receiver.keys[:1] * 2
    assert keys == keys[:1] * 2 != receiver.keys


def test_a_program_gets_text_on_stdin_and_none_of_corrals_secrets(start_corral, http_engine, hooks):
    corral = start_corral("--hooks-dir", hooks.folder, env={"CORRAL_SECRET_KEY": "sealing-secret"})
    corral.add(http_engine().url, labels={"x": "$(touch injected)"})
    step = hooks('cat > stdin; env > env; printf "%s|" "$@"')
    step["exec"]["args"] = ["two words", "; touch injected"]
    corral.declare("own", step)
    assert steps(run_one(corral))["hook"]["output"] == {"exit_code": 0, "output": "two words|; touch injected|"}
    assert json.loads((hooks.folder / "stdin").read_text())["worker"]["labels"] == {"x": "$(touch injected)"}
    assert "sealing-secret" not in (hooks.folder / "env").read_text()
    assert not (hooks.folder / "injected").exists()


def test_a_program_is_bounded_and_only_what_it_leaves_behind_lives_on(start_corral, http_engine, hooks, cleanup):
    corral = start_corral("--hooks-dir", hooks.folder)
    corral.add(http_engine().url)
    for script, fields, code, words in [
        ("echo no space left >&2; exit 3", {}, "hook_failed", "exited with 3: no space left"),
        ("yes", {}, "hook_failed", "wrote over 16 MiB"),
        ("echo stuck; sleep 1000 & echo $! > slow; wait", {"timeout_secs": 2}, "step_timeout", "within 2 s: stuck"),
    ]:
        corral.declare("own", hooks(script, **fields))
        job = run_one(corral, "failed")
        assert (job["error_code"], words in job["error"]) == (code, True), job["error"]
    wait_for(lambda: has_ended(read_pid(hooks.folder / "slow")))

    corral.declare("own", hooks("sleep 1000 & echo $! > server"))
    run_one(corral)
    server = read_pid(hooks.folder / "server")
    cleanup.callback(psutil.Process(server).kill)
    assert not has_ended(server)

    corral.declare("own", hooks("echo $$ > cancelled; sleep 1000"))
    accepted = corral.run("own")
    pid = read_pid(hooks.folder / "cancelled")
    corral.accept("POST", f"/jobs/{corral.children(accepted)[0]['id']}/cancel")
    wait_for(lambda: has_ended(pid))


def test_exec_stays_inside_the_hooks_folder(start_corral, http_engine, hooks, tmp_path):
    def refusal(corral, program):
        body = {"steps": [{"name": "a", "exec": {"program": program}}]}
        return error(corral.request("PUT", "/workflows/own", body), 400)["message"]

    corral, step = start_corral("--hooks-dir", hooks.folder), hooks("true")
    outside = tmp_path / "outside.sh"
    outside.write_text("#!/bin/sh\ntouch ran\n")
    outside.chmod(0o755)
    (hooks.folder / "link").symlink_to(outside)
    (hooks.folder / "plain").touch()
    for program in ("../outside.sh", str(outside), "link"):
        assert "leads outside" in refusal(corral, program)
    for program in ("missing", ".", "hook.sh --flag", "x" * 500):
        assert "has no program" in refusal(corral, program)
    assert "not executable" in refusal(corral, "plain")
    assert "without --hooks-dir" in refusal(start_corral(folder="other"), "hook.sh")

    corral.add(http_engine().url)
    corral.declare("own", step)
    (hooks.folder / "link").replace(hooks.folder / "hook.sh")
    assert run_one(corral, "failed")["error_code"] == "bad_program"
    assert not (hooks.folder / "ran").exists()


def test_no_secret_reaches_a_job_an_event_an_export_or_the_database(start_corral, http_engine, start_receiver, hooks):
    receiver = start_receiver("/services/url-token")
    corral = start_corral("--hooks-dir", hooks.folder, env={"PAGER_URL": receiver.hook, "SIGN": 'signing-secret"/'})
    corral.add(http_engine(api_key="engine-key").url, api_key="engine-key")
    page = {"http": {"url_env": "PAGER_URL", "secret_env": "SIGN"}, "retries": 0}
    receiver.replies = [{"status": 404, "text": json.dumps('no url-token here, nor signing-secret"/')}]
    corral.declare("own", hooks("env | grep -e PAGER -e SIGN; echo engine-key"), {"name": "page", **page})
    assert "[secret]" in run_one(corral, "failed")["error"]
    receiver.stop()
    assert "PAGER_URL could not be reached: Connection refused" in run_one(corral, "failed")["error"]

    shown = json.dumps([corral.get(path) for path in ("/jobs", "/events", "/fleet", "/workflows")]) + corral.output
    stored = b"".join(path.read_bytes() for path in corral.data_dir.glob("corral.db*")).decode(errors="replace")
    assert [word for word in ("url-token", "signing-secret", "engine-key") if word in shown + stored] == []
