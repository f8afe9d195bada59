"""Workflows, approvals and quarantine in the UI."""

from playwright.sync_api import expect

from tests.support.corral import MODEL


def test_a_workflow_is_started_approved_and_rejected(guarded, tab, http_engine, receiver):
    first, second = (guarded.add(http_engine().url, pool="chat") for _ in range(2))
    steps = [
        {"name": "out", "drain": {}},
        {"name": "<b>ask</b>", "approval": {"message": "Go on?"}},
        {"name": "back", "resume": {}},
    ]
    guarded.declare(
        "upgrade", *steps, params={"version": None}, on_failure=[{"name": "page", "http": {"url": receiver.hook}}]
    )
    guarded.ok("PUT", "/notifications/audit", {"url": receiver.hook, "events": ["key.revoked"]})
    tab.follow("Workflows")
    tab.sees("up to date")
    tab.check_accessibility()
    tab.follow("upgrade")
    expect(tab.main.locator(".node")).to_contain_text(["Out", "<b>ask</b>", "Back", "Page"])
    tab.field("Pool").select_option("chat")
    tab.press("Show the workers")
    tab.sees("needs the params version")
    tab.fill("Params", "version=2")
    tab.press("Show the workers")
    tab.sees("Run on 2 workers")
    tab.check_accessibility()
    tab.press("Run on 2 workers")

    tab.sees("Waiting for approval")
    tab.check_accessibility()
    tab.press("Approve")
    expect(tab.main.locator("#approval")).to_contain_text(guarded.worker(second)["url"])
    tab.fill("Reason", "not today")
    tab.page.keyboard.press("Enter")  # which must not approve
    tab.press("Reject")
    tab.sees("rejected by CORRAL_ADMIN_KEY: not today")
    assert [guarded.worker(one)["status"] for one in (first, second)] == ["ready", "drained"]
    assert receiver.wait_bodies(1)[0]["params"] == {"version": "2"}
    tab.follow("Overview")
    tab.sees("The last run of upgrade failed")


def test_a_quarantine_shows_the_prompt_what_was_expected_and_what_came(guarded, tab, http_engine):
    bad = http_engine()
    for engine in (bad, http_engine()):
        guarded.add(engine.url)
    checks = [{"name": "sum", "prompt": "What is 2 + 2?", "expect": "four", "every_secs": 0.5}]
    guarded.ok("PUT", f"/models/{MODEL}", {"checks": checks})
    bad.answer = "<img src=x onerror=alert(1)>"
    tab.follow(f"{bad.url} is quarantined")
    expect(tab.main.locator("#failed-check dd")).to_contain_text(
        ["sum", "What is 2 + 2?", "a match for four", bad.answer]
    )
    tab.check_accessibility()

    tab.follow(MODEL)
    tab.sees("quarantined")
    tab.fill("Aliases", "short")
    tab.press("Save")
    expect(tab.page.locator("#notices")).to_contain_text("saved")
    assert guarded.get(f"/models/{MODEL}")["checks"] == checks
