"""Keys' limits, usage, queues and requests, in a browser."""

import csv
import io
from datetime import date

from playwright.sync_api import expect

from corral.admin.ui import usage_charts
from corral.domain.key_usage import UsageRow
from tests.support.browser import PHONE
from tests.support.corral import ADMIN_KEY, MODEL, bearer
from tests.support.http_engine import answering
from tests.support.visitor import Visitor, field_errors, text

MARKUP = '"><img src=x class=injected>é'


def check_page(tab):
    tab.sees(MARKUP)
    assert tab.page.locator(".injected").count() == 0, tab.page.url
    assert tab.page.evaluate("document.documentElement.scrollWidth <= innerWidth"), tab.page.url
    tab.check_accessibility()


def test_limits_are_typed_as_people_do_and_an_edit_undoes_no_other(guarded, tab):
    tab.follow("Keys")
    tab.fill("Name", MARKUP)
    tab.field("Priority").select_option("batch")
    tab.fill("Tokens a minute", "200,000")
    tab.fill("Tokens a month", "2 000 000")
    tab.fill("Requests a minute", "2.000")
    tab.fill("Requests at once", "0")
    tab.press("Create key")
    tab.sees("Expected a whole number. For example: 600")
    tab.sees("Expected a whole number of at least 1. For example: 32")
    tab.fill("Requests a minute", "2_000")
    tab.fill("Requests at once", "")
    tab.press("Create key")
    tab.sees("Tokens a month: 2,000,000 of 2,000,000 left")

    tab.follow(MARKUP)
    check_page(tab)
    tab.fill("Weight", "2.5")
    tab.fill("Tokens a month", "")
    path = f"/keys/{guarded.get('/keys')['keys'][0]['id']}"
    guarded.ok("PATCH", path, {"priority": "interactive", "limits": {"tokens_per_minute": 7, "max_concurrent": 3}})
    tab.sees("3 of 3 left")
    tab.press("Save")
    tab.is_told("was saved")
    key = guarded.get(path)
    assert (key["priority"], key["weight"], [*key["limits"].values()]) == ("interactive", 2.5, [2000, 7, 3, None])

    admin = Visitor(guarded).sign_in(ADMIN_KEY)
    refused = admin.post("/ui/keys", name="reader", role="viewer", max_concurrent="1", weight="1,5")
    assert field_errors(refused).keys() == {"max_concurrent", "weight"}
    viewer = Visitor(guarded).sign_in(guarded.make_key("reader", "viewer")["key"])
    assert [viewer.get(f"/ui{one}").status_code for one in (path, "/usage/export", "/requests")] == [403, 200, 200]
    assert Visitor(guarded).get("/ui/usage/export").status_code == 401


def test_on_a_phone_a_queue_leads_to_a_slow_request_and_its_usage(corral, open_tab, http_engine, in_background):
    engine, tab = http_engine(models=[MARKUP]), open_tab(corral, viewport=PHONE, color_scheme="dark")
    tab.page.goto("/ui/workers/add")
    tab.fill("URLs", engine.url)
    tab.fill("Capacity", "1")
    tab.press("Add")
    tab.sees("is now ready")
    tab.page.goto(f"/ui/workers/{corral.get('/workers')['workers'][0]['id']}")
    tab.page.get_by_text("Edit the spec").click()
    tab.fill("Pool", "edited")
    tab.press("Save")
    tab.sees("in edited")
    tab.sees("1 request at once, declared")

    chat = bearer(corral.make_key(MARKUP, "inference", priority="interactive")["key"])
    batch = bearer(corral.make_key("nightly", "inference", priority="batch")["key"])
    engine.gate.clear()
    answers = [in_background(corral.chat, MARKUP, batch) for _ in range(2)]
    tab.follow("Overview")
    tab.sees("Queues")
    tab.sees("Nothing needs attention")
    answers.append(in_background(corral.chat, MARKUP, chat | {"x-request-id": "job/../7"}))
    tab.sees("1 interactive request is waiting")
    check_page(tab)
    tab.follow(f"1 interactive request is waiting for {MARKUP}")
    tab.sees("1 interactive, 0 standard, 1 batch")
    engine.gate.set()
    assert all(answer.result().ok for answer in answers)

    tab.follow("Failed and slow requests")
    tab.field("Key").select_option(MARKUP)
    expect(tab.page.locator("tbody tr")).to_have_count(1)
    check_page(tab)
    tab.fill("Request id", " job/../7 ")
    tab.press("Look up")
    tab.sees("The longest part was spent waiting in the queue")
    check_page(tab)

    tab.follow("Usage")
    expect(tab.page.locator("tfoot [data-label=Requests]")).to_have_text("3")
    tab.sees("≈ marks")
    check_page(tab)
    tab.fill("From", "2020-01-01")
    tab.fill("To", "2019-01-01")
    tab.sees("2019-01-01 is before 2020-01-01")
    tab.fill("To", "2999-01-01")
    tab.field("Key").select_option(MARKUP)
    tab.field("Grouping").select_option("key,model")
    expect(tab.page.get_by_role("columnheader", name="Model", include_hidden=True)).to_have_count(1)
    with tab.page.expect_download() as download:
        tab.follow("Export as CSV")
    exported = download.value.path().read_text(encoding="utf-8")
    assert exported.startswith("\N{BYTE ORDER MARK}key,model,requests")
    assert [row[:3] for row in csv.reader(io.StringIO(exported))][1:] == [[MARKUP, MARKUP, "1"]]


def test_the_alert_about_failures_leads_to_each_try(corral, open_tab, http_engine):
    engine, tab = http_engine(), open_tab(corral)
    corral.add(engine.url)
    engine.on_chat(answering(500))
    for _ in range(2):
        assert not corral.chat(MODEL, {"x-request-id": "same"}).ok
    assert corral.chat("unknown", {"x-request-id": "same"}).status_code == 404
    assert not corral.chat().ok
    tab.page.goto("/ui")
    tab.follow("3 requests failed in the last minute")
    expect(tab.field("Status")).to_have_value("failed")
    expect(tab.page.locator("tbody tr")).to_have_count(4)
    tab.main.get_by_role("link", name="same").last.click()
    tab.sees("worker_error")  # and not the newest request with that id
    tab.check_accessibility()
    tab.follow(engine.url)
    tab.sees("not declared")

    visitor = Visitor(corral)
    assert "Nothing is kept under the id" in text(visitor.get("/ui/request?id=none&at=soon"))
    for query, status in [("to=0001-01-02", 200), ("from=9999-12-31", 200), ("by=,", 200), ("by=team", 400)]:
        assert visitor.get(f"/ui/usage?{query}").status_code == status, query
    assert "No request matches" in text(visitor.get("/ui/requests?status=418"))


def test_a_chart_has_the_largest_and_the_rest_and_fits_a_long_range():
    rows = [UsageRow(key=f"k{size}", day="2027-12-31", requests=1, output_tokens=size) for size in range(1, 8)]
    tokens, requests = usage_charts.draw(rows, "key", date(2027, 1, 1), date(2027, 12, 31))
    assert [(one.name, one.total) for one in tokens.series][-2:] == [("k3", 3), (None, 3)]
    assert (tokens.title, tokens.top, len(tokens.tooltips)) == ("Tokens in each 4 days", 50, 92)
    assert requests.tooltips[-1].endswith("k3 1; others 2")
