"""Usage by key, model and day, and the records of failed and slow requests."""

import csv
import io
import json
from datetime import UTC, datetime

import pytest
from aiohttp import web

from corral.domain.key_usage import UsageQuery
from corral.fleet.usage_writer import UsageWriter
from corral.gateway.reported_usage import UsageReader
from corral.store import key_usage
from corral.store.calls import StoreUnavailable
from corral.telemetry.context import RequestContext
from corral.telemetry.meter import Meter, MeteredRequest
from corral.telemetry.request_log import RequestLog
from corral.telemetry.requests import ModelCounts
from tests.support.corral import HELLO, MODEL, Stream, error
from tests.support.http_engine import BODY, answering
from tests.support.slot_engine import Slots
from tests.support.waiting import wait_for


def test_a_streams_usage_is_asked_for_and_kept_from_a_client_that_did_not(corral, http_engine, team):
    slots, holder = Slots(engine := http_engine(), 10), team(corral, "app")
    corral.add(engine.url)
    for options, shows in [
        ({}, False),
        ({"stream_options": None}, False),
        ({"stream_options": {"include_usage": True}}, True),
    ]:
        assert (b"prompt_tokens" in holder.chat("a b c", stream=True, **options).content) == shows
    wait_for(lambda: holder.usage() == (3, 9, 15, 0))

    # One that is cut short is counted while it runs, once, and as an estimate.
    engine.gate.clear()
    stream = holder.chat("a b c", stream=True)
    running = wait_for(lambda: (usage := holder.usage())[0] == 4 and usage)
    stream.close()
    wait_for(lambda: not slots.running)
    engine.gate.set()
    assert holder.chat("a").ok
    wait_for(lambda: holder.usage() == (5, running[1] + 1, 21, 1), holder.usage)

    async def strict(request):
        if b"stream_options" in request[BODY]:
            return web.json_response({"error": "Unknown field stream_options"}, status=400)
        return await engine.complete(request)

    engine.on_chat(strict)
    assert [Stream(holder.chat(stream=True)).finish().text for _ in range(2)] == [engine.answer] * 2
    assert [b"stream_options" in request.body for request in engine.requests[-3:]] == [True, False, False]
    engine.on_chat(answering(400))
    assert holder.chat().status_code == 400
    engine.routes.clear()
    assert holder.chat().ok
    wait_for(lambda: holder.usage()[::3] == (8, 4), holder.usage)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_every_api_counts_what_its_response_says(corral, http_engine, grpc_engine, team, protocol):
    engine, holder = http_engine() if protocol == "http" else grpc_engine(kind="vllm"), team(corral, "app")
    if protocol == "http":
        Slots(engine, 10)
        usage = {"input_tokens": 7, "output_tokens": 2}
        body = {"id": "resp_1", "object": "response", "status": "completed", "output": [], "usage": usage}
        body["metadata"] = {"prompt_tokens": 1, "completion_tokens": 1, "input_tokens": 1}  # the client's own
        engine.routes["/v1/responses"] = answering(200, json.dumps(body), content_type="application/json")
        engine.routes["/v1/embeddings"] = answering(200, '{"data": [], "usage": {"prompt_tokens": 3}}')
    corral.add(engine.url)
    said = []
    for path, fields in {
        "chat/completions": {"messages": HELLO},
        "messages": {"messages": HELLO, "max_tokens": 20},
        "responses": {"input": "Hello"},
        "embeddings": {"input": "Hello"},
        "messages/count_tokens": {"messages": HELLO},
    }.items():
        response = corral.request("POST", f"/v1/{path}", {"model": MODEL, **fields}, holder.headers)
        assert response.ok, response.text
        said.append(response.json().get("usage", {}))
    prompt = sum(
        one.get(name) or 0 for one in said for name in ("prompt_tokens", "input_tokens", "cache_read_input_tokens")
    )
    output = sum(one.get(name, 0) for one in said for name in ("completion_tokens", "output_tokens"))
    wait_for(lambda: holder.usage() == (4, prompt, output, 0), holder.usage)


