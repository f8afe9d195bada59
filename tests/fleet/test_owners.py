"""Plans, owners and the history of applies."""

import json
from base64 import b64encode

from tests.fleet.test_apply import apply, fleet, statuses, urls
from tests.support.corral import MODEL, NO_PROBES, bearer, error
from tests.support.http_engine import answering
from tests.support.waiting import wait_for

HOOK = {"name": "hook", "url_env": "HOOK_URL"}
PAUSE = {"steps": [{"name": "pause", "wait": {"secs": 0}}]}


def plan(corral, document, query=""):
    return corral.ok("POST", f"/fleet/plan?{query}", document)


def roll_back(corral, number):
    corral.finish(corral.accept("POST", f"/fleet/history/{number}/rollback?wait=true"))


def test_a_viewer_can_plan_with_no_secrets_and_learns_none(guarded, http_engine):
    engine = http_engine(api_key="key")
    document = fleet({"url": engine.url, "api_key_env": "ENGINE_KEY"}) | {
        "notifications": [HOOK | {"events": "key.revoked"}]
    }
    guarded.add(stray := http_engine().url)
    admin, viewer = guarded.headers, bearer(guarded.make_key("viewer", "viewer")["key"])

    def send(method, path, **variables):
        envelope = {"file": b64encode(json.dumps(document).encode()).decode(), "variables": variables}
        return guarded.request(method, path, envelope, {"content-type": "application/vnd.corral.fleet+json"})

    guarded.headers = viewer
    first = plan(guarded, document)
    assert first["has_drift"] and urls(first["diff"]["strays"]) == [stray]
    error(send("PUT", "/fleet?dry_run=true"), 403)
    guarded.headers = admin
    guarded.finish(send("PUT", "/fleet", ENGINE_KEY="key", HOOK_URL=f"{engine.url}/hook").json())
    guarded.headers = viewer
    assert not send("POST", "/fleet/plan", ENGINE_KEY="a guess", HOOK_URL="http://guess").json()["has_drift"]
    assert plan(guarded, fleet(stray))["diff"]["unlisted_settings"] == ["notification hook"]


def test_if_match_follows_what_files_declare_and_not_drains(corral, http_engine):
    engine = http_engine()
    apply(corral, fleet(engine.url))
    worker_id, cheaper = corral.get("/workers")["workers"][0]["id"], fleet({"url": engine.url, "cost": 0.5})
    for change in (
        lambda: corral.accept("PATCH", f"/workers/{worker_id}", {"priority": 1}),
        lambda: corral.ok("PUT", f"/models/{MODEL}", {"aliases": ["a"]}),
        lambda: corral.ok("PUT", "/workflows/pause", PAUSE),
    ):
        tag = corral.request("GET", "/fleet").headers["etag"]
        change()
        assert error(corral.request("PUT", "/fleet", cheaper, {"if-match": tag}), 412)["code"] == "fleet_changed"
    assert corral.worker(worker_id)["cost"] == 1
    version = plan(corral, cheaper)["version"]
    corral.finish(corral.drain(worker_id))
    assert corral.request("PUT", "/fleet", cheaper, {"if-match": f'"other", W/"{version}"'}).status_code == 202


def test_owners_prune_and_change_only_their_own_unless_they_adopt(corral, http_engine):
    a, b, by_hand = (http_engine(models=[name]) for name in ("a", "b", "c"))
    of_a = fleet(a.url, a={"aliases": ["x"]}) | {"workflows": {"pause": PAUSE}}
    apply(corral, of_a, "owner=a&prune=true")
    apply(corral, fleet(b.url), "owner=b&prune=true")
    corral.add(by_hand.url, pool="chat")
    assert corral.ok("PUT", "/fleet?prune=true", corral.get("/fleet"))["status"] == "unchanged"
    assert corral.get("/fleet?owner=b") == fleet(b.url)
    assert not plan(corral, of_a, "owner=a&prune=true")["has_drift"]
    for taking in (
        fleet(a.url),
        fleet(b.url, a={}),
        fleet(b.url) | {"workflows": {"pause": PAUSE | {"description": "b"}}},
    ):
        assert "belongs to the owner a" in error(corral.request("PUT", "/fleet?owner=b", taking), 400)["message"]

    everything = of_a | fleet(a.url, b.url, by_hand.url, a={"aliases": ["x"]})
    assert urls(plan(corral, fleet(b.url, by_hand.url), "owner=b")["diff"]["adoptable"]) == [by_hand.url]
    apply(corral, everything, "owner=b&adopt=true")
    assert corral.get("/fleet?owner=a") == {"pools": {}, "models": {}}
    assert corral.get("/workflows/pause")["owner"] == "b"
    apply(corral, fleet(b.url), "owner=b&prune=true")
    assert corral.get("/fleet") == fleet(b.url)


def test_a_rollback_undoes_later_applies_and_spares_what_was_unlisted(corral, http_engine):
    old, kept, new = http_engine(models=["old"]), http_engine(), http_engine()
    assert error(corral.request("GET", "/fleet/history/previous"), 409)["code"] == "nothing_to_roll_back"
    apply(corral, fleet(old.url, old={"aliases": ["x"]}))
    apply(corral, fleet(kept.url), "message=second")
    apply(corral, fleet({"url": kept.url, "cost": 3}, new.url, **{MODEL: {"policy": "random"}}))
    for _ in range(2):
        corral.ok("PUT", "/fleet?message=again", fleet({"url": kept.url, "cost": 3}))
    history = corral.get("/fleet/history")["applies"]
    assert [(one["number"], one["message"]) for one in history] == [(4, "again"), (3, None), (2, "second"), (1, None)]
    third = corral.get("/fleet/history/3")
    assert (
        third["diff"]["changed"][0]["fields"] == {"cost": {"old": 1, "new": 3}} and new.url in third["files"][0]["text"]
    )

    assert corral.get("/fleet/history/previous")["number"] == 2
    roll_back(corral, 2)
    assert corral.get("/fleet") == fleet(old.url, kept.url, old={"aliases": ["x"]})
    roll_back(corral, corral.get("/fleet/history/previous")["number"] - 1)
    assert new.url in statuses(corral)


