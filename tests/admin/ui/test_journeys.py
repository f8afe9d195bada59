"""What an operator does, in a browser."""

import re

from playwright.sync_api import expect

from tests.support.corral import ADMIN_KEY, MODEL, bearer
from tests.support.http_engine import answering
from tests.support.processes import WorkerProcess
from tests.support.waiting import wait_for


def test_sign_in_add_a_real_worker_and_chat(guarded, open_tab, tiny_model, cleanup):
    worker = WorkerProcess(tiny_model)
    cleanup.callback(worker.kill)
    tab = open_tab(guarded)
    tab.page.goto("/ui/sign-in")
    tab.fill("Admin or viewer key", "wrong")
    tab.press("Sign in")
    tab.sees("That key is not valid")
    tab.check_accessibility()
    tab.sign_in(ADMIN_KEY)
    tab.follow("Add the first worker")
    tab.fill("URLs", worker.url)
    tab.press("Add")
    tab.sees("is now ready")
    tab.check_accessibility()

    tab.follow("Try it")
    tab.fill("Max tokens", "5")
    tab.fill("Temperature", "0")
    tab.fill("Message", "Hello")
    tab.page.keyboard.press("Enter")
    tab.sees(re.compile(r"First token in \d+ ms · 5 tokens"))
    expected = guarded.chat(guarded.model_names()[0], max_tokens=5, temperature=0).json()["choices"][0]["message"]
    assert tab.page.locator(".assistant .text").last.text_content() == expected["content"]
    tab.check_accessibility()
    tab.follow(worker.url)
    tab.sees(re.compile(r"Device\s*cpu, with torch kernels"))
    tab.sees(re.compile(r"0%\s+of [\d,]+ tokens"))


def test_a_url_set_is_added_and_watched_until_ready(guarded, tab, http_engine):
    engine = http_engine(started=False)
    tab.page.goto("/ui/workers/add")
    tab.fill("URLs", f"{engine.url}/shard{{1..2}},\n  - '{engine.url}/shard3'")
    tab.fill("Labels", "zone = b")
    tab.press("Add")
    tab.sees("Waiting 3")
    tab.check_accessibility()
    engine.start()
    tab.sees_heading("succeeded")
    assert [(w["status"], w["labels"]["zone"]) for w in guarded.get("/workers")["workers"]] == [("ready", "b")] * 3


def test_a_drain_under_load_counts_down_to_safe_to_stop(guarded, tab, http_engine):
    engine = http_engine()
    worker_id = guarded.add(engine.url)
    engine.gate.clear()
    streams = [guarded.open_stream() for _ in range(3)]
    tab.page.goto(f"/ui/workers/{worker_id}")
    tab.follow("Drain…")
    tab.sees(f"is the last ready regular worker of {MODEL}")
    tab.fill("Reason", "new driver")
    tab.press("Drain")
    tab.sees("Check this box to continue")
    tab.check_accessibility()
    assert guarded.worker(worker_id)["status"] == "ready"
    tab.field("Continue anyway").check()
    tab.press("Drain")
    tab.sees("3 requests in flight")
    streams.pop().response.close()
    tab.sees("2 requests in flight")
    tab.sees("Reason: new driver")
    expect(tab.main).not_to_contain_text("Safe to stop")
    tab.check_accessibility()

    engine.gate.set()
    tab.sees("Safe to stop")
    assert [stream.finish().text for stream in streams] == [engine.answer] * 2
    tab.press("Resume")
    tab.sees("is now ready")


def test_a_drain_is_forced_only_after_a_question(guarded, tab, http_engine):
    engine = http_engine()
    worker_id = guarded.add(engine.url)
    engine.gate.clear()
    stream = guarded.open_stream()
    guarded.drain(worker_id)
    tab.page.goto(f"/ui/workers/{worker_id}/drain")
    tab.press("Force")
    tab.page.keyboard.press("Escape")
    tab.press("Force")
    assert engine.running == 1
    tab.confirm("Force")
    tab.sees("Safe to stop")
    assert stream.finish().error
    tab.follow("Remove…")
    tab.press("Remove")
    tab.sees("No workers yet")


def test_a_failed_job_is_found_and_retried_and_a_waiting_one_cancelled(guarded, tab, http_engine):
    engine = http_engine()
    engine.routes["/v1/models"] = answering(401, "who are you")
    guarded.finish(guarded.post_worker(engine.url), "failed")
    waiting = guarded.post_worker(http_engine(started=False).url)
    tab.sees(f"{engine.url} could not be registered")
    tab.follow("Jobs")
    tab.field("State").select_option("failed")
    expect(tab.page.locator("tbody tr")).to_have_count(1)
    tab.page.locator("tbody a").first.click()
    tab.sees_heading("failed")
    tab.check_accessibility()
    engine.routes.clear()
    tab.press("Retry")
    tab.sees("is now ready")

    tab.page.goto(f"/ui/jobs/{waiting['job_id']}")
    tab.press("Cancel job")
    tab.confirm("Cancel job")
    tab.sees_heading("cancelled")


