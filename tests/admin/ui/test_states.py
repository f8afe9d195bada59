"""No false all-clear and no false alarm, in a browser."""

import itertools
import re

from playwright.sync_api import expect

from tests.support.corral import MODEL, NO_CHECKS, NO_PROBES
from tests.support.http_engine import answering
from tests.support.visitor import Visitor, text
from tests.support.waiting import wait_for

ALL_CLEAR = "Nothing needs attention"


def alert(tab, words):
    return tab.page.locator("#attention li").filter(has_text=words)


def test_a_worker_that_often_fails_or_that_hangs_is_named_with_its_model(unprobed, open_tab, http_engine):
    flaky, hung, turns = http_engine(), http_engine(models=["other"]), itertools.count()
    for engine in (flaky, hung):
        unprobed.add(engine.url)
    tab = open_tab(unprobed)
    tab.page.goto("/ui")
    tab.sees(ALL_CLEAR)

    hung.gate.clear()
    streams = [unprobed.open_stream(model="other") for _ in range(5)]
    flaky.on_chat(lambda request: (answering(500) if next(turns) % 4 < 3 else flaky.complete)(request))
    while len(flaky.requests) < 4:
        unprobed.chat()
    expect(alert(tab, f"{flaky.url} is failing some requests ({MODEL})")).to_contain_text("3 of its last 4")
    expect(alert(tab, f"{hung.url} seems to hang (other)")).to_contain_text("5 requests")
    tab.follow("Models")
    expect(tab.main.locator(".badge.ok")).to_have_count(0)
    tab.sees("ready, but seems to hang")
    hung.gate.set()
    assert not any(stream.finish().error for stream in streams)
    tab.lacks("hang")


def test_every_page_counts_an_open_circuit_as_not_serving(start_corral, open_tab, http_engine):
    corral, bad = start_corral("--cb-failure-threshold", 1, *NO_PROBES, *NO_CHECKS), http_engine()
    bad.on_chat(answering(500))
    accepted = corral.post_worker(bad.url)
    corral.finish(accepted)
    assert corral.chat().status_code == 500
    corral.add(http_engine().url)
    tab = open_tab(corral)
    for path, words in {
        "": r"1 failing.*degraded\s+1 of 2",
        "/models": r"degraded.*1 of 2 serving",
        "/workers": r"Ready 1.*Failing 1",
        f"/workers/{accepted['worker_id']}": r"failing.*Its circuit is",
        f"/jobs/{accepted['job_id']}": r"is now\s+failing",
    }.items():
        tab.page.goto(f"/ui{path}")
        tab.sees(re.compile(words, re.DOTALL))


def test_an_idle_routers_circuit_is_no_outage_and_its_death_is_an_event(start_corral, open_tab, http_engine):
    first, second = (start_corral("--cb-failure-threshold", 1, *NO_PROBES, *NO_CHECKS) for _ in range(2))
    engine, tab = http_engine(), open_tab(first)
    worker_id = first.add(engine.url)
    wait_for(second.model_names)
    engine.on_chat(answering(500))
    assert second.chat().status_code == 500
    tab.page.goto("/ui")
    tab.sees(re.compile("cannot be served|has failed its latest requests"))
    expect(alert(tab, f"{engine.url} is failing its")).to_contain_text(f"the router at 127.0.0.1:{second.port}")

    engine.routes.clear()
    assert first.chat().ok
    tab.lacks("The model")
    assert first.worker(worker_id)["circuit"] == "closed"
    applied = first.apply(f"pools: {{default: {{workers: ['{engine.url}']}}}}", adopt=True, wait=True)
    first.finish(applied)

    tab.follow("Routers")
    second.kill()
    tab.sees(f"The router at 127.0.0.1:{second.port} stopped without shutting down")
    start_corral().terminate()
    assert len(first.events("router.lost")) == 1


def test_events_are_found_by_any_form_of_their_words_and_by_who(guarded, tab, http_engine):
    engine = http_engine()
    worker_id = guarded.add(engine.url)
    guarded.headers = {"Authorization": f"Bearer {guarded.make_key('bob', 'admin')['key']}"}
    guarded.finish(guarded.drain(worker_id))
    bobs = tab.page.get_by_role("row").filter(has_text="is draining").filter(has_text="bob")
    for query in ("q=drained", f"q=drain+{engine.port}", "q=Bob", "q=BOB+drains", "actor=Bob"):
        tab.page.goto(f"/ui/events?{query}")
        expect(bobs).to_have_count(1)
        tab.lacks("was added")


def test_an_idle_model_that_failed_earlier_and_one_with_no_router(start_corral, http_engine):
    control = start_corral("--only", "api,jobs", *NO_PROBES, *NO_CHECKS)
    router = start_corral("--only", "router", "--cb-failure-threshold", 1, "--cb-timeout-duration-secs", 0.1)
    control.add((engine := http_engine()).url)
    wait_for(router.model_names)
    engine.on_chat(answering(500))
    assert router.chat().status_code == 500
    visitor = Visitor(control)
    wait_for(lambda: "has failed its latest requests" in text(visitor.get("/ui")))
    assert "cannot be served" not in text(visitor.get("/ui/models"))
    router.terminate()
    assert "It cannot be served: no router is running" in text(visitor.get("/ui/models"))
