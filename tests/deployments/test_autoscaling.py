"""The autoscaler, from the routers' reports to running replicas."""

from tests.support.corral import MODEL, content, error, routed_to
from tests.support.deployments import ALLOW_COMMANDS, chatting, deploy, is_alive, pids, put, scripted, wait_deployment
from tests.support.waiting import wait_for

TO_ZERO = {"min": 0, "max": 2, "idle_secs": 1}


def test_it_goes_to_nothing_when_idle_and_answers_the_next_request(start_corral, http_engine):
    corral = start_corral(*ALLOW_COMMANDS)
    first = deploy(corral, scripted(replicas=TO_ZERO))
    wait_deployment(corral, status="idle", wanted=0, replicas=[], reason=None)
    assert not any(map(is_alive, pids(first)))

    corral.kill()
    corral = start_corral(*ALLOW_COMMANDS)
    assert corral.model_names() == [MODEL, "chat"]
    assert corral.request("GET", "/readiness").ok
    assert corral.get("/deployments/chat")["wanted"] == 0
    assert content(corral.chat("chat")) == "one"
    down, up = (event["message"] for event in corral.events("deployment.autoscaled")[:2])
    assert down == "chat goes from 1 to 0 replica(s): it has had no request for 1 s"
    assert up == "chat goes from 0 to 1 replica(s): a request has come; 1 wait in routers"

    # A route's fallback answers while a replica starts, and a route with none waits.
    corral.add(http_engine(models=["small"]).url)
    corral.ok("PUT", "/routes/front", {"split": {"chat": 1}, "fallback": ["small"]})
    corral.ok("PUT", "/routes/alone", {"split": {"chat": 1}})
    wait_deployment(corral, status="idle")
    assert corral.chat("front").headers["x-corral-model"] == "small"
    wait_for(lambda: corral.chat("front").headers["x-corral-model"] == MODEL)
    wait_deployment(corral, status="idle")
    assert content(corral.chat("alone")) == "one"


def test_the_wait_for_a_start_is_bounded(start_corral, tmp_path):
    corral, go = start_corral(*ALLOW_COMMANDS, "--queue-timeout-secs", 2), tmp_path / "go"
    put(corral, scripted("--start-after", go, model=MODEL, replicas=TO_ZERO))
    assert "has finished starting" in error(corral.chat(), 429)["message"]
    # It has been starting for longer than idle_secs.
    go.touch()
    assert wait_deployment(corral, status="idle")["revisions"][0]["outcome"] == "succeeded"
    assert len(corral.events("replica.started")) == 1

    corral.finish(corral.accept("POST", "/deployments/chat/scale", {"replicas": 0}))
    assert "has 0 replicas" in error(corral.chat(), 503)["message"]


def test_a_queue_brings_more_replicas(corral):
    deploy(corral, scripted("--secs", 0.2, "--slots", 1, capacity=1, replicas={"max": 3, "idle_secs": 2}))
    with chatting(corral, clients=12) as answers:
        wait_deployment(corral, wanted=3, ready=3)
    assert answers.keys() == {"one"}
    assert (
        "requests are open on average, and a replica runs 1 at once"
        in corral.events("deployment.autoscaled")[0]["message"]
    )
    wait_deployment(corral, status="ready", wanted=1)
    assert corral.get("/deployments/chat/load")["load"][0]["role"] == "regular"


def test_the_replica_whose_cache_is_worth_least_goes_first(start_corral):
    corral, router = start_corral(*ALLOW_COMMANDS, "--only", "api,jobs"), start_corral("--only", "router")
    replicas = deploy(corral, scripted(replicas=3))["replicas"]
    wait_for(lambda: router.request("GET", "/readiness").json()["healthy_workers"] == 3)

    def chat(text):
        return routed_to(router.chat(messages=[{"role": "user", "content": text * 500}]))

    # Of equals the oldest stays, so the conversation must go to another.
    text = next(text for text in ("One. ", "Two. ", "Three. ") if replicas[0]["url"] not in chat(text))
    (warm,) = {chat(text) for _ in range(3)}
    wait_for(lambda: any(worker["requests_total"] >= 4 for worker in corral.get("/workers")["workers"]))
    corral.finish(corral.accept("POST", "/deployments/chat/scale", {"replicas": 1}))
    assert [f"http://{one['url']}" for one in corral.get("/deployments/chat")["replicas"]] == [warm]