def test_a_fleet_file_is_uploaded_mended_reviewed_and_applied(guarded, tab, http_engine):
    engine = http_engine()
    text = f"pools:\n  chat:\n    wrokers: ['{engine.url}/shard{{1..2}}']\nmodels:\n  {MODEL}: {{aliases: [default]}}\n"
    tab.follow("Fleet")
    tab.field("Or upload one").set_input_files(
        {"name": "fleet.yaml", "mimeType": "text/yaml", "buffer": text.encode("utf-16")}
    )
    tab.sees(re.compile(r"line 3.*wrokers"))
    editor = tab.field("Fleet file (YAML or JSON)")
    expect(editor).to_have_value(text)
    editor.fill(text.replace("wrokers", "workers"))
    tab.press("Show the difference")
    tab.sees("2 to add")
    tab.check_accessibility()

    editor.fill(text.replace("wrokers", "workers").replace("1..2", "1..3"))
    tab.press("Apply")
    tab.sees("Nothing was applied")
    assert guarded.get("/workers")["total"] == 0
    tab.press("Apply")
    tab.sees_heading("succeeded")
    assert guarded.get("/workers?status=ready")["total"] == 3 and guarded.chat("default").ok


def test_workers_are_searched_sorted_and_drained_and_resumed_together(guarded, tab, http_engine):
    engine = http_engine()
    pools = {"a": {"workers": [f"{engine.url}/shard{{1..55}}"]}, "b": {"workers": [f"{engine.url}/shard100"]}}
    guarded.finish(guarded.accept("PUT", "/fleet", {"pools": pools}))
    tab.follow("Workers")
    tab.follow("Worker")
    expect(tab.page.locator("tbody tr").first).to_contain_text("shard100")
    tab.field("Pool").select_option("a")
    tab.sees("1–50 of 55 workers")
    tab.field("Select all 55 that match").check()
    tab.sees("55 selected")
    tab.field("Pool").select_option("")
    tab.sees("Select workers")
    tab.field("Pool").select_option("a")
    tab.field("Select all 55 that match").check()
    tab.press("Drain…")
    tab.press("Drain 55 workers")
    tab.sees_heading("succeeded")
    assert guarded.get("/workers?status=drained")["total"] == 55

    tab.follow("Workers")
    tab.fill("Search URL, model, label or error", "SHARD55")
    expect(tab.page.locator("tbody tr")).to_have_count(1)
    tab.field("Select all on this page").check()
    tab.press("Resume")
    tab.sees_heading("succeeded")
    assert guarded.get("/workers?status=ready")["total"] == 2


def test_a_spec_and_a_models_settings_are_edited(guarded, tab, grpc_engine):
    worker_id = guarded.add(grpc_engine().url, labels={"zone": "a"})
    tab.page.goto(f"/ui/workers/{worker_id}")
    tab.sees(re.compile(r"25%\s+of 4,000 tokens.*cuda:1", re.DOTALL))
    tab.page.get_by_text("Edit the spec").click()
    tab.fill("Priority", "high")
    tab.fill("Labels", "zone=b")
    tab.fill("Engine's API key", "engine-secret")
    tab.press("Save")
    expect(tab.field("Priority")).to_be_focused()
    expect(tab.field("Priority")).to_have_accessible_description(re.compile("whole number"))
    expect(tab.field("Priority")).to_have_value("high")
    expect(tab.field("Engine's API key")).to_have_value("engine-secret")
    tab.check_accessibility()
    tab.fill("Priority", "70")
    tab.press("Save")
    tab.sees("70 and 1.0")
    assert guarded.wait_worker(worker_id, status="ready")["labels"]["zone"] == "b"
    assert "engine-secret" not in tab.page.content()

    tab.page.goto(f"/ui/model?id={MODEL}")
    tab.field("Policy for regular workers").select_option("round_robin")
    tab.fill("Aliases", "default")
    tab.press("Save")
    tab.sees("round_robin policy")
    assert guarded.chat("default").ok


def test_a_key_is_made_and_revoking_it_signs_its_holder_out(guarded, tab, open_tab):
    tab.follow("Keys")
    tab.fill("Name", "on call")
    tab.field("Role").select_option("viewer")
    tab.press("Create key")
    secret = tab.page.locator("#secret").text_content()
    expect(tab.field("Name")).to_have_value("")
    tab.check_accessibility()
    viewer = open_tab(guarded).sign_in(secret)
    viewer.allow_error("401")
    expect(viewer.page.get_by_role("link", name=re.compile("Keys|Add"))).to_have_count(0)
    tab.press("Revoke on call")
    tab.confirm("Revoke")
    expect(viewer.page.locator("#connection")).to_contain_text("You are signed out")
    assert guarded.request("GET", "/workers", headers=bearer(secret)).status_code == 401


def test_a_chat_can_be_stopped_and_shows_a_failure(guarded, tab, http_engine):
    engine = http_engine()
    guarded.add(engine.url)
    engine.gate.clear()
    tab.allow_error("ERR_ABORTED")
    tab.follow("Playground")
    tab.fill("Message", "Count")
    tab.press("Send")
    tab.sees("One")
    tab.press("Stop")
    wait_for(lambda: engine.cancelled)
    engine.on_chat(answering(400, '{"error": {"message": "<b>too long</b>"}}'))
    tab.fill("Message", "Again")
    tab.press("Send")
    tab.sees("Failed: <b>too long</b>")
    expect(tab.field("Message")).to_have_value("Again")
    assert b'"assistant","content":"One"' in engine.requests[-1].body
