"""Routes: splits, fallbacks and rights, and changing them by REST and by a fleet file."""

import json
import threading
from collections import Counter
from contextlib import contextmanager

import jsonschema
import pytest
import yaml

from tests.support.corral import FAST_PROBES, NO_CHECKS, NO_PROBES, error
from tests.support.http_engine import answering
from tests.support.slot_engine import Slots
from tests.support.waiting import wait_for


def served_by(response):
    assert response.status_code == 200, response.text
    return response.headers["x-corral-model"]


def put_route(corral, name, split, *fallback):
    return corral.ok("PUT", f"/routes/{name}", {"split": split, "fallback": fallback})


def user(text):
    return {"role": "user", "content": text}


def waiting(corral):
    return {queue["model"]: queue["standard"] for queue in corral.get("/queues")["queues"] if queue["standard"]}


def fleet_file(*workers, **sections):
    entries = [getattr(one, "url", one) for one in workers]
    return json.dumps({"pools": {"chat": {"workers": entries}}, **sections})


def to(model):
    return {"routes": {"chat": {"split": {model: 1}}}}


@contextmanager
def chatting(corral, in_background):
    """No request may fail. Gives a wait for the next responses, which returns the models that made them."""
    stop, models = threading.Event(), []

    def chat():
        while not stop.is_set():
            response = corral.chat("chat")
            assert response.ok, response.text
            models.append(response.json()["model"])

    def next_models():
        begun = len(models) + len(clients)  # past those in flight
        wait_for(lambda: len(models) >= begun + 6 or any(client.done() and client.result() for client in clients))
        return set(models[begun:])

    clients = [in_background(chat) for _ in range(2)]
    try:
        yield next_models
    finally:
        stop.set()
    for client in clients:
        client.result()


def test_a_conversation_stays_on_its_side_on_every_router_and_api(start_corral, http_engine, grpc_engine):
    corral, http, grpc = start_corral(), http_engine(models=["v1"]), grpc_engine("v2")
    http.routes["/v1/responses"] = answering(404)
    corral.add(http.url)
    corral.add(grpc.url)
    corral.ok("PUT", "/models/v2", {"aliases": ["next"]})
    put_route(corral, "org/canary", {"next": 1})
    put_route(corral, "chat", {"v1": 75, "org/canary": 25})
    other = start_corral("--only", "router")
    assert {"chat", "org/canary"} < set(other.model_names())
    assert corral.get("/v1/models/chat")["max_model_len"] == grpc.context_length

    def sides():
        return {text: served_by(corral.chat("chat", messages=[user(text)])) for text in map(str, range(80))}

    first = sides()
    counts = Counter(first.values())
    assert 10 <= counts["v2"] <= 30
    info = wait_for(lambda: (found := corral.get("/routes/chat"))["requests"] == 80 and found)
    shares = [(one["id"], one["declared_share"], one["share"]) for one in info["models"]]
    assert shares == [("v1", 0.75, counts["v1"] / 80), ("v2", 0.25, counts["v2"] / 80)]
    metrics = corral.request("GET", "/metrics").text
    assert f'corral_route_requests_total{{model="v2",route="chat"}} {counts["v2"]}' in metrics

    for side, text in {side: text for text, side in first.items()}.items():
        later = [{"role": "assistant", "content": "Yes"}, user("And then?")]
        marked = user([{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}])
        assert served_by(other.chat("chat", messages=[user(text), *later], stream=True)) == side
        body = {"model": "chat", "max_tokens": 50, "system": "Be brief", "messages": [marked, *later]}
        assert served_by(other.request("POST", "/v1/messages", body)) == side
        turn = corral.request("POST", "/v1/responses", {"model": "chat", "input": text})
        for words in ("one", "two", "three"):
            assert served_by(turn) == side
            body = {"model": "chat", "input": words, "previous_response_id": turn.json()["id"]}
            turn = other.request("POST", "/v1/responses", body)
    keyed = (corral.chat("chat", {"X-SMG-Routing-Key": "k"}, messages=[user(text)]) for text in list(first)[:12])
    assert len(set(map(served_by, keyed))) == 1

    # A larger share takes conversations only from the other side.
    put_route(corral, "chat", {"v1": 50, "org/canary": 50})
    assert {(first[text], side) for text, side in sides().items()} == {("v1", "v1"), ("v1", "v2"), ("v2", "v2")}


