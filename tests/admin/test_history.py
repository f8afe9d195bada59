import json
import uuid

from tests.support.corral import error, steps
from tests.support.waiting import wait_for


def test_jobs_show_their_steps_and_outlive_their_worker(corral, http_engine):
    engine = http_engine("vllm")
    first, second = corral.add(engine.url), corral.add(http_engine().url)
    corral.finish(corral.accept("DELETE", f"/workers/{first}"))

    def listed(query):
        page = corral.get(f"/jobs?{query}")
        return [(job["workflow"], job["worker_id"]) for job in page["jobs"]], page["total"]

    assert listed("limit=2") == ([("remove", first), ("register", second)], 3)
    assert listed("limit=2&offset=2") == ([("register", first)], 3)
    assert listed(f"worker_id={first}&workflow=register&state=succeeded") == ([("register", first)], 1)
    assert listed("state=failed") == ([], 0)

    registration = corral.get("/jobs?offset=2")["jobs"][0]
    step = steps(registration)["detect_backend"]
    assert (step["state"], step["attempts"], step["output"]) == ("succeeded", 1, {"runtime_type": "vllm"})
    assert step["started_at"] and step["finished_at"]
    definitions = {workflow["name"]: workflow["steps"] for workflow in corral.get("/workflows")["workflows"]}
    assert [step["name"] for step in definitions["register"]] == list(steps(registration))
    assert all(step["description"] for workflow in definitions.values() for step in workflow)

    for query, param in [("limit=0", "limit"), ("state=done", "state"), ("workflow=registr", "workflow")]:
        assert error(corral.request("GET", f"/jobs?{query}"), 400)["param"] == param
    assert error(corral.request("GET", f"/jobs/{uuid.uuid4()}"), 404)["code"] == "job_not_found"


def read_events(response, count):
    data = (line.removeprefix(b"data: ") for line in response.iter_lines(1) if line.startswith(b"data: "))
    return [json.loads(next(data)) for _ in range(count)]


def test_events_are_listed_and_streamed_and_a_stream_resumes(corral, http_engine):
    worker_id = corral.add(http_engine().url)
    with corral.request("GET", "/events/stream", stream=True) as live:
        assert live.headers["content-type"].startswith("text/event-stream")
        corral.drain(worker_id, reason="new driver")
        events = read_events(live, 3)
    assert [event["kind"] for event in events] == ["worker.draining", "worker.drained", "job.succeeded"]
    assert "new driver" in events[0]["message"]
    assert corral.get("/events?limit=3")["events"] == events[::-1]
    assert corral.get(f"/events?kind=worker.drained&worker_id={worker_id}")["events"] == [events[1]]
    with corral.request(
        "GET", "/events/stream", headers={"Last-Event-ID": str(events[0]["id"])}, stream=True
    ) as resumed:
        assert read_events(resumed, 2) == events[1:]


def test_old_history_is_pruned_and_the_fleet_is_not(start_corral, grpc_engine):
    corral = start_corral()
    corral.add(grpc_engine().url)
    corral.kill()
    corral = start_corral("--history-days", 1e-9)
    wait_for(lambda: corral.get("/jobs")["total"] == corral.get("/events")["total"] == 0)
    assert corral.chat().ok


def test_the_openapi_document_describes_bodies_and_errors(corral):
    document = corral.get("/schema")
    assert document == corral.get("/schema/openapi.json")
    assert {"/workers", "/jobs", "/models", "/workflows", "/events", "/readiness"} <= document["paths"].keys()
    add = document["paths"]["/workers"]["post"]
    body = add["requestBody"]["content"]["application/json"]["schema"]
    assert (body["required"], body["additionalProperties"]) == (["url"], False)
    assert "timeout_secs" in body["properties"]["health"]["properties"]
    assert add["responses"].keys() == {"202", "default"}
