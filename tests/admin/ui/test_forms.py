"""Sessions, and forms with bad input. No script runs here."""

import sqlite3
from contextlib import closing

from tests.support.corral import ADMIN_KEY, MODEL, bearer
from tests.support.http_engine import answering
from tests.support.visitor import Visitor, field_errors, field_value, text
from tests.support.waiting import wait_for


def test_a_session_is_http_only_leads_back_and_ends(guarded):
    visitor = Visitor(guarded)
    asked = visitor.get("/ui/jobs?state=failed")
    assert asked.status_code == 401 and "script-src 'self'" in asked.headers["content-security-policy"]
    before = dict(visitor.cookies)
    signed_in = visitor.post("/ui/sign-in", key=f" {ADMIN_KEY}\n", next=field_value(asked, "next"))
    assert signed_in.url == f"{guarded.url}/ui/jobs?state=failed"
    cookie = signed_in.history[0].headers["set-cookie"].lower()
    assert "httponly" in cookie and "samesite=lax" in cookie and ADMIN_KEY not in cookie
    session = dict(visitor.cookies)
    assert session != before
    assert guarded.get("/events?kind=session.started")["events"][0]["actor"] == "CORRAL_ADMIN_KEY"

    visitor.post("/ui/sign-out")
    guarded.headers = {}
    assert guarded.request("GET", "/ui", cookies=session).status_code == 401
    assert (
        visitor.post("/ui/sign-in", key=ADMIN_KEY, next="//elsewhere.invalid").history[0].headers["location"] == "/ui"
    )


def test_an_inference_key_cannot_sign_in(guarded):
    refused = Visitor(guarded).post("/ui/sign-in", key=guarded.make_key("app", "inference")["key"])
    assert "has the role inference" in field_errors(refused)["key"]


def test_the_sign_in_page_says_why_a_key_was_refused_without_advice_on_headers(guarded):
    revoked = guarded.make_key("gone", "admin")
    guarded.ok("DELETE", f"/keys/{revoked['id']}")
    for key, cause in [("wrong", "not valid"), (revoked["key"], "revoked")]:
        page = guarded.request("GET", "/ui", headers=bearer(key))
        assert page.status_code == 401 and cause in text(page) and "Authorization" not in page.text


def test_a_worker_found_by_discovery_has_a_page(start_corral, http_engine):
    corral = start_corral()
    worker_id = corral.add(http_engine().url)
    corral.terminate()
    with closing(sqlite3.connect(corral.data_dir / "corral.db", isolation_level=None)) as database:
        database.execute("UPDATE workers SET source = 'kubernetes'")
    page = Visitor(start_corral()).get(f"/ui/workers/{worker_id}")
    assert page.status_code == 200 and "Kubernetes" in text(page)


def test_adding_names_each_bad_field_and_adds_nothing(corral, http_engine):
    engine, visitor = http_engine(), Visitor(corral)
    corral.add(engine.url)
    new = f"{engine.url}/shard1"
    refused = visitor.post(
        "/ui/workers/add", url="ftp://x", labels="zone", bootstrap_port="99999", pool="<kept>", api_key="a b"
    )
    assert refused.status_code == 400
    assert field_errors(refused).keys() == {"url", "labels", "bootstrap_port", "api_key"}
    assert (field_value(refused, "pool"), field_value(refused, "api_key")) == ("<kept>", "")
    for urls, cause in [
        ("", "Give the engine's URL"),
        (f"{new} {new}/", "twice"),
        (f"{new} {engine.url}", "already"),
        (f"{engine.url}/shard{{1..1001}}", "more than 1,000"),
        (f"{engine.url}/shard{{1..", "braces must come in pairs"),
    ]:
        assert cause in field_errors(visitor.post("/ui/workers/add", url=urls))["url"]
    assert corral.get("/workers")["total"] == 1


def test_an_edit_does_not_undo_a_change_that_it_never_saw(corral, http_engine):
    worker_id, visitor = corral.add(http_engine().url), Visitor(corral)
    path = f"/ui/workers/{worker_id}"
    page = visitor.get(path)
    seen, priority = field_value(page, "seen"), field_value(page, "priority")
    corral.finish(corral.accept("PATCH", f"/workers/{worker_id}", {"priority": 9}))
    assert visitor.post(path, seen=seen, priority=priority, cost="2").status_code == 200
    wait_for(lambda: corral.worker(worker_id)["cost"] == 2)
    assert corral.worker(worker_id)["priority"] == 9


