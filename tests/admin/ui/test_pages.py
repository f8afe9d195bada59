"""What holds for every page, in a browser."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import PHONE
from tests.support.corral import ADMIN_KEY
from tests.support.http_engine import answering
from tests.support.visitor import Visitor, text
from tests.support.waiting import wait_for

LISTS = ["", "/workers", "/workers/add", "/jobs", "/models", "/fleet", "/playground", "/routers", "/events", "/keys"]
MARKUP = '"><img src=x class=injected>'


@pytest.mark.parametrize("options", [{"color_scheme": "light"}, {"color_scheme": "dark", "viewport": PHONE}])
def test_every_page_is_accessible_fits_and_keeps_foreign_text_as_text(guarded, open_tab, http_engine, options):
    tab = open_tab(guarded, **options).sign_in(ADMIN_KEY)
    for path in LISTS:
        tab.page.goto(f"/ui{path}")
    good, broken = http_engine(models=[MARKUP]), http_engine()
    broken.routes["/v1/models"] = answering(401, MARKUP)
    ready = guarded.add(good.url, labels={MARKUP: MARKUP}, pool=MARKUP)
    guarded.add(f"{good.url}/shard1", worker_type="prefill")
    drained = guarded.add(f"{good.url}/shard2")
    guarded.finish(guarded.drain(drained, reason=MARKUP))
    failed = guarded.post_worker(broken.url)
    guarded.finish(failed, "failed")
    guarded.make_key(MARKUP, "inference", models=[MARKUP])
    details = [f"/workers/{ready}", f"/workers/{drained}/drain", f"/jobs/{failed['job_id']}", f"/model?id={MARKUP}"]
    for path in [*LISTS, *details]:
        tab.page.goto(f"/ui{path}")
        assert tab.page.locator(".injected").count() == 0, path
        assert MARKUP in tab.main.text_content() or path in ("/workers/add", "/jobs", "/routers", details[2]), path
        assert tab.page.evaluate("document.documentElement.scrollWidth <= innerWidth"), path
        tab.check_accessibility()


def test_updates_keep_focus_typing_ticks_and_selected_text(guarded, tab, http_engine):
    engine = http_engine()
    kept = guarded.add(f"{engine.url}/shard5")
    tab.page.goto("/ui/workers?sort=status")
    tick = tab.field(f"Select {engine.url}/shard5")
    tick.check()
    search = tab.field("Search URL, model, label or error")
    search.press_sequentially("shard")
    expect(tab.page).to_have_url(re.compile("q=shard"))
    guarded.add(f"{engine.url}/shard1")
    tab.sees("2 workers")
    expect(search).to_be_focused()
    expect(search).to_have_value("shard")

    tick.focus()
    guarded.finish(guarded.drain(kept))
    expect(tab.page.locator("tbody tr").first).to_contain_text("shard5")
    expect(tick).to_be_checked()
    expect(tick).to_be_focused()

    tab.page.goto(f"/ui/workers/{kept}")
    tab.page.get_by_text("Edit the spec").click()
    tab.fill("Pool", "half-typed")
    tab.page.get_by_text(kept).select_text()
    guarded.finish(guarded.accept("POST", f"/workers/{kept}/resume"))
    tab.sees_heading("ready")
    expect(tab.field("Pool")).to_be_visible()
    expect(tab.field("Pool")).to_have_value("half-typed")
    assert tab.page.evaluate("getSelection().toString()") == kept


def test_a_page_says_when_it_is_disconnected_and_keeps_its_form_and_session(
    start_corral, guarded, tab, open_tab, http_engine
):
    tab.allow_error("net::ERR")
    editing = open_tab(guarded).sign_in(ADMIN_KEY)
    editing.allow_error("net::ERR")
    editing.page.goto("/ui/fleet")
    tab.page.goto("/ui/workers/add")
    tab.fill("URLs", http_engine().url)
    assert guarded.terminate() == 0
    banner = tab.page.locator("#connection")
    expect(banner).to_contain_text("Disconnected")
    expect(editing.page.locator("#connection")).to_contain_text("Disconnected")
    tab.press("Add")
    expect(tab.page.locator("#notices")).to_contain_text("did not answer")
    start_corral("--port", guarded.port, env={"CORRAL_ADMIN_KEY": ADMIN_KEY})
    expect(banner).to_be_empty()
    tab.press("Add")
    tab.sees("is now ready")


def test_the_theme_is_switched_and_remembered(tab):
    def background():
        return tab.page.evaluate("getComputedStyle(document.body).backgroundColor")

    light = background()
    tab.press("Light / dark")
    dark = background()
    tab.page.reload()
    assert light != dark == background()


def test_the_charts_add_up_the_traffic_of_all_routers(start_corral, any_engine):
    first, second = start_corral(), start_corral()
    first.add(any_engine().url)
    wait_for(second.model_names)
    for router in (first, second):
        router.open_stream().finish()
        assert router.chat("unknown").status_code == 404

    def sums():
        page = text(Visitor(first).get("/ui"))
        names = ("requests", "client errors", "failed", "tokens")
        return [round(5 * sum(map(float, re.findall(rf"[:,] {name} ([\d.]+)", page)))) for name in names]

    wait_for(lambda: sums()[0] == 4, sums)
    _, refused, failed, tokens = sums()
    assert (refused, failed) == (2, 0) and tokens >= 8


def test_ticks_outlive_their_rows_and_an_untouched_form_follows_the_fleet(guarded, tab, http_engine):
    engine = http_engine()
    ids = [guarded.add(f"{engine.url}/shard{number}") for number in (1, 2, 3)]
    tab.page.goto("/ui/workers")
    tab.field(f"Select {engine.url}/shard1").check()
    tab.fill("Search URL, model, label or error", "shard2")
    tab.sees("1 selected (1 not shown)")
    tab.field(f"Select {engine.url}/shard2").check()
    tab.press("Drain…")
    tab.sees_heading("Drain 2 workers")

    tab.page.goto(f"/ui/workers/{ids[2]}")
    tab.page.get_by_text("Edit the spec").click()
    for value in ("1", "50"):
        tab.fill("Priority", value)
    tab.field("Priority").blur()
    guarded.accept("PATCH", f"/workers/{ids[2]}", {"priority": 7, "labels": {"zone": "c"}})
    expect(tab.field("Priority")).to_have_value("7")
    expect(tab.field("Labels")).to_have_value("zone=c")
