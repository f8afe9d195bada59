import re
import uuid
from concurrent.futures import ThreadPoolExecutor

from tests.support.corral import MODEL, error
from tests.support.waiting import wait_for


def test_adding_and_listing(corral, http_engine):
    engine = http_engine("vllm")
    response = corral.request("POST", "/workers", {"url": engine.url, "labels": {"zone": "b"}})
    accepted = response.json()
    assert (response.status_code, accepted["status"], accepted["url"]) == (202, "accepted", engine.url)
    assert response.headers["location"] == accepted["location"] == f"/workers/{accepted['worker_id']}"
    corral.finish(accepted)
    corral.add(http_engine(models=["other"]).url, worker_type="prefill", bootstrap_port=8998)

    listing = corral.get("/workers")
    assert listing["stats"] == {"regular_count": 1, "encode_count": 0, "prefill_count": 1, "decode_count": 0}
    assert {
        "id": accepted["worker_id"],
        "model_id": MODEL,
        "models": [{"id": MODEL, "context_length": 4096}],
        "is_healthy": True,
        "connection_mode": "http",
        "runtime_type": "vllm",
        "labels": {"zone": "b"},
        "priority": 50,
        "cost": 1.0,
    }.items() <= listing["workers"][0].items()
    totals = [
        corral.get(f"/workers?{query}")["total"]
        for query in ("model=other", "model=no", "status=ready", "status=failed")
    ]
    assert totals == [1, 0, 2, 0]


def test_another_spelling_of_a_url_is_a_duplicate(corral, http_engine):
    port = http_engine().port
    first = corral.post_worker(f"http://localhost:{port}")["worker_id"]
    for url in [
        f"http://localhost:{port}/",
        f"HTTP://LocalHost:{port}",
        f"localhost:{port}",
        f"grpc://localhost:{port}",
    ]:
        assert first in error(corral.request("POST", "/workers", {"url": url}), 409)["message"]


def test_of_simultaneous_adds_one_wins(corral, http_engine):
    body = {"url": http_engine().url}
    with ThreadPoolExecutor(8) as pool:
        statuses = pool.map(lambda _: corral.request("POST", "/workers", body).status_code, range(8))
    assert sorted(statuses) == [202] + [409] * 7


def test_bad_input_names_its_cause_and_changes_nothing(corral, http_engine):
    url = http_engine().url
    path, unknown = f"/workers/{corral.add(url)}", f"/workers/{uuid.uuid4()}"
    before = [corral.get(listing) for listing in ("/workers", "/jobs", "/events")]
    for method, target, body, status, words in [
        (
            "POST",
            "/workers",
            {"url": url, "worker_typ": "prefill"},
            400,
            "'worker_typ'. Did you mean 'worker_type'",
        ),
        ("POST", "/workers", {"url": url, "http_pool": {}}, 400, "http_pool"),
        ("POST", "/workers", {"url": "ipc:///run/engine"}, 400, "'ipc'"),
        ("POST", "/workers", {}, 400, "'url' is required"),
        ("POST", "/workers", {"url": url}, 409, "already registered"),
        ("POST", "/workers", {"url": "x" * 2_000_000}, 413, "Large"),
        ("PATCH", path, {"url": url}, 400, "Unknown field 'url'"),
        ("PATCH", path, {"priority": 1, "labels": {"policy": "best"}}, 400, "not one of cache_and_load"),
        ("POST", f"{path}/drain", {"timeout": 5}, 400, "Did you mean 'timeout_secs'"),
        ("POST", f"{path}/drain", {"timeout_secs": -1}, 400, "timeout_secs"),
        ("DELETE", f"{path}?force=maybe", None, 400, "force"),
        ("DELETE", f"{path}?timeout_secs=-1", None, 400, "timeout_secs"),
        ("DELETE", f"{path}?forse=true", None, 400, "Did you mean 'force'"),
        ("GET", "/workers?status=asleep", None, 400, "status"),
        ("POST", f"{path}/resume", {"force": True}, 400, "Unknown field 'force'"),
        ("PUT", path, {"url": url, "models": [{"id": "a\n"}]}, 400, "models[0].id"),
        ("GET", "/jobs?worker_id=seven", None, 400, "UUID"),
        ("GET", "/schema/swagger", None, 404, "No such route"),
        ("GET", "/workers/seven", None, 400, "UUID"),
        ("GET", unknown, None, 404, "No worker"),
        ("DELETE", unknown, None, 404, "No worker"),
        ("POST", f"{unknown}/resume", None, 404, "No worker"),
        ("DELETE", "/workers", None, 405, "Not Allowed"),
        ("GET", "/wrokers", None, 404, "No such route"),
    ]:
        assert words in error(corral.request(method, target, body), status)["message"], (method, target)
    assert error(corral.request("POST", "/workers", data="{"), 400)["code"] == "invalid_json"
    assert [corral.get(listing) for listing in ("/workers", "/jobs", "/events")] == before


def test_errors_and_failed_jobs_have_codes(corral, http_engine):
    url = http_engine().url
    accepted = corral.post_worker(url)
    corral.finish(accepted)
    path, job = accepted["location"], f"/jobs/{accepted['job_id']}"
    for method, target, body, status, code in [
        ("POST", "/workers", {"url": url}, 409, "worker_already_exists"),
        ("POST", "/workers", {"url": url, "bootstrap_port": 1}, 400, "bad_request"),
        ("PUT", path, {"url": http_engine().url}, 400, "bad_request"),
        ("GET", "/workers/seven", None, 400, "bad_request"),
        ("GET", f"/workers/{uuid.uuid4()}", None, 404, "worker_not_found"),
        ("GET", "/jobs?workflow=polish", None, 400, "bad_request"),
        ("POST", f"{job}/cancel", None, 409, "job_finished"),
        ("POST", f"{job}/retry", None, 409, "job_not_retryable"),
        ("POST", "/maintenance", {"action": "drain"}, 400, "bad_request"),
        ("POST", "/maintenance", {"action": "drain", "pool": "none"}, 400, "no_workers_selected"),
    ]:
        assert error(corral.request(method, target, body), status)["code"] == code, (method, target)

    refused = corral.post_worker(http_engine(api_key="secret").url)
    wait_for(lambda: corral.job(refused)["state"] == "failed")
    failed = corral.job(refused)
    assert [step["code"] for step in failed["steps"] if step["error"]] == [failed["error_code"]] == ["api_key_refused"]


def test_a_conflict_gives_the_workers_id_to_new_and_released_workers(corral, http_engine):
    url = http_engine().url
    worker_id = corral.add(url)
    conflict = corral.request("POST", "/workers", {"url": url})
    assert conflict.json()["worker_id"] == worker_id
    # The pattern that the first release's workers search the message with.
    assert re.search(r"\(id ([0-9a-f-]{36})\b", error(conflict, 409)["message"])[1] == worker_id
