import json

import pytest

from tests.support.corral import MODEL, content, error, steps
from tests.support.traffic import traffic
from tests.support.waiting import wait_for


def fleet(*workers, **models):
    return {"pools": {"chat": {"workers": list(workers)}}, "models": models}


def apply(corral, document, query=""):
    applied = corral.accept("PUT", f"/fleet?{query}", document)
    corral.finish(applied)
    return applied["diff"]


def assert_no_change(corral, document):
    before = corral.get("/events")
    assert corral.ok("PUT", "/fleet?prune=true", document)["status"] == "unchanged"
    assert corral.get("/events") == before


def statuses(corral):
    return {worker["url"]: worker["status"] for worker in corral.get("/workers")["workers"]}


def urls(changes):
    return [change["url"] for change in changes]


def test_a_file_is_shown_then_applied_and_twice_changes_nothing(corral, http_engine):
    first, second = http_engine(), http_engine()
    document = fleet(f"http://127.0.0.1:{{{first.port},{second.port}}}")
    document["models"][MODEL] = {"aliases": ["default"], "policy": "round_robin"}
    preview = corral.ok("PUT", "/fleet?dry_run=true", document)
    assert urls(preview["diff"]["added"]) == [first.url, second.url]
    assert corral.get("/workers")["total"] == corral.get("/jobs")["total"] == 0

    applied = corral.accept("PUT", "/fleet", document)
    assert applied["diff"] == preview["diff"]
    assert corral.get("/workers?pool=chat")["total"] == 2, "workers are listed from the moment they are accepted"
    again = corral.ok("PUT", "/fleet?prune=true", document)
    assert again["diff"]["unchanged"] == 2
    corral.finish(applied)
    assert [job["workflow"] for job in corral.get(f"/jobs?parent_id={applied['job_id']}")["jobs"]] == ["register"] * 2
    assert content(corral.chat("default")) == first.answer
    assert_no_change(corral, document)


def test_a_change_is_shown_by_field_and_made_in_place_under_traffic(corral, http_engine):
    engine = http_engine()
    apply(corral, fleet({"url": engine.url, "labels": {"zone": "a", "rack": "1"}}))
    (before,) = corral.get("/workers")["workers"]
    with traffic(corral, engine.answer) as more_requests:
        diff = apply(corral, fleet({"url": engine.url, "labels": {"zone": "b", "rack": "1"}, "runtime": "vllm"}))
        more_requests()
    fields = {"labels.zone": {"old": "a", "new": "b"}, "runtime_type": {"old": "unspecified", "new": "vllm"}}
    assert diff["changed"] == [{"url": engine.url, "worker_id": before["id"], "fields": fields}]
    corral.wait_worker(before["id"], runtime_type="vllm", labels={"zone": "b", "rack": "1"})


def test_pruning_drains_first_and_takes_only_what_files_brought(start_corral, http_engine):
    old, new, by_rest, by_flag = (http_engine(models=[name]) for name in (MODEL, MODEL, "rest", "flag"))
    corral = start_corral("--worker-urls", by_flag.url)
    corral.add(by_rest.url)
    corral.ok("PUT", "/models/rest", {"aliases": ["kept"]})
    apply(corral, fleet(old.url, {"url": by_rest.url, "cost": 2}, **{MODEL: {"aliases": ["dropped"]}}))
    old.gate.clear()
    stream = corral.open_stream()
    assert urls(corral.ok("PUT", "/fleet?dry_run=true", fleet(new.url))["diff"]["unlisted"]) == [old.url]

    applied = corral.accept("PUT", "/fleet?prune=true", fleet(new.url))
    assert urls(applied["diff"]["removed"]) == [old.url]
    wait_for(lambda: statuses(corral)[old.url] == "draining")
    assert statuses(corral)[new.url] == "ready", "the new worker serves before the old one stops"
    assert corral.ok("PUT", "/fleet?prune=true", fleet(new.url))["status"] == "unchanged"
    assert old.url not in json.dumps(corral.get("/fleet"))
    old.gate.set()
    assert stream.finish().text == old.answer
    corral.finish(applied)
    assert statuses(corral).keys() == {new.url, by_rest.url, by_flag.url}
    assert corral.get("/fleet")["models"] == {"rest": {"aliases": ["kept"]}}


