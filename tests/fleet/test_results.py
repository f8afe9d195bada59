"""A job over many workers lists each with its outcome, and succeeds only if it did what was asked."""

import json

from tests.fleet.test_apply import apply, fleet, statuses
from tests.support.corral import MODEL, NO_CHECKS, NO_PROBES, bearer, error, steps
from tests.support.http_engine import answering
from tests.support.visitor import Visitor
from tests.support.waiting import wait_for


def outcomes(job):
    return {worker["url"]: worker["outcome"] for worker in job["workers"]}


def id_of(corral, engine):
    return next(worker["id"] for worker in corral.get("/workers")["workers"] if worker["url"] == engine.url)


def retry(corral, job):
    return corral.accept("POST", f"/jobs/{job['id']}/retry")


def bulk(corral, action, **fields):
    return corral.accept("POST", "/maintenance", {"action": action, "pool": "default", **fields})


def busy_worker(corral, http_engine):
    """The only worker so far, with a stream that ends when its gate is opened."""
    engine = http_engine()
    engine.id = corral.add(engine.url)
    engine.gate.clear()
    return engine, corral.open_stream()


def test_a_failed_apply_fails_again_until_its_workers_serve(corral, http_engine, tmp_path):
    locked, late = http_engine(api_key="key"), http_engine(started=False)
    (file := tmp_path / "fleet.json").write_text(json.dumps(fleet(locked.url)))
    corral.finish(corral.accept("PUT", "/fleet", fleet(locked.url)), "failed")
    again = corral.cli("apply", file, "--wait", "--json")
    result = json.loads(again.stdout)
    assert (again.returncode, result["state"], outcomes(result["job"])) == (1, "failed", {locked.url: "failed"})

    locked.api_key = None
    corral.finish(corral.accept("PUT", "/fleet", fleet(locked.url)))
    corral.accept("PUT", "/fleet", both := fleet(locked.url, late.url))
    assert corral.ok("PUT", "/fleet", both)["diff"]["unready"][0]["status"] == "pending"
    file.write_text(json.dumps(both))
    impatient = corral.cli("apply", file, "--wait-timeout-secs", 0, "--json")
    waiting = json.loads(impatient.stdout)
    assert impatient.returncode == 1 and not waiting["job"]["finished_at"]
    late.start()
    corral.finish(waiting)
    assert corral.ok("PUT", "/fleet?wait=true", both)["status"] == "unchanged"


def test_waiting_excuses_a_drained_worker_but_not_an_unserved_model(corral, http_engine):
    first, second = http_engine(), http_engine()
    apply(corral, document := fleet(first.url, second.url))
    corral.finish(corral.drain(id_of(corral, first)))
    assert corral.ok("PUT", "/fleet?wait=true", document)["status"] == "unchanged"
    corral.finish(corral.drain(id_of(corral, second)))
    job = corral.finish(corral.accept("PUT", "/fleet?wait=true", document), "failed")
    assert job["error_code"] == "not_serving" and MODEL in job["error"] and set(outcomes(job).values()) == {"skipped"}


def test_a_cancelled_registration_fails_its_apply_and_a_corrected_one_does_not(corral, http_engine):
    good, late = http_engine(), http_engine(api_key="key", started=False)
    applied = corral.accept("PUT", "/fleet", fleet(good.url, late.url))
    corral.accept("POST", f"/jobs/{corral.children(applied)[1]['id']}/cancel")
    job = corral.finish(applied, "failed")
    assert outcomes(job) == {good.url: "done", late.url: "cancelled"}

    retry(corral, job)
    corrected = corral.accept("PATCH", f"/workers/{id_of(corral, late)}", {"api_key": "key"})
    wait_for(lambda: corrected["job_id"] in (steps(corral.job(job))["await_children"]["waiting_for"] or ""))
    late.start()
    assert corral.finish(job)["workers"][1]["job_id"] == corrected["job_id"]

    locked = http_engine(api_key="key")
    job = corral.finish(corral.accept("PUT", "/fleet?owner=a", fleet(locked.url)), "failed")
    assert corral.ok("PUT", "/fleet?owner=b", fleet())["job_id"] is None
    corral.finish(retry(corral, job), "failed")
    assert corral.ok("PUT", "/fleet?owner=a", fleet())["job_id"] is None
    refused = corral.request("POST", f"/jobs/{job['id']}/retry")
    assert error(refused, 409)["code"] == "job_superseded", "its owner has moved on, though with no job"


