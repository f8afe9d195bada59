"""An action does what its page said, also when someone else acts at the same time."""

from playwright.sync_api import expect

from tests.support.corral import MODEL
from tests.support.http_engine import answering

EDITOR = "Fleet file (YAML or JSON)"


def test_an_apply_that_has_become_harmful_is_shown_again(guarded, tab, http_engine):
    kept, pruned = http_engine(), http_engine()
    guarded.finish(guarded.apply(f"pools: {{a: {{workers: ['{kept.url}', '{pruned.url}']}}}}"))
    tab.follow("Fleet")
    tab.fill(EDITOR, f"pools: {{a: {{workers: ['{kept.url}']}}}}")
    tab.field("Prune").check()
    tab.press("Show the difference")
    tab.sees("1 to remove")
    tab.lacks("no ready worker")
    tab.field("Allow an outage").check()
    tab.press("Apply")
    tab.sees("Workers are removed at once")
    kept.stop()
    (worker,) = (one for one in guarded.get("/workers")["workers"] if one["url"] == kept.url)
    guarded.wait_worker(worker["id"], status="not_ready")
    tab.press("Apply")
    tab.sees("Nothing was applied")
    tab.sees(f"This leaves {MODEL} with no ready worker")
    assert guarded.get("/workers?status=ready")["total"] == 1


def test_cancelling_an_add_stops_it_and_an_outdated_job_links_to_its_successor(guarded, tab, http_engine):
    engine = http_engine(started=False)
    tab.page.goto("/ui/workers/add")
    tab.fill("URLs", f"{engine.url}/shard{{1..2}}")
    tab.press("Add")
    tab.press("Cancel job")
    tab.confirm("Cancel job")
    tab.sees("Cancelled 2")
    assert [worker["status"] for worker in guarded.get("/workers")["workers"]] == ["failed"] * 2

    engine.routes["/v1/models"] = answering(401)
    engine.start()
    failed = guarded.post_worker(engine.url)
    guarded.finish(failed, "failed")
    tab.page.goto(f"/ui/jobs/{failed['job_id']}")
    retry = tab.page.get_by_role("button", name="Retry")
    expect(retry).to_be_visible()
    engine.routes.clear()
    guarded.accept("PATCH", f"/workers/{failed['worker_id']}", {"api_key": "right"})
    expect(retry).to_have_count(0)
    tab.follow("the update job that replaced it")
    tab.sees_heading("succeeded")


def test_two_people_edit_one_workers_health_and_errors_are_in_plain_words(corral, open_tab, http_engine):
    worker_id = corral.add(http_engine().url)
    first, second = open_tab(corral), open_tab(corral)
    for tab, label, value in [(first, "Timeout in seconds", "7"), (second, "Failures until not ready", "9")]:
        tab.page.goto(f"/ui/workers/{worker_id}")
        tab.page.get_by_text("Edit the spec").click()
        tab.fill(label, value)
    for tab in (first, second):
        tab.press("Save")
        tab.is_told("saved")
    assert corral.worker(worker_id)["health"] == {"timeout_secs": 7, "failure_threshold": 9}

    tab.page.get_by_text("Edit the spec").click()
    tab.fill("Cost", "0")
    tab.fill("Models", "other")
    tab.press("Save")
    tab.sees("Expected a number of at least 0.000001. For example: 1.5")
    tab.sees("like this: - id: my-model")
    tab.fill("Cost", "1")
    tab.fill("Models", "- {id: other, aliases: x}")
    tab.press("Save")
    tab.sees("Expected a list such as [a, b], and found text")
    tab.fill("Models", "- id: other")
    tab.fill("Labels", "zone=b, rack=7")
    tab.press("Save")
    tab.sees(f"This leaves {MODEL} with no ready worker")
    tab.field("Save anyway").check()
    tab.press("Save")
    tab.is_told("saved")
    assert corral.wait_worker(worker_id, model_id="other")["labels"] == {"zone": "b", "rack": "7"}

    for tab, role in [(first, "regular"), (second, "decode")]:
        tab.page.goto("/ui/model?id=other")
        tab.field(f"Policy for {role} workers").select_option("random")
    tab.fill("Aliases", "default, prod\n- 'third'")
    for tab in (first, second):
        tab.press("Save")
        tab.is_told("saved")
    model = corral.get("/models/other")
    assert (model["aliases"], model["policy"]["regular"]) == (["default", "prod", "third"], "random")