def test_a_worker_listed_again_is_put_back_but_a_drained_one_stays_drained(corral, http_engine):
    leaving, other = http_engine(), http_engine(models=["other"])
    apply(corral, fleet(leaving.url, other.url))
    corral.finish(corral.drain(corral.get("/workers?model=other")["workers"][0]["id"]))
    leaving.gate.clear()
    stream = corral.open_stream()
    corral.accept("PUT", "/fleet?prune=true", fleet(other.url))
    wait_for(lambda: statuses(corral)[leaving.url] == "draining")
    assert "removal" in apply(corral, fleet(leaving.url, other.url))["changed"][0]["fields"]
    leaving.gate.set()
    stream.finish()
    assert statuses(corral) == {leaving.url: "ready", other.url: "drained"}


def test_a_later_file_calls_off_a_prune_that_has_not_begun(corral, http_engine):
    old, slow = http_engine(), http_engine()
    apply(corral, fleet(old.url))
    slow.gate.clear()
    slow.routes["/health"] = lambda request: slow.pass_gate()
    patient = {"url": slow.url, "health": {"timeout_secs": 200}}
    replacing = corral.accept("PUT", "/fleet?prune=true", fleet(patient))
    assert corral.ok("PUT", "/fleet?prune=true", fleet(patient, old.url))["status"] == "unchanged"
    corral.finish(replacing, "cancelled")
    error(corral.request("POST", f"/jobs/{replacing['job_id']}/retry"), 409)
    assert statuses(corral)[old.url] == "ready"


def test_an_export_applies_back_as_no_change(start_corral, http_engine):
    corral = start_corral(env={"ENGINE_KEY": "key-from-env"})
    assert_no_change(corral, corral.get("/fleet"))
    entry = {"url": http_engine(api_key="key-from-env").url, "api_key_env": "ENGINE_KEY", "cost": 0.5}
    role_sets = {"prefill": [{"url": http_engine().url, "bootstrap_port": 8998}], "decode": [http_engine().authority]}
    apply(
        corral,
        {
            "pools": {"a": {"workers": [entry]}, "b": role_sets},
            "models": {MODEL: {"policy": {"decode": "round_robin"}}},
        },
    )
    odd = {"labels": {"n": "1", "b": "no", "e": "", "x": "null"}, "health": {"disable_health_check": False}}
    corral.add(http_engine(api_key="key-by-rest").url, api_key="key-by-rest", models=[{"id": "m"}], **odd)
    corral.add(http_engine().url, worker_type="encode")

    exported = corral.get("/fleet")
    assert_no_change(corral, exported)
    as_yaml = corral.cli("export").stdout
    assert corral.request("PUT", "/fleet?prune=true", data=as_yaml).json()["diff"]["unchanged"] == 5
    assert "ENGINE_KEY" in as_yaml
    assert "key-" not in as_yaml + corral.request("GET", "/jobs").text


def test_a_bad_or_empty_file_changes_nothing(corral, http_engine):
    apply(corral, fleet(http_engine().url))
    before = [corral.get(path) for path in ("/workers", "/jobs", "/events")]
    good_and_bad = json.dumps(fleet(http_engine().url, "nonsense"))
    for body, cause in [
        ("", "empty"),
        ("{}", "will not prune"),
        ("pools: {}", "will not prune"),
        (good_and_bad, "workers[1]"),
    ]:
        assert cause in error(corral.request("PUT", "/fleet?prune=true", data=body), 400)["message"]
    error(corral.request("PUT", "/fleet", data="#" * 11_000_000), 413)
    assert [corral.get(path) for path in ("/workers", "/jobs", "/events")] == before