def test_fallbacks_when_a_side_is_full_or_down_and_what_a_key_may_reach(start_corral, http_engine, team, in_background):
    corral = start_corral(*NO_PROBES, *NO_CHECKS)
    slots = {name: Slots(http_engine(models=[name]), 100) for name in ("own", "other", "small")}
    ids = {name: corral.add(one.engine.url, capacity=1) for name, one in slots.items()}
    put_route(corral, "chat", {"own": 1_000_000, "other": 0.001}, "missing", "small")
    anyone = team(corral, "anyone")

    def hold(name):
        slots[name].engine.gate.clear()
        answer = in_background(anyone.chat, model="chat")
        wait_for(lambda: slots[name].running)
        return answer

    # With its side and the fallback full, it waits for its side, although the other side has room.
    answers = [hold("own"), hold("small"), in_background(anyone.chat, model="chat")]
    wait_for(lambda: waiting(corral) == {"own": 1})
    slots["own"].engine.gate.set()
    assert [served_by(answers[index].result()) for index in (0, 2)] == ["own", "own"]

    # A side that fails is down, so the other side stands in while the fallback is full.
    slots["own"].engine.on_chat(answering(500))
    assert served_by(anyone.chat(model="chat", stream=True)) == "other"
    slots["small"].engine.gate.set()
    assert served_by(answers[1].result()) == served_by(anyone.chat(model="chat")) == "small"
    slots["own"].engine.on_chat(answering(400))
    assert anyone.chat(model="chat").status_code == 400
    slots["own"].engine.on_chat(answering(429))
    by_route = team(corral, "route", models=["chat"])
    assert (served_by(anyone.chat(model="chat")), by_route.chat(model="chat").status_code) == ("small", 429)

    corral.finish(corral.drain(ids["own"]))
    assert served_by(by_route.chat(model="chat")) == "other"
    assert error(by_route.chat(model="other"), 403)["code"] == "model_not_allowed"
    assert served_by(team(corral, "both", models=["chat", "small"]).chat(model="chat")) == "small"
    assert served_by(team(corral, "one", models=["other"]).chat(model="chat")) == "other"
    stranger = team(corral, "stranger", models=["unrelated"])
    assert error(stranger.chat(model="chat"), 403)["code"] == "model_not_allowed"
    assert corral.request("GET", "/v1/models", headers=stranger.headers).json()["data"] == []

    corral.finish(corral.drain(ids["other"]))
    assert "small" not in error(by_route.chat(model="chat"), 503)["message"]
    assert corral.request("GET", "/readiness?model=chat").ok
    draining = corral.drain(ids["small"])
    assert draining["warning"].endswith("of small, the route chat")
    corral.finish(draining)
    assert "The route chat cannot be served now" in error(anyone.chat(model="chat"), 503)["message"]
    assert "missing: it has no workers" in corral.ok("GET", "/readiness?model=chat", status=503)["reason"]


