"""Draining, forcing and removing, in a browser and with Corral's own worker."""

import re

from playwright.sync_api import expect

from tests.support.corral import MODEL
from tests.support.waiting import wait_for


def test_a_drain_under_load_counts_down_to_safe_to_stop(unprobed, open_tab, real_worker):
    worker_id, tab = unprobed.add(real_worker.url), open_tab(unprobed)
    streams = real_worker.hold_streams(unprobed, 3)
    tab.page.goto(f"/ui/workers/{worker_id}")
    tab.follow("Drain…")
    tab.sees(f"is the last ready regular worker of {MODEL}")
    tab.fill("Reason", "new driver")
    tab.press("Drain")
    tab.sees("Check this box to continue")
    tab.check_accessibility()
    assert unprobed.worker(worker_id)["status"] == "ready"
    tab.field("Continue anyway").check()
    tab.press("Drain")
    tab.sees("3 requests in flight")
    streams.pop().response.close()
    tab.sees("2 requests in flight")
    tab.sees("Reason: new driver")
    tab.lacks("Safe to stop")
    tab.check_accessibility()

    real_worker.release()
    assert [stream.finish().finish_reasons for stream in streams] == [["length"]] * 2
    tab.sees("Safe to stop")
    tab.lacks("cut")
    tab.press("Resume")
    tab.sees("is now ready")


def test_force_does_only_what_its_question_said_and_the_cut_is_never_hidden(unprobed, open_tab, real_worker):
    worker_id, tab = unprobed.add(real_worker.url), open_tab(unprobed)
    tab.allow_error("409")
    streams = real_worker.hold_streams(unprobed, 4)
    unprobed.drain(worker_id)
    tab.page.goto(f"/ui/workers/{worker_id}/drain")
    tab.press("Force")
    tab.page.keyboard.press("Escape")
    tab.press("Force")
    unprobed.accept("POST", f"/workers/{worker_id}/resume")
    tab.confirm("Force")
    tab.is_told("Nothing was cut")

    unprobed.drain(worker_id)
    tab.press("Force")
    unprobed.accept("POST", f"/workers/{worker_id}/resume")
    unprobed.drain(worker_id, reason="another drain")
    tab.confirm("Force")
    tab.is_told("someone has changed this drain")
    assert unprobed.worker(worker_id)["load"] == 4

    tab.sees("another drain")
    tab.press("Force")
    tab.confirm("Force")
    tab.sees("Safe to stop")
    tab.sees("4 requests were cut")
    assert all(stream.finish().error for stream in streams)
    for path in ("/ui", f"/ui/workers/{worker_id}", "/ui/events"):
        tab.page.goto(path)
        tab.sees("4 requests were cut")
    tab.page.goto(f"/ui/workers/{worker_id}/drain")
    tab.follow("Remove…")
    tab.press("Remove")
    tab.sees("No workers yet")


def test_force_after_a_removals_deadline_removes_until_the_address_is_back(unprobed, open_tab, real_worker):
    worker_id, tab = unprobed.add(real_worker.url), open_tab(unprobed)
    streams = real_worker.hold_streams(unprobed, 4)
    unprobed.finish(unprobed.accept("DELETE", f"/workers/{worker_id}?timeout_secs=0"), "failed")
    tab.page.goto(f"/ui/workers/{worker_id}/drain")
    tab.sees("has failed, so it stays registered")
    tab.press("Force")
    expect(tab.page.get_by_role("dialog")).to_contain_text("and remove the worker")
    tab.allow_error("404")
    tab.confirm("Force")
    tab.sees_heading("was removed")
    tab.sees("Safe to stop")
    tab.sees("4 requests were cut to remove it")
    assert all(stream.finish().error for stream in streams)
    assert "4 requests were cut" in unprobed.events("worker.removed")[0]["message"]

    real_worker.release()
    unprobed.add(real_worker.url)
    tab.sees("Its address is registered again")
    tab.lacks("Safe to stop")


def test_a_warning_that_comes_while_typing_keeps_the_text_and_force_asks_first(unprobed, open_tab, http_engine):
    engine, tab = http_engine(), open_tab(unprobed)
    worker_id = unprobed.add(engine.url)
    engine.gate.clear()
    stream = unprobed.open_stream()
    other = unprobed.add(http_engine().url)
    tab.page.goto(f"/ui/workers/{worker_id}/drain")
    tab.fill("Reason", "new driver")
    tab.field("Force: abort the remaining requests").check()
    unprobed.drain(other)
    tab.field("Continue anyway").check()
    expect(tab.field("Reason")).to_have_value("new driver")
    tab.press("Drain")
    expect(tab.page.get_by_role("dialog")).to_contain_text("Abort the requests")
    assert unprobed.worker(worker_id)["status"] == "ready"
    tab.confirm("Drain")
    tab.sees("1 request was cut")
    assert stream.finish().error


def test_a_cancelled_rolling_drain_says_where_each_worker_stands(corral, open_tab, http_engine):
    pools = {"a": {"workers": [f"{http_engine().url}/shard{{1..6}}"]}}
    corral.finish(corral.accept("PUT", "/fleet", {"pools": pools}))
    options = {"action": "drain", "pool": "a", "max_unavailable": 2, "force": True, "reason": "kernel patch"}
    job, tab = corral.accept("POST", "/maintenance", options), open_tab(corral)

    def drained():
        return corral.get("/workers?status=drained")["workers"]

    wait_for(lambda: len(drained()) == 2)
    corral.finish(corral.accept("POST", f"/workers/{drained()[0]['id']}/resume"))
    tab.page.goto(f"/ui/jobs/{job['job_id']}")
    tab.sees("Still drained 2")
    tab.press("Cancel job")
    tab.confirm("Cancel job")
    tab.sees_heading("cancelled")
    tab.sees(re.compile(r"6 workers\s+All\s+Still drained 2\s+Not reached 3\s+Back in service 1"))
    tab.sees(re.compile(r"Maximum unavailable\s*2\s*Force\s*yes, at once\s*Reason\s*kernel patch"))
    tab.follow("Not reached 3")
    expect(tab.page.locator("#outcomes tbody tr")).to_have_count(3)
    tab.check_accessibility()


def test_a_coming_cut_is_shown_and_a_harmful_retry_asks_first(unprobed, open_tab, http_engine):
    engine, tab = http_engine(), open_tab(unprobed)
    worker_id = unprobed.add(engine.url, pool="a")
    engine.gate.clear()
    stream, other = unprobed.open_stream(), unprobed.add(http_engine().url)
    job = unprobed.accept("POST", "/maintenance", {"action": "drain", "pool": "a", "force": True, "timeout_secs": 600})
    tab.page.goto(f"/ui/workers/{worker_id}/drain")
    tab.sees("This drain is forced")
    unprobed.accept("POST", f"/jobs/{job['job_id']}/cancel")
    unprobed.finish(unprobed.accept("POST", f"/workers/{worker_id}/resume"))
    tab.allow_error("409")
    tab.page.goto(f"/ui/jobs/{job['job_id']}")
    tab.press("Retry")
    expect(tab.page.get_by_role("dialog")).to_contain_text("It aborts the requests")
    unprobed.finish(unprobed.drain(other))
    tab.confirm("Retry")
    tab.is_told("Nothing was retried")
    expect(tab.page.locator("form[data-confirm*='with no ready worker']")).to_have_count(1)
    engine.gate.set()
    assert stream.finish().error is None
