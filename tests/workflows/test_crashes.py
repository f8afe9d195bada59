"""kill -9 after each step of each workflow, in turn."""

import signal
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import UTC, datetime

import pytest
import requests

from corral.workflows.definitions import WORKER_WORKFLOWS, WORKFLOWS
from tests.support.corral import FAST_PROBES, MODEL, content, steps
from tests.support.deployments import ALLOW_COMMANDS, deploy, is_alive, pids, scripted
from tests.support.visitor import Visitor
from tests.support.waiting import wait_for


def crash_points(workflows):
    return [(name, step) for name in workflows for step in ["accepted", *(s.name for s in WORKFLOWS[name].steps)]]


def begin(workflow, corral, engine):
    """Bring about a job of the workflow. The process may be killed before it has replied."""
    if workflow == "register":
        return lambda: corral.post_worker(engine.url)
    worker_id = corral.add(engine.url)
    path = f"/workers/{worker_id}"
    if workflow == "update":
        return lambda: corral.accept("PUT", path, {"url": engine.url, "models": [{"id": "renamed"}]})
    if workflow == "refresh":
        return lambda: setattr(engine, "model", "renamed")
    if workflow == "resume":
        corral.finish(corral.drain(worker_id))
        return lambda: corral.accept("POST", f"{path}/resume")
    engine.gate.clear()
    stream = corral.open_stream()
    method, path = ("POST", f"{path}/drain") if workflow == "drain" else ("DELETE", path)
    return lambda: (corral.accept(method, path, {"force": True}), stream)


def stored_job_states(corral, workflow):
    with closing(sqlite3.connect(corral.data_dir / "corral.db")) as connection:
        return [state for (state,) in connection.execute("SELECT state FROM jobs WHERE workflow = ?", [workflow])]


def crash_and_restart(start_corral, workflow, step, prepare, *flags):
    """The restarted control plane, and the job, which has succeeded."""
    program = [sys.executable, "-m", "tests.workflows.crashing", workflow, step]
    doomed = start_corral(*FAST_PROBES, *flags, program=program)
    trigger = prepare(doomed)

    def trigger_quietly():
        with suppress(requests.RequestException):
            return trigger()

    with ThreadPoolExecutor() as pool:
        triggered = pool.submit(trigger_quietly)
        if step == "accepted":
            wait_for(lambda: stored_job_states(doomed, workflow))
            doomed.kill()
        triggered.result()
    assert doomed.wait() == -signal.SIGKILL
    order = ["accepted", *(s.name for s in WORKFLOWS[workflow].steps)]
    assert (stored_job_states(doomed, workflow) == ["succeeded"]) == (step == order[-1])
    crashed_at = datetime.now(UTC)

    corral = start_corral(*flags)
    (job,) = corral.get(f"/jobs?workflow={workflow}")["jobs"]
    done = steps(corral.finish(job))
    assert {record["state"] for record in done.values()} == {"succeeded"}
    done_before = [name for name in done if datetime.fromisoformat(done[name]["finished_at"]) < crashed_at]
    assert done_before == order[1 : order.index(step) + 1]
    kinds = [event["kind"] for event in corral.get("/events")["events"] if event["job_id"] == job["id"]]
    assert len(kinds) == len(set(kinds)), "no effect is committed twice"
    return corral, job


@pytest.mark.parametrize(("workflow", "step"), crash_points(["add", "apply", "maintain"]))
def test_a_restart_finishes_a_job_that_starts_others(start_corral, http_engine, workflow, step):
    old, new = http_engine(), http_engine()

    def prepare(corral):
        if workflow == "add":
            return lambda: Visitor(corral).post("/ui/workers/add", url=f"{old.url} {new.url}")
        corral.add(old.url)
        if workflow == "maintain":
            return lambda: corral.accept("POST", "/maintenance", {"action": "drain", "pool": "default"})
        with closing(sqlite3.connect(corral.data_dir / "corral.db", isolation_level=None)) as connection:
            # As if an earlier file had brought it, which here would have set off the crash.
            connection.execute("UPDATE workers SET source = 'file', revision = revision + 1")
            connection.execute("UPDATE registry SET revision = revision + 1")
        document = {"pools": {"chat": {"workers": [new.url]}}, "models": {MODEL: {"aliases": ["default"]}}}
        return lambda: corral.accept("PUT", "/fleet?prune=true&wait=true", document)

    corral, job = crash_and_restart(start_corral, workflow, step, prepare)
    workers = [(worker["url"], worker["status"]) for worker in corral.get("/workers")["workers"]]
    children = [child["workflow"] for child in corral.get(f"/jobs?parent_id={job['id']}")["jobs"]]
    if workflow == "maintain":
        assert (workers, children) == ([(old.url, "drained")], ["drain"])
    elif workflow == "add":
        assert (sorted(workers), children) == (sorted([(old.url, "ready"), (new.url, "ready")]), ["register"] * 2)
    else:
        assert (workers, children) == ([(new.url, "ready")], ["remove", "register"])
        assert corral.chat("default").ok


@pytest.mark.parametrize(("workflow", "step"), crash_points(WORKER_WORKFLOWS))
def test_a_restart_finishes_a_workers_job(start_corral, grpc_engine, workflow, step):
    engine = grpc_engine()
    corral, job = crash_and_restart(start_corral, workflow, step, lambda doomed: begin(workflow, doomed, engine))
    workers = corral.get("/workers")["workers"]
    status = {"drain": "drained", "remove": None}.get(workflow, "ready")
    assert [(w["id"], w["status"], w["load"]) for w in workers] == ([(job["worker_id"], status, 0)] if status else [])
    if status == "ready":
        name = "renamed" if workflow in ("update", "refresh") else MODEL
        assert corral.model_names() == [name]
        assert content(corral.chat(name)) == engine.answer
    else:
        assert corral.model_names() == []


@pytest.mark.parametrize(("workflow", "step"), crash_points(["deployment:scale", "deployment:remove"]))
def test_a_restart_finishes_a_deployments_job(start_corral, workflow, step):
    """Rollouts are killed in their own tests."""
    wanted = 2 if workflow == "deployment:scale" else 0
    before = set()

    def prepare(corral):
        before.update(pids(deploy(corral, scripted())))
        if wanted:
            return lambda: corral.accept("POST", "/deployments/chat/scale", {"replicas": wanted})
        return lambda: corral.accept("DELETE", "/deployments/chat")

    corral, _ = crash_and_restart(start_corral, workflow, step, prepare, *ALLOW_COMMANDS)
    assert [worker["status"] for worker in corral.get("/workers")["workers"]] == ["ready"] * wanted
    assert [is_alive(pid) for pid in before] == [bool(wanted)]


def test_every_workflow_is_killed_somewhere():
    deployments = {"deployment:rollout", "deployment:scale", "deployment:remove"}
    assert WORKFLOWS.keys() == {*WORKER_WORKFLOWS, "add", "apply", "maintain", *deployments}