def test_bad_routes_are_refused_by_field_and_a_later_model_wins(start_corral, http_engine):
    corral, engine = start_corral(*FAST_PROBES), http_engine(models=["chat-v1"])
    corral.add(engine.url)
    corral.ok("PUT", "/models/chat-v1", {"aliases": ["stable"]})
    assert put_route(corral, "a", {"chat-v11": 1})["warning"].endswith("Did you mean 'chat-v1'?")
    for name, target in ("ba", "cb", "dc"):
        assert "warning" not in put_route(corral, name, {target: 1}, "stable")
    for path, body, field, words in [
        ("/routes/x", {"split": {}}, "split", "weight above 0"),
        ("/routes/x", {"split": {"a": 0}}, "split", "weight above 0"),
        ("/routes/x", {"split": {"a": 1, "b": -1}}, "split.b", "from 0 to"),
        ("/routes/x", {"fallback": ["a"]}, "split", "required"),
        ("/routes/x", {"split": {"x": 1}}, "split.x", "loops: x -> x"),
        ("/routes/a", {"split": {"stable": 1}, "fallback": ["c"]}, "fallback[0]", "loops: a -> c -> b -> a"),
        ("/routes/e", {"split": {"d": 1}}, "split.d", "deeper: e -> d -> c -> b -> a"),
        ("/routes/chat-v11", {"split": {"stable": 1}}, "name", "deeper: d -> c -> b -> a -> chat-v11"),
        ("/routes/chat-v1", {"split": {"stable": 1}}, "name", "hide the model chat-v1"),
        ("/routes/stable", {"split": {"chat-v1": 1}}, "name", "hide an alias of the model chat-v1"),
        ("/routes/" + "x" * 513, {"split": {"a": 1}}, "name", "512"),
        ("/models/chat-v1", {"aliases": ["a"]}, "aliases", "already names a route"),
    ]:
        found = error(corral.request("PUT", path, body), 400)
        assert (found["param"], words in found["message"]) == (field, True), found
    aliased = {"url": f"{engine.url}/shard1", "models": [{"id": "chat-v1", "aliases": ["a"]}]}
    assert error(corral.request("POST", "/workers", aliased), 400)["param"] == "models"

    text = """\
        routes:
          empty: {split: {chat-v1: 0}}
          typo: {split: {chat-v1: 1}, fallbacks: [a]}
          stable: {split: {chat-v1: 1}}
          round:
            split: {chat-v1: 1}
            fallback:
              - round
          heavy:
            split:
              chat-v1: 1e9
        models:
          later: {aliases: [a]}
    """
    lines = corral.apply(text, 400)["error"]["message"].splitlines()[1:]
    assert [line.partition(":")[0].strip() for line in lines] == [
        "line 2, routes.empty.split",
        "line 3, routes.typo.fallbacks",
        "line 4, routes.stable",
        "line 8, routes.round.fallback[0]",
        "line 11, routes.heavy.split.chat-v1",
        "line 13, models.later",
    ]

    worker_id = corral.add(http_engine(models=["d"]).url)
    assert (corral.chat("d").json()["model"], corral.get("/routes/d")["hidden_by"]) == ("d", "d")
    assert corral.model_names().count("d") == 1
    assert "The route d is hidden by a model" in corral.request("GET", "/ui").text
    assert corral.apply(json.dumps(corral.get("/fleet")), 200)["status"] == "unchanged"
    corral.finish(corral.drain(worker_id))
    assert served_by(corral.chat("d")) == "chat-v1"

    assert "The route d leads to 'c'" in corral.ok("DELETE", "/routes/c")["warning"]
    assert error(corral.request("DELETE", "/routes/c"), 404)["code"] == "route_not_found"
    assert [len(corral.events(f"route.{kind}")) for kind in ("configured", "removed")] == [4, 1]


