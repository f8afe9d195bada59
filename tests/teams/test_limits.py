"""Each key's limits, on one router and on several."""

import re
import time
from collections import Counter

import openai
import pytest

from corral.domain import quotas
from corral.domain.keys import Limits
from corral.gateway.key_budget import KeyBudget
from corral.telemetry.context import RequestContext
from tests.support.corral import MODEL, error
from tests.support.http_engine import begin_stream, chunk
from tests.support.slot_engine import Slots
from tests.support.waiting import wait_for


def serve(corral, http_engine):
    slots = Slots(engine := http_engine(), 1000)
    corral.add(engine.url)
    return slots


def remaining(corral, holder):
    return corral.get(f"/keys/{holder.id}")["remaining"]


def test_requests_a_minute_with_headers_through_a_restart(start_corral, http_engine, team):
    corral = start_corral()
    serve(corral, http_engine)
    holder, other = team(corral, "app", limits={"requests_per_minute": 3}), team(corral, "other")
    assert [holder.chat().headers["x-ratelimit-remaining-requests"] for _ in range(3)] == ["2", "1", "0"]
    refused = holder.chat()
    assert error(refused, 429)["code"] == "rate_limit_exceeded"
    assert 1 <= int(refused.headers["retry-after"]) <= 60 and refused.headers["x-ratelimit-limit-requests"] == "3"
    assert re.fullmatch(r"\d+s", refused.headers["x-ratelimit-reset-requests"])
    with pytest.raises(openai.RateLimitError):
        corral.openai(holder.headers["Authorization"].split()[1]).embeddings.create(model=MODEL, input="x")
    anthropic = corral.request("POST", "/v1/messages", {"model": MODEL}, holder.headers)
    assert anthropic.json()["error"]["type"] == "rate_limit_error"
    assert "x-ratelimit-limit-requests" not in other.chat().headers

    assert corral.terminate() == 0
    corral = holder.corral = start_corral()
    assert holder.chat().status_code == 429
    corral.ok("PATCH", f"/keys/{holder.id}", {"limits": {"requests_per_minute": 4}})
    assert [holder.chat().status_code for _ in range(2)] == [200, 429]
    assert corral.ok("PATCH", f"/keys/{holder.id}", {"limits": None})["remaining"] == {}
    assert holder.chat().ok


def test_tokens_and_concurrency(corral, http_engine, team, in_background):
    slots, words = serve(corral, http_engine), "one " * 95
    minute = team(corral, "minute", limits={"tokens_per_minute": 250})
    assert [minute.chat(words).status_code for _ in range(4)] == [200, 200, 200, 429]

    month = team(corral, "month")
    assert month.chat(words).ok
    wait_for(lambda: month.usage()[0] == 1)
    patched = corral.ok("PATCH", f"/keys/{month.id}", {"limits": {"tokens_per_month": 200}})
    assert patched["remaining"] == {"tokens_per_month": 100}
    assert month.chat(words).ok
    wait_for(lambda: remaining(corral, month) == {"tokens_per_month": 0})
    assert error(month.chat(), 429)["code"] == "insufficient_quota"

    pair = team(corral, "pair", limits={"max_concurrent": 2})
    slots.engine.gate.clear()
    streams = [pair.chat(stream=True) for _ in range(2)]
    assert error(pair.chat(), 429)["param"] == "max_concurrent"
    streams[0].close()
    wait_for(lambda: pair.chat(stream=True).ok)


def test_limits_hold_across_routers_however_the_requests_are_spread(
    start_corral, database_url, http_engine, team, in_background
):
    routers = [
        start_corral("--database-url", database_url, folder=name, env={"CORRAL_SECRET_KEY": "k" * 40}) for name in "ab"
    ]
    slots = serve(routers[0], http_engine)

    def holder(name, **limits):
        made = team(routers[0], name, limits=limits)
        wait_for(lambda: routers[1].request("GET", "/v1/models").status_code == 401)
        wait_for(lambda: routers[1].request("GET", "/v1/models", headers=made.headers).ok)
        return made

    def admitted(made, vias, **fields):
        answers = [in_background(made.chat, "one " * 95, via=via, **fields) for via in vias]
        answers = [answer.result() for answer in answers]
        statuses = Counter(answer.status_code for answer in answers)
        assert statuses.keys() <= {200, 429}
        return statuses[200], answers

    # On a busy machine a request can give up waiting for its quota, so what is left is asked for again.
    for name, vias in {"spread": routers * 20, "on one": routers[1:] * 40}.items():
        made, counts = holder(name, requests_per_minute=21), []
        wait_for(lambda: counts.append(admitted(made, vias)[0]) or sum(counts) >= 21)  # noqa: B023
        assert sum(counts) + admitted(made, routers * 3)[0] == 21

    made, count = holder("tokens", tokens_per_minute=2000), 0
    while remaining(routers[0], made)["tokens_per_minute"]:
        count += admitted(made, routers * 4, max_tokens=5)[0]
    assert 20 <= count <= 22

    made = holder("at once", max_concurrent=5)
    slots.engine.gate.clear()
    kept = []
    wait_for(lambda: kept.append(admitted(made, routers * 4, stream=True)) or slots.running >= 5)
    assert slots.running == 5