def test_other_forms_name_their_bad_fields(corral, http_engine):
    worker_id, visitor = corral.add(http_engine(models=[MODEL, "other"]).url), Visitor(corral)
    for path, fields, expected in [
        (f"/ui/workers/{worker_id}/drain", {"timeout_secs": "soon"}, {"timeout_secs", "confirmed"}),
        (
            "/ui/workers/bulk",
            {"verb": "drain", "ids": worker_id, "reviewed": "1", "max_unavailable": "0"},
            {"max_unavailable", "confirmed"},
        ),
        (f"/ui/model?id={MODEL}", {"aliases": "other"}, {"aliases"}),
        ("/ui/keys", {"name": "", "role": "viewer", "models": "m"}, {"name", "models"}),
        ("/ui/fleet", {"text": "pools: [\n"}, {"text"}),
    ]:
        assert field_errors(visitor.post(path, **fields)).keys() == expected, path
    assert corral.worker(worker_id)["status"] == "ready"


def test_odd_addresses_get_a_page(corral):
    visitor = Visitor(corral)
    for path in ("/ui/nowhere", "/ui/workers/nobody", "/ui/jobs/%00", "/ui/model?id=none", "/ui/static/none.js"):
        assert visitor.get(path).status_code in (400, 404) and "Go to the overview" in text(visitor.get(path)), path
    for name in ("workers", "jobs", "events"):
        assert visitor.get(f"/ui/{name}?page=99999999999999999999&size=-1&sort=%00&q=%25%00&state=x").ok
    assert visitor.get("/").url == f"{corral.url}/ui"


def test_edits_keep_the_labels_and_aliases_that_others_added(corral, http_engine):
    worker_id, visitor = corral.add(http_engine().url, labels={"old": "1"}), Visitor(corral)
    worker_page, model_page = f"/ui/workers/{worker_id}", f"/ui/model?id={MODEL}"
    seen = {path: field_value(visitor.get(path), "seen") for path in (worker_page, model_page)}
    corral.finish(corral.accept("PATCH", f"/workers/{worker_id}", {"labels": {"theirs": "1"}}))
    corral.ok("PUT", f"/models/{MODEL}", {"aliases": ["theirs"], "policy": "round_robin"})
    assert visitor.post(worker_page, seen=seen[worker_page], labels="mine=1").ok
    assert visitor.post(model_page, seen=seen[model_page], aliases="mine").ok
    assert corral.worker(worker_id)["labels"] == {"theirs": "1", "mine": "1"}
    model = corral.get(f"/models/{MODEL}")
    assert (sorted(model["aliases"]), model["policy"]["regular"]) == (["mine", "theirs"], "round_robin")


def test_a_worker_that_fails_its_requests_does_not_count_as_serving(start_corral, http_engine):
    corral, good, bad = start_corral("--cb-failure-threshold", 1), http_engine(), http_engine()
    visitor = Visitor(corral)
    bad.on_chat(answering(500))
    corral.add(bad.url)
    assert corral.chat().status_code == 500
    assert f"{MODEL} cannot be served every ready worker is failing" in text(visitor.get("/ui"))
    path = f"/ui/workers/{corral.add(good.url)}"
    assert "is the last ready" in text(visitor.get(f"{path}/drain"))
    refused = visitor.post(path, seen=field_value(visitor.get(path), "seen"), worker_type="decode")
    assert "drain it first" in field_errors(refused)["worker_type"]
    renaming = {"seen": field_value(visitor.get(path), "seen"), "models": "- id: other"}
    asked = visitor.post(path, **renaming)
    assert f"This leaves {MODEL} with" in text(asked) and "confirmed" in field_errors(asked)
    assert "confirmed" in field_errors(visitor.post(path, **renaming, confirmed="on", warned="another warning"))
    assert "The spec was saved" in text(visitor.post(path, **renaming, confirmed="on"))