def test_the_report_its_csv_and_its_bad_queries(corral, http_engine, team):
    corral.add(http_engine(models=[MODEL, "+other"]).url)
    holder, today = team(corral, '=cmd|"x",y'), datetime.now(UTC).date().isoformat()
    assert holder.chat().ok and holder.chat(model="+other").ok
    rows = wait_for(lambda: len(found := corral.get("/usage")["usage"]) == 2 and found)
    assert [(row["key"], row["model"], row["estimated_requests"]) for row in rows] == [
        (holder.name, "+other", 1),
        (holder.name, MODEL, 1),
    ]
    assert rows[0]["day"] >= today and rows[0]["prompt_tokens"] and rows[0]["output_tokens"]
    assert corral.get("/usage?to=2020-01-01")["usage"] == []
    assert corral.get(f"/usage?by=&from={today}")["usage"][0]["requests"] == 2
    table = list(csv.reader(io.StringIO(corral.request("GET", "/usage?by=model,key&format=csv").text)))
    assert [row[:3] for row in table[:2]] == [["model", "key", "requests"], ["'+other", f"'{holder.name}", "1"]]
    for query, param in [("by=team", "by"), ("from=yesterday", "from"), ("from=2027-02-01&to=2027-01-01", "to")]:
        assert error(corral.request("GET", f"/usage?{query}"), 400)["param"] == param


async def test_a_batch_whose_commit_was_never_heard_of_counts_once(database):
    class Deaf:
        is_deaf = True

        async def write(self, *arguments):
            await database.write(*arguments)
            if self.is_deaf:
                raise StoreUnavailable.because("the connection was lost")

    meter, link = Meter(), Deaf()
    writer = UsageWriter(link, "router", meter, RequestLog("router", 1))
    for _ in range(3):
        meter.by_key[0, "id", MODEL, "app"].requests += 1
        await writer.write_last()
    link.is_deaf = False
    await writer.write()
    assert [row.requests for row in await database.read(key_usage.report, UsageQuery())] == [3]


def test_any_process_tells_each_try_of_a_request_and_none_of_its_content(start_corral, http_engine, team):
    router, api = start_corral("--policy", "passthrough"), start_corral("--only", "api")
    bad, good = http_engine(), http_engine()
    bad.on_chat(answering(500, "cannot read: secret words"))
    for engine in (bad, good):
        router.add(engine.url)
    holder = team(router, "app")
    assert holder.chat("secret words", headers={"x-request-id": "job/7"}).ok
    assert holder.chat(model="secret words").status_code == 404
    listed = wait_for(lambda: (found := api.get("/requests?key=app"))["total"] == 2 and found)
    record = api.get("/requests/job/7")
    assert [(one["worker"], one["status"], one["error"]) for one in record["tries"]] == [
        (bad.url, 500, "worker_error"),
        (good.url, 200, None),
    ]
    assert "secret" not in json.dumps(listed)
    for query, status in [("status=404", 404), ("status=failed", 404), (f"model={MODEL}", 200)]:
        assert [one["status"] for one in api.get(f"/requests?{query}")["requests"]] == [status]
    assert error(api.request("GET", "/requests/none"), 404)["code"] == "request_not_found"


@pytest.mark.parametrize(("queue_secs", "secs", "kept"), [(0.2, 1.9, 0), (0.25, 0.3, 1), (0, 2, 1)])
def test_a_request_that_succeeds_has_a_record_only_if_it_waited_or_was_slow(queue_secs, secs, kept):
    log, context = RequestLog("router", 2), RequestContext()
    context.status, context.queue_secs = 200, queue_secs
    log.consider(context, "/v1/completions", secs)
    assert len(log.take()) == kept


def test_a_batch_counts_each_prompt():
    def event(**fields):
        return b"data: %b\n\n" % json.dumps(fields).encode()

    each = {"prompt_tokens": 10, "completion_tokens": 5}
    assert UsageReader().read_whole(json.dumps([{"meta_info": each}] * 3).encode()) == (30, None, 15)
    assert UsageReader().read_events(b"".join(event(index=n, meta_info=each) for n in (0, 1, 0))) == (20, None, 10)
    reader = UsageReader()
    assert reader.read_events(b"".join(event(choices=[{"index": n}], usage=each) for n in (0, 1))) == (20, None, 10)
    assert reader.read_events(event(choices=[], usage=each | {"completion_tokens": 10})) == (10, None, 10)


def test_a_request_that_falls_back_counts_under_the_model_that_served_it():
    meter, context = Meter(), RequestContext()
    context.workers, context.estimated_prompt_tokens, context.counts = ["a worker"], 7, ModelCounts("big")
    with MeteredRequest(meter, context):
        context.record_output(1, is_timed=True)
        (first,) = meter.take_by_key().values()
        context.counts = ModelCounts("small")
    later = {of.model: counts.requests for of, counts in meter.take_by_key().items()}
    assert (first.requests, later) == (1, {"big": -1, "small": 1})