def test_without_the_database_each_router_admits_its_equal_share(start_corral, http_engine, team):
    first, second = start_corral(), start_corral()
    serve(first, http_engine)
    holder = team(first, "app", limits={"requests_per_minute": 10})
    wait_for(lambda: second.chat().status_code == 401)
    assert holder.chat(via=second).ok
    wait_for(lambda: remaining(first, holder) == {"requests_per_minute": 9})
    with first.database_locked():
        statuses = Counter(holder.chat(via=router).status_code for router in (first, second) * 8)
    assert 8 <= statuses[200] <= 11 and statuses[429]


def test_bad_limits_are_refused_by_field(corral, team):
    holder = team(corral, "app", weight=2, limits={"max_concurrent": 3})
    for fields, param in [
        ({"limits": {"requests_per_minute": -1}}, "limits.requests_per_minute"),
        ({"limits": {"tokens_per_month": 10**18}}, "limits.tokens_per_month"),
        ({"limits": {"max_concurrent": 0}}, "limits.max_concurrent"),
        ({"limits": {"rpm": 5}}, "limits.rpm"),
        ({"weight": 0}, "weight"),
        ({"priority": "urgent"}, "priority"),
    ]:
        assert error(corral.request("PATCH", f"/keys/{holder.id}", fields), 400)["param"] == param
        assert (
            error(corral.request("POST", "/keys", {"name": "new", "role": "inference", **fields}), 400)["param"]
            == param
        )
    changed = corral.ok("PATCH", f"/keys/{holder.id}", {"priority": "batch", "limits": {"tokens_per_minute": 9}})
    assert (changed["priority"], changed["weight"]) == ("batch", 2)
    assert {name: limit for name, limit in changed["limits"].items() if limit} == {
        "max_concurrent": 3,
        "tokens_per_minute": 9,
    }
    assert "tokens_per_minute 9" in corral.events("key.updated")[0]["message"]


def test_what_a_stopped_router_used_runs_out_as_it_would_have():
    budget, start = KeyBudget(Limits(requests_per_minute=10), 1), time.time()
    for at in [start] * 9 + [start + 40]:
        budget.begin(RequestContext(), 1, at)
    claim = budget.claim(start + 41)
    assert [quotas.after_leaving(claim, start + secs).used[0] for secs in (58, 64, 104)] == [10, 1, 0]


def test_a_small_limit_leaves_every_cut_off_router_something():
    idle = quotas.Claim("2027-01")
    assert quotas.divide(Limits(max_concurrent=2), "a", dict.fromkeys("abc", idle), []).fallback[quotas.CONCURRENT] == 1


def test_long_answers_count_before_they_end_and_a_full_queue_costs_no_request(
    start_corral, http_engine, team, in_background
):
    corral = start_corral("--queue-size", 0)
    slots, engine = Slots(held := http_engine(), 100), http_engine(models=["talker"])
    worker_id = corral.add(held.url)
    corral.add(engine.url)

    # Short answers say nothing of a request that asks for a long one.
    holder = team(corral, "long", limits={"tokens_per_minute": 3000})
    assert holder.chat().ok
    held.gate.clear()
    answers = [in_background(holder.chat, max_tokens=2000) for _ in range(2)]
    wait_for(lambda: slots.running == 2)
    assert error(holder.chat(max_tokens=2000), 429)["param"] == "tokens_per_minute"

    corral.finish(corral.accept("PATCH", f"/workers/{worker_id}", {"capacity": 2}))
    patient = team(corral, "patient", limits={"requests_per_minute": 2})
    assert [error(patient.chat(), 429)["code"] for _ in range(4)] == ["overloaded"] * 4
    held.gate.set()
    assert all(answer.result().ok for answer in answers) and patient.chat().ok

    async def talk(request):
        response = await begin_stream(request)
        await response.write(chunk("word") * 1500)
        await engine.pass_gate()
        return response

    engine.on_chat(talk)
    engine.gate.clear()
    streaming = team(corral, "streaming", limits={"tokens_per_minute": 1000})
    with streaming.chat(model="talker", stream=True):
        wait_for(lambda: remaining(corral, streaming)["tokens_per_minute"] == 0)
        assert streaming.chat().status_code == 429