def test_one_check_warns_of_open_circuits_changed_models_and_misspelt_aliases(start_corral, http_engine):
    corral, good, bad = start_corral(*NO_PROBES, "--policy", "round_robin"), http_engine(), http_engine()
    named = {MODEL: {"aliases": ["default"]}}
    apply(corral, fleet(good.url, bad.url, **named))
    good_id, bad_id = (worker["id"] for worker in corral.get("/workers")["workers"])
    assert plan(corral, fleet(bad.url, **named), "prune=true")["diff"]["warning"] is None
    misspelt = fleet(good.url, bad.url, **{"tset-model": {"aliases": ["default"]}})
    assert plan(corral, misspelt, "prune=true")["diff"]["unserved"] == ["default"]

    bad.on_chat(answering(500))
    wait_for(lambda: corral.chat().ok and corral.worker(bad_id)["circuit"] == "open")
    renamed = {"url": good.url, "models": [{"id": "other"}]}
    for document in (fleet(bad.url, **named), fleet(renamed, bad.url, **named)):
        assert plan(corral, document, "prune=true")["diff"]["unserved"] == [MODEL, "default"]
    pruning = corral.finish(corral.accept("PUT", "/fleet?prune=true", fleet(bad.url, **named)), "failed")
    assert "is failing its requests" in pruning["error"] and statuses(corral)[good.url] == "ready"
    assert "the alias default" in corral.worker(good_id)["drain_warning"]
    assert "the alias default" in corral.ok("PUT", f"/models/{MODEL}", {})["warning"]
    renaming = corral.accept("PUT", f"/workers/{good_id}", renamed)
    assert f"This leaves {MODEL} with" in renaming["warning"]

    corral.finish(renaming)
    waited = corral.finish(corral.accept("PUT", "/fleet?wait=true", fleet(bad.url)), "failed")
    assert statuses(corral)[bad.url] == "ready", "only its circuit is against it"
    assert waited["error_code"] == "not_serving" and f"the model {MODEL} is not served" in waited["error"]


def test_a_waiting_prune_and_a_rollback_spare_what_was_adopted(corral, http_engine):
    old, new, other = http_engine(), http_engine(started=False), http_engine(models=["other"])
    apply(corral, fleet(old.url), "owner=a")
    apply(corral, fleet(other.url), "owner=b")
    pruning = corral.accept("PUT", "/fleet?owner=a&prune=true", fleet(new.url))
    apply(corral, fleet(other.url, old.url), "owner=b&adopt=true")
    new.start()
    assert [worker["outcome"] for worker in corral.finish(pruning)["workers"]] == ["done", "skipped"]
    assert urls(corral.ok("POST", "/fleet/history/2/rollback")["diff"]["unlisted"]) == [old.url]
    assert statuses(corral)[old.url] == "ready"


def test_a_rollback_puts_back_a_worker_whose_prune_stopped(corral, http_engine):
    pruned, kept = http_engine(), http_engine(models=["other"])
    apply(corral, fleet(pruned.url, kept.url))
    pruned.gate.clear()
    stream, pruning = corral.open_stream(), corral.accept("PUT", "/fleet?prune=true", fleet(kept.url))
    corral.accept("POST", f"/jobs/{wait_for(lambda: corral.children(pruning))[0]['id']}/cancel")
    corral.finish(pruning, "failed")
    pruned.gate.set()
    stream.finish()
    roll_back(corral, 1)
    assert statuses(corral)[pruned.url] == "ready"
    assert error(corral.request("POST", f"/jobs/{pruning['job_id']}/retry"), 409)["code"] == "job_superseded"


def test_a_team_cannot_take_anothers_alias_or_variable(corral, http_engine, tmp_path):
    a, b = http_engine(models=["a"]), http_engine(models=["b"])
    entry = {"url": a.url, "models": [{"id": "a", "aliases": ["in-spec"]}]}

    def apply_as(owner, document, hook_path):
        (file := tmp_path / "fleet.json").write_text(json.dumps(document))
        return corral.cli("apply", file, "--owner", owner, "--wait", env={"HOOK_URL": f"{a.url}/{hook_path}"})

    receiver = HOOK | {"events": "key.revoked"}
    assert apply_as("a", fleet(entry, a={"aliases": ["x"]}) | {"notifications": [receiver]}, "a").returncode == 0
    corral.ok("PUT", "/models/a", {"aliases": ["x"], "policy": "random"})
    taking = fleet(b.url, a={}, b={"aliases": ["in-spec"]}) | {"notifications": [receiver | {"name": "of-b"}]}
    refused = apply_as("b", taking, "b").stderr
    assert all(cause in refused for cause in ("the model a belongs", "'in-spec' already", "another value of HOOK_URL"))

    # An engine names its own model, which no plan can know, and a model's name wins over an alias.
    apply(corral, fleet(http_engine(models=["x"]).url), "owner=b")
    waited = corral.finish(corral.accept("PUT", "/fleet?owner=a&wait=true", corral.get("/fleet?owner=a")), "failed")
    assert waited["error_code"] == "not_serving" and "the alias x leads to x, not to a" in waited["error"]
