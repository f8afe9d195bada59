"""Follow-ups and GET /v1/responses/{id}: from any router, for one key, within bounds."""

import base64
import json
import random

import openai
import pytest
import sqlalchemy as sa

from corral.jobs import sweeper
from corral.store import tables
from corral.store.responses import StoredResponses
from tests.support.corral import MODEL, NO_CHECKS, bearer, error, routed_to
from tests.support.http_engine import ANSWER, answering
from tests.support.responses_engine import serve_responses
from tests.support.waiting import wait_for


def respond(corral, text="Hello", headers=None, **fields):
    return corral.request("POST", "/v1/responses", {"model": MODEL, "input": text, **fields}, headers)


def fetch(corral, response_id, headers=None, method="GET"):
    return corral.request(method, f"/v1/responses/{response_id}", headers=headers)


def test_a_conversation_moves_between_routers_and_kinds_of_worker(start_corral, database_url, http_engine, grpc_engine):
    flags = ("--secret-key", "shared", "--policy", "round_robin", *NO_CHECKS)
    if database_url.startswith("postgres"):
        flags += ("--database-url", database_url)
    first = start_corral(*flags)
    second = start_corral(*flags, "--only", "router", folder="other" if "--database-url" in flags else "data")
    native, other_native, chat_only = serve_responses(http_engine()), serve_responses(http_engine()), http_engine()
    chat_only.routes["/v1/responses"] = answering(404)
    over_grpc = grpc_engine()
    over_grpc.answer, over_grpc.context_length = ANSWER, 8192
    engines = [native, other_native, chat_only, over_grpc]
    for engine in engines:
        first.add(engine.url)
    wait_for(lambda: len({respond(second, store=False).headers.get("x-smg-routed-worker-id") for _ in engines}) == 4)

    previous, used = None, set()
    for turn in range(16):
        router, other = (first, second) if turn % 2 else (second, first)
        streams = turn >= 8
        made = respond(
            router, f"turn-{turn}.", previous_response_id=previous, instructions=f"rule-{turn}.", stream=streams
        )
        engine = next(engine for engine in engines if engine.url == routed_to(made))
        used.add((engine, streams))
        response = json.loads(made.text.rsplit("data: ", 1)[1])["response"] if streams else made.json()
        assert response["previous_response_id"] == previous
        assert fetch(other, response["id"]).json() == response
        seen = (
            engine.tokenizer.decode(engine.seen[-1]["input_ids"])
            if engine is over_grpc
            else engine.requests[-1].body.decode()
        )
        places = [seen.index(f"turn-{earlier}.") for earlier in range(turn + 1)]
        assert places == sorted(places) and (seen.count(ANSWER), seen.count("rule-")) == (turn, 1)
        previous = response["id"]
    assert len(used) == 8


def test_only_the_key_that_made_it_has_a_response(guarded, http_engine):
    guarded.add((engine := serve_responses(http_engine())).url)
    own, other = guarded.make_key("own", "inference"), guarded.make_key("other", "inference")
    client = guarded.openai(own["key"]).responses
    made, unstored = (client.create(model=MODEL, input="private words", store=store) for store in (True, False))
    assert client.retrieve(made.id).output_text == ANSWER
    with pytest.raises(openai.NotFoundError):
        client.retrieve(unstored.id)

    def assert_hidden(headers):
        for method in ("GET", "DELETE"):
            assert error(fetch(guarded, made.id, headers, method), 404)["code"] == "response_not_found"
        refusal = error(respond(guarded, headers=headers, previous_response_id=made.id), 404)
        assert (refusal["code"], refusal["param"]) == ("previous_response_not_found", "previous_response_id")

    assert_hidden(bearer(other["key"]))
    assert_hidden(guarded.headers)
    assert len(engine.requests) == 2
    error(fetch(guarded, made.id, bearer("wrong")), 401)

    later = client.create(model=MODEL, input="More", previous_response_id=made.id)
    client.delete(later.id)
    error(fetch(guarded, later.id, bearer(own["key"])), 404)
    assert guarded.request("DELETE", f"/keys/{own['id']}").ok
    assert_hidden(bearer(guarded.make_key("own", "inference")["key"]))


def test_answers_go_on_while_the_database_is_locked(start_corral, http_engine, grpc_engine, in_background):
    corral = start_corral()
    corral.add(grpc_engine().url)
    corral.add(serve_responses(http_engine(models=["native"])).url)
    with corral.database_locked():
        storing = [in_background(respond, corral, model=model) for model in (MODEL, "native")]
        assert respond(corral, store=False).json()["status"] == "completed"
        assert not any(future.done() for future in storing)
        for response in (future.result().json() for future in storing):
            assert (response["status"], response["store"]) == ("completed", False)


def test_the_flags_bound_a_conversation_and_what_is_kept(start_corral, http_engine):
    corral = start_corral("--max-payload-size", 3 << 20, "--responses-max-mb", 1)
    corral.add(serve_responses(http_engine()).url)
    first = respond(corral, "a" * (2 << 20)).json()["id"]
    assert error(respond(corral, "a" * (1 << 20), previous_response_id=first), 413)["code"] == "body_too_large"
    noise = base64.b64encode(random.Random(0).randbytes(3 << 19)).decode()
    too_large = respond(corral, noise).json()
    assert too_large["store"] is False and fetch(corral, too_large["id"]).status_code == 404
    assert fetch(corral, first).ok
    error(corral.request("GET", f"/v1/responses/{first}?stream=true"), 400)
    corral.kill()

    corral = start_corral("--responses-ttl-secs", 0.2)
    brief = respond(corral).json()
    assert "store" not in brief and fetch(corral, first).ok
    wait_for(lambda: fetch(corral, brief["id"]).status_code == 404)


async def rows(database):
    return await database.read(lambda tx: tx.execute(sa.select(tables.responses)).all())


async def test_the_oldest_make_room_and_nothing_is_readable(database):
    store, content = StoredResponses(database, 60, 3500), random.Random(0).randbytes(1000)
    for name in "abcdd":
        assert await store.save("key", f"response {name}", content)
        assert sum(len(row.sealed) for row in await rows(database)) <= 3500
        assert await store.load("key", "response a") == (content if name in "abc" else None)
    assert [await store.load(key, "response d") for key in ("key", "other", "")] == [content, None, None]
    assert not any(content[100:120] in row.sealed or "response" in row.hash for row in await rows(database))
    assert not await StoredResponses(database, 60, 0).save("key", "e", b"")


async def test_the_sweeper_deletes_what_has_expired(database):
    for number in range(51):
        assert await StoredResponses(database, 1e-6, 1 << 20).save("key", str(number), b"old")
    await (store := StoredResponses(database, 60, 1 << 20)).save("key", "new", b"new")
    await sweeper.prune(database, 60)
    assert len(await rows(database)) == 1 and await store.load("key", "new") == b"new"