def test_routes_in_a_fleet_file_and_on_the_command_line(corral, http_engine, tmp_path):
    engine, path = http_engine(models=["v1", "v2"]), tmp_path / "fleet.yaml"
    workers = f"pools: {{chat: {{workers: [{{url: '{engine.url}', capacity: 4}}]}}}}\n"
    first = workers + "routes: {chat: {split: {v1: 95, v2: 5}, fallback: [v22]}}"
    corral.finish(corral.apply(first, owner="a", wait=True))
    exported = corral.get("/fleet?owner=a")
    jsonschema.validate(exported, corral.get("/fleet/schema"))
    assert exported == yaml.safe_load(first) | {"models": {}}
    assert "routes" not in corral.get("/fleet?owner=b")
    assert corral.apply(json.dumps(exported), 200, owner="a")["status"] == "unchanged"

    version = corral.request("GET", "/fleet").headers["ETag"]
    edited = corral.cli("routes", "set", "chat", "v1=99.5", "v2=0.5", "--fallback", "v22")
    assert "a's fleet file" in edited.stderr
    assert corral.request("GET", "/fleet").headers["ETag"] != version
    path.write_text(first)
    planned = corral.cli("plan", path, "--owner", "a", "--markdown")
    assert planned.returncode == 2
    for words in ("Routes: 1 to change", "~ route chat\n    split.v1: 99.5 -> 95\n", "Did you mean 'v2'?"):
        assert words in planned.stdout

    second = workers + "routes: {spare: {split: {v2: 1}}}"
    diff = corral.apply(second, 200, owner="a", dry_run=True)["diff"]
    assert (diff["unlisted_settings"], diff["warning"]) == (["route chat"], None)
    corral.finish(applied := corral.apply(second, owner="a", prune=True))
    assert applied["diff"]["unserved"] == ["chat"]
    assert corral.get("/fleet/history")["applies"][0]["summary"] == "2 routes"
    corral.finish(corral.accept("POST", "/fleet/history/1/rollback?wait=true"))
    assert corral.get("/fleet?owner=a") == exported
    assert "chat   ready   v1=95, v2=5  v22" in corral.cli("routes").stdout

    theirs = "routes: {chat: {split: {nothing: 1}}}"
    assert "belongs to the owner a" in corral.apply(theirs, 400, owner="b")["error"]["message"]
    failed = corral.finish(corral.apply(theirs, owner="b", adopt=True, wait=True), "failed")
    assert "the route chat is not served" in failed["error"]
    assert corral.get("/routes/chat")["owner"] == "b"
    assert corral.cli("routes", "remove", "chat").returncode == 0
    assert corral.get("/routes") == {"routes": [], "total": 0}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (to("v1"), to("v2")),
        ({"models": {"v1": {"aliases": ["chat"]}}}, to("v2")),
        (to("v1"), {"models": {"v2": {"aliases": ["chat"]}}}),
    ],
    ids=["route", "alias to route", "route to alias"],
)
def test_moving_to_new_workers_and_pruning_the_old_loses_no_request(corral, http_engine, in_background, before, after):
    old, new = http_engine(models=["v1"]), http_engine(models=["v2"], started=False)
    corral.finish(corral.apply(fleet_file(old, **before), wait=True))
    with chatting(corral, in_background) as next_models:
        corral.apply(fleet_file(new, **after), prune=True)
        applied = corral.apply(fleet_file(new, **after), prune=True, wait=True)  # it takes the first one's place
        wait_for(lambda: "the requests for chat wait" in json.dumps(corral.job(applied)))
        assert next_models() == {"v1"}
        new.start()
        corral.finish(applied)
        assert next_models() == {"v2"}
    assert [worker["url"] for worker in corral.get("/workers")["workers"]] == [new.url]


def test_a_model_becomes_a_route_and_queued_requests_follow_the_route(corral, http_engine, in_background):
    old, new = http_engine(models=["chat"]), http_engine(models=["v2"], started=False)
    corral.finish(corral.apply(fleet_file(old), wait=True))
    renamed = {"url": old.url, "models": [{"id": "v1"}], "capacity": 1}
    with chatting(corral, in_background) as next_models:
        next_models()
        applied = corral.apply(fleet_file(renamed, new, **to("v1")), wait=True)
        wait_for(lambda: "v1" in corral.model_names())
        next_models()
    new.start()
    corral.finish(applied)

    wrong = http_engine(models=["v3"])
    refused = corral.finish(corral.apply(fleet_file(renamed, new, wrong, **to("v4"))), "failed")
    assert "would move to v4, which no worker serves" in refused["error"]

    wait_for(lambda: corral.get("/workers")["workers"][0]["capacity"] == 1 and not corral.get("/queues")["queues"])
    old.gate.clear()
    answers = [in_background(corral.chat, "chat") for _ in range(3)]
    wait_for(lambda: waiting(corral) == {"v1": 2})
    applied = corral.apply(fleet_file(new, **to("v2")), prune=True)
    wait_for(lambda: len(new.requests) == 2)
    old.gate.set()
    corral.finish(applied)
    assert sorted(served_by(answer.result()) for answer in answers) == ["v1", "v2", "v2"]


def test_routes_are_limited_in_number_and_offered_in_the_playground(corral):
    route = {"split": {"chat": 1}}
    routes = {f"route-{number}": route for number in range(501)}
    assert "at most 500 routes" in json.dumps(corral.apply(json.dumps({"routes": routes}), 400))
    del routes["route-500"]
    corral.finish(corral.apply(json.dumps({"routes": routes})))
    assert "at most 500 routes" in error(corral.request("PUT", "/routes/more", route), 400)["message"]
    assert '<option value="route-7">route-7 (not ready)<' in corral.request("GET", "/ui/playground").text