def test_a_failed_child_fails_the_job_and_retry_tries_it_again(corral, http_engine):
    good, locked = http_engine(), http_engine(api_key="key")
    applied = corral.accept("PUT", "/fleet", fleet(good.url, locked.url))
    failed = corral.finish(applied, "failed")
    assert failed["error_code"] == "child_failed" and locked.url in failed["error"]
    assert statuses(corral) == {good.url: "ready", locked.url: "failed"}
    locked.api_key = None
    job = corral.finish(corral.accept("POST", f"/jobs/{applied['job_id']}/retry"))
    assert steps(job)["await_children"]["output"] == {"succeeded": 2}


def test_a_fleet_of_several_batches_is_applied_and_pruned_whole(corral, http_engine):
    engine, keep = http_engine(started=False), http_engine()
    many = f"{engine.url}/shard{{1..501}}"
    corral.accept("PUT", "/fleet", fleet(many))
    assert corral.get("/workers")["total"] == 501
    apply(corral, fleet(keep.url), "prune=true")
    assert statuses(corral) == {keep.url: "ready"}


@pytest.mark.parametrize("where", ["the shell", "the server"])
def test_apply_from_the_shell_with_a_key_variable(start_corral, http_engine, tmp_path, where):
    variable = {"ENGINE_KEY": "key"}
    corral, engine = start_corral(env=variable if where == "the server" else None), http_engine(api_key="key")
    file = tmp_path / "fleet.yaml"
    file.write_text(
        f"pools:\n  chat:\n    workers:\n      - {{url: '{engine.url}', api_key_env: ENGINE_KEY}}\n", "utf-16"
    )
    env = variable if where == "the shell" else None

    preview = corral.cli("apply", file, "--dry-run", env=env)
    assert preview.stdout.startswith(f"+ {engine.url}  (pool: chat, api_key_env: ENGINE_KEY)\nWorkers: 1 to add")
    assert corral.cli("apply", file, "--wait", env=env).returncode == 0
    assert corral.chat().ok
    assert corral.cli("apply", file).stdout.startswith("No changes")
    rotated = corral.cli("apply", file, "--wait", env={"ENGINE_KEY": "wrong"})
    assert (rotated.returncode, rotated.stdout.splitlines()[1].strip()) == (1, "api_key: (hidden) -> (hidden)")


def test_a_labels_policy_is_no_difference_from_the_file(corral, http_engine):
    document = fleet({"url": http_engine().url, "labels": {"policy": "Round_Robin"}}, **{MODEL: {"aliases": ["a"]}})
    apply(corral, document)
    assert corral.get(f"/models/{MODEL}")["policy"]["regular"] == "round_robin"
    assert_no_change(corral, document)


def test_an_export_applies_back_when_a_role_has_lost_its_partner(corral, http_engine):
    engine = http_engine()
    whole = {"pools": {"split": {"prefill": [f"{engine.url}/shard1"], "decode": [f"{engine.url}/shard2"]}}}
    apply(corral, whole)
    error(corral.request("PUT", "/fleet", {"pools": {"split": {"prefill": [f"{engine.url}/shard1"]}}}), 400)
    corral.finish(corral.accept("DELETE", f"/workers/{corral.get('/workers')['workers'][1]['id']}"))
    assert_no_change(corral, corral.get("/fleet"))


def test_pruning_a_last_worker_warns_and_a_rolling_resume_does_not_undo_it(corral, http_engine):
    kept, pruned = http_engine(models=["other"]), http_engine()
    apply(corral, fleet(kept.url, pruned.url))
    pruned.gate.clear()
    stream = corral.open_stream()
    applied = corral.accept("PUT", "/fleet?prune=true", fleet(kept.url))
    assert applied["diff"]["warning"] == f"This leaves {MODEL} with no ready worker"
    wait_for(lambda: statuses(corral)[pruned.url] == "draining")
    corral.finish(corral.accept("POST", "/maintenance", {"action": "resume", "pool": "chat"}))
    pruned.gate.set()
    corral.finish(applied)
    assert stream.finish().text == pruned.answer and statuses(corral) == {kept.url: "ready"}
