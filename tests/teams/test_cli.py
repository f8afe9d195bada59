"""Keys' limits, usage, requests and queues from the shell."""

import csv
import io
import json
from types import SimpleNamespace

import pytest

from corral.domain.numbers import whole_number
from corral.domain.request_phases import phases
from tests.support.corral import MODEL
from tests.support.http_engine import answering
from tests.support.waiting import wait_for


def ok(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


def rows(result):
    return [line.split() for line in ok(result).splitlines()[1:]]


@pytest.mark.parametrize("text", ["2000000", " 2,000,000", "2 000 000", "2_000_000", "2\u202f000\u202f000"])
def test_thousands_may_be_separated(text):
    assert whole_number(text) == 2_000_000


def test_a_number_that_could_be_misread_is_refused():
    assert {whole_number(text) for text in ("1,5", "0,500", "200.000", "2,00", "2k", "", "9" * 5000)} == {None}


def test_a_keys_limits_are_set_changed_and_removed(corral):
    limits = ("--tokens-per-month", "2,000,000", "--max-concurrent", 4, "--requests-per-minute", 600)
    ok(corral.cli("keys", "create", "app", "--role", "inference", "--priority", "batch", "--weight", 2.5, *limits))
    listed = ok(corral.cli("keys"))
    assert all(part in listed for part in ("batch", "2.5", "2,000,000 of 2,000,000 tokens a month"))
    key = json.loads(ok(corral.cli("keys", "update", "APP", "--max-concurrent", "none", "--weight", 3, "--json")))
    assert (key["priority"], key["weight"]) == ("batch", 3)
    assert key["remaining"] == {"requests_per_minute": 600, "tokens_per_month": 2_000_000}
    updated = ok(corral.cli("keys", "update", "app", "--no-limits", "--tokens-per-minute", "9_000"))
    assert updated.endswith("limits: 9,000 of 9,000 tokens a minute\n")
    for options, status, words in [
        ((), 2, "something to change"),
        (("--tokens-per-minute", "1,5"), 2, "such as 600"),
        (("--max-concurrent", 0), 1, "max_concurrent"),
    ]:
        refused = corral.cli("keys", "update", "app", *options)
        assert (refused.returncode, words in refused.stderr) == (status, True), refused.stderr


def test_usage_and_a_retried_request(start_corral, http_engine, team):
    corral, bad, good = start_corral("--policy", "passthrough"), http_engine(), http_engine()
    bad.on_chat(answering(500))
    for engine in (bad, good):
        corral.add(engine.url)
    app, other = team(corral, "=café"), team(corral, "other")
    assert app.chat(headers={"x-request-id": "job/7"}).ok and other.chat().ok
    assert other.chat(model="unknown").status_code == 404
    wait_for(lambda: corral.get("/requests?status=404")["total"] and other.usage()[0])

    by_key = rows(corral.cli("usage", "--by", "key", "--from", "2020-01-01", "--model", MODEL))
    assert [row[:2] for row in by_key] == [["=café", "1"], ["other", "1"], ["TOTAL", "2"]]
    exported = list(csv.DictReader(io.StringIO(ok(corral.cli("usage", "--key", app.name, "--csv")))))
    assert [(row["key"], row["model"], row["requests"]) for row in exported] == [("'=café", MODEL, "1")]
    assert json.loads(ok(corral.cli("usage", "--to", "2020-01-01", "--json"))) == {"usage": []}
    assert "such as 2027-01-31" in corral.cli("usage", "--from", "yesterday", "--csv").stderr

    [failed] = rows(corral.cli("requests", "--status", "failed", "--key", "other"))
    assert failed[3:7] == ["other", "-", "404", "model_not_found"]
    shown = ok(corral.cli("requests", "job/7"))
    assert "=café (standard)" in shown and "on tries that failed" in shown
    first, second = (line.split() for line in shown.splitlines()[-2:])
    assert (first[1], first[-1], second[1], second[-2]) == (bad.url, "worker_error", good.url, "200")
    assert json.loads(corral.cli("requests", "no such?", "--json").stdout)["error"]["code"] == "request_not_found"


def test_a_capacity_makes_requests_queue_until_it_is_removed(corral, http_engine):
    engine = http_engine()
    ok(corral.cli("workers", "add", engine.url, "--capacity", 1, "--wait"))
    ok(corral.cli("workers", "update", engine.url, "--cost", 2, "--wait"))
    engine.gate.clear()
    with corral.unanswered_chat(), corral.unanswered_chat():
        wait_for(lambda: [one["standard"] for one in corral.get("/queues")["queues"]] == [1])
        assert rows(corral.cli("queues")) == [[MODEL, "1", "0", "1", "0"]]
    ok(corral.cli("workers", "update", engine.url, "--capacity", "none", "--wait"))
    assert corral.get("/workers")["workers"][0]["capacity"] is None


def test_a_streams_time_is_split_at_its_first_token():
    tries = [SimpleNamespace(started_secs=1, duration_secs=2), SimpleNamespace(started_secs=3.5, duration_secs=6.5)]
    stream = SimpleNamespace(queue_secs=1, first_token_secs=5, duration_secs=10, tries=tries)
    assert [phase.secs for phase in phases(stream)] == [1, 2, 1.5, 5, 0.5]
    stream.first_token_secs = 2  # it was moved to another worker after that
    assert dict(phases(stream))["at the worker"] == 6.5