def test_a_retried_add_keeps_its_failed_worker(corral, http_engine):
    good, locked = http_engine(), http_engine(api_key="key")
    Visitor(corral).post("/ui/workers/add", url=f"{good.url}\n{locked.url}")
    job = corral.finish(corral.get("/jobs?workflow=add")["jobs"][0], "failed")
    corral.finish(corral.accept("PATCH", f"/workers/{id_of(corral, locked)}", {"api_key": "wrong"}), "failed")
    assert outcomes(corral.finish(retry(corral, job), "failed")) == {good.url: "done", locked.url: "failed"}
    corral.finish(corral.accept("DELETE", f"/workers/{id_of(corral, locked)}"))
    assert outcomes(corral.finish(retry(corral, job), "failed"))[locked.url] == "failed"


def test_a_resume_during_a_bulk_drain_fails_it_and_a_retry_drains_again(corral, http_engine):
    engine, stream = busy_worker(corral, http_engine)
    drain = bulk(corral, "drain")
    corral.wait_worker(engine.id, status="draining")
    corral.finish(corral.accept("POST", f"/workers/{engine.id}/resume"))
    job = corral.finish(drain, "failed")
    assert outcomes(job) == {engine.url: "cancelled"}
    engine.gate.set()
    stream.finish()
    assert outcomes(corral.finish(retry(corral, job))) == {engine.url: "done"}
    assert statuses(corral) == {engine.url: "drained"}


def test_a_retried_rolling_drain_leaves_a_serviced_worker_in_service(corral, http_engine):
    (engine, stream), other = busy_worker(corral, http_engine), http_engine()
    corral.add(other.url)
    job = corral.finish(bulk(corral, "drain", max_unavailable=1, timeout_secs=0), "failed")
    assert outcomes(job) == {engine.url: "failed", other.url: "not_reached"}
    engine.gate.set()
    stream.finish()
    corral.wait_worker(engine.id, status="drained")
    corral.finish(corral.accept("POST", f"/workers/{engine.id}/resume"))
    assert set(outcomes(corral.finish(retry(corral, job))).values()) == {"done"}
    assert statuses(corral) == {engine.url: "ready", other.url: "drained"}


def test_a_bulk_resume_probes_failed_workers_and_says_what_it_skipped(corral, http_engine):
    locked, ready = http_engine(api_key="key"), http_engine()
    corral.finish(corral.post_worker(locked.url), "failed")
    corral.add(ready.url)
    assert outcomes(corral.finish(bulk(corral, "resume"), "failed")) == {locked.url: "failed", ready.url: "skipped"}
    locked.api_key = None
    job = corral.finish(bulk(corral, "resume"))
    assert outcomes(job) == {locked.url: "done", ready.url: "skipped"} and "ready" in job["workers"][1]["reason"]


def test_a_cancelled_bulk_drain_cuts_nothing(corral, http_engine):
    engine, stream = busy_worker(corral, http_engine)
    drain = bulk(corral, "drain", force=True, timeout_secs=3600)
    corral.wait_worker(engine.id, status="draining")
    corral.accept("POST", f"/jobs/{drain['job_id']}/cancel")
    assert [child["state"] for child in corral.children(drain)] == ["cancelled"]
    engine.gate.set()
    assert stream.finish().text == engine.answer
    corral.wait_worker(engine.id, status="drained")


