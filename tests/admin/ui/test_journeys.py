"""What an operator does, in a browser."""

import re

from playwright.sync_api import expect

from tests.support.corral import ADMIN_KEY, MODEL, bearer
from tests.support.http_engine import answering


def test_sign_in_add_a_real_worker_and_chat(guarded, open_tab, real_worker):
    worker, tab = real_worker, open_tab(guarded)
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
    tab.sees("In progress 3")
    tab.check_accessibility()
    engine.start()
    tab.sees_heading("succeeded")
    assert [(w["status"], w["labels"]["zone"]) for w in guarded.get("/workers")["workers"]] == [("ready", "b")] * 3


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
    expect(tab.page.locator("#statuses")).to_contain_text(re.compile(r"All 55\s+Ready 55"))
    tab.field("Select all 55 that match").check()
    tab.field(f"Select {engine.url}/shard54").uncheck()
    tab.sees("54 selected")
    tab.press("Drain…")
    tab.fill("Reason", "firmware")
    tab.page.go_back()
    tab.sees("54 selected")
    tab.page.reload()
    tab.sees("54 selected")
    tab.press("Drain…")
    expect(tab.field("Reason")).to_have_value("firmware")
    tab.press("Drain 54 workers")
    tab.sees_heading("succeeded")
    left = guarded.get("/workers?status=ready")["workers"]
    assert {worker["url"] for worker in left} == {f"{engine.url}/shard54", f"{engine.url}/shard100"}

    tab.follow("Workers")
    tab.fill("Search URL, model, label or error", "SHARD55")
    expect(tab.page.locator("tbody tr")).to_have_count(1)
    tab.field("Select all on this page").check()
    tab.press("Resume")
    tab.sees_heading("succeeded")
    assert guarded.get("/workers?status=ready")["total"] == 3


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
    expect(viewer.page.locator("#connection")).to_contain_text("signed out. The key 'on call' was revoked")
    assert guarded.request("GET", "/workers", headers=bearer(secret)).status_code == 401