def test_a_drain_says_who_holds_it_and_what_it_cut(guarded, http_engine):
    engine, _first = busy_worker(guarded, http_engine)
    team = bearer(guarded.make_key("team", "inference")["key"]) | {"x-request-id": "slow-one"}
    stream = guarded.chat(headers=team, stream=True)
    drain = guarded.drain(engine.id, reason="bad disk")
    wait_for(lambda: "slow-one of team" in (steps(guarded.job(drain))["await_requests"]["waiting_for"] or ""))
    info = guarded.worker(engine.id)
    assert len(info["open_requests"]) == 2 and {"slow-one"} < {one["id"] for one in info["open_requests"]}

    def requests_cut():
        return steps(guarded.finish(guarded.drain(engine.id, force=True)))["confirm_drained"]["output"]["requests_cut"]

    assert requests_cut() == 2 and b"worker_drained" in stream.content
    assert guarded.worker(engine.id)["drain"] == info["drain"]
    assert (info["drain"]["reason"], info["drain"]["by"]) == ("bad disk", guarded.events("worker.draining")[0]["actor"])
    guarded.finish(guarded.accept("POST", f"/workers/{engine.id}/resume"))
    assert guarded.worker(engine.id)["drain"] is None
    held = guarded.open_stream()
    assert requests_cut() == 1 and held.finish().error


def test_a_drain_of_all_at_once_fails_if_one_is_back_and_counts_what_it_cut(corral, http_engine):
    (busy, stream), idle = busy_worker(corral, http_engine), http_engine()
    idle_id, drain = corral.add(idle.url), bulk(corral, "drain")
    corral.wait_worker(idle_id, status="drained")
    corral.finish(corral.accept("POST", f"/workers/{idle_id}/resume"))
    busy.gate.set()
    stream.finish()
    job = corral.finish(drain, "failed")
    assert (job["error_code"], outcomes(job)) == ("not_drained", {busy.url: "done", idle.url: "failed"})
    idle.gate.clear()
    stream = corral.open_stream()
    assert [worker["requests_cut"] for worker in corral.finish(bulk(corral, "drain", force=True))["workers"]] == [0, 1]


def test_an_edit_during_the_wait_fails_the_apply(corral, http_engine):
    ready, late = http_engine(), http_engine(started=False)
    apply(corral, fleet(ready.url))
    applied = corral.accept("PUT", "/fleet?wait=true", fleet(ready.url, late.url))
    corral.finish(corral.accept("PATCH", f"/workers/{id_of(corral, ready)}", {"priority": 1}))
    late.start()
    assert outcomes(corral.finish(applied, "failed")) == {ready.url: "failed", late.url: "done"}


def test_a_change_of_models_whose_probe_failed_is_tried_again(corral, http_engine):
    engine = http_engine()
    apply(corral, fleet(engine.url))
    engine.api_key, renamed = "key", fleet({"url": engine.url, "models": [{"id": "other"}]})
    corral.finish(corral.accept("PUT", "/fleet", renamed), "failed")
    engine.api_key = None
    apply(corral, renamed, "wait=true")
    assert corral.model_names() == ["other"]


def test_an_apply_counts_a_recovery_that_no_router_has_reported_yet(start_corral, http_engine):
    first, second = (start_corral("--cb-failure-threshold", 1, *NO_PROBES, *NO_CHECKS) for _ in range(2))
    engine = http_engine()
    worker_id = second.add(engine.url)
    engine.on_chat(answering(500))
    assert second.chat().status_code == 500
    first.wait_worker(worker_id, circuit="open")
    adopting = first.accept("PUT", "/fleet?adopt=true&wait=true", fleet(engine.url))
    assert first.finish(adopting, "failed")["error_code"] == "not_serving"

    engine.routes.clear()
    assert first.chat().ok
    first.finish(first.accept("PUT", "/fleet?wait=true", fleet(engine.url, **{MODEL: {"policy": "random"}})))
