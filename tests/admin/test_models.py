from urllib.parse import quote

import pytest

from tests.support.corral import MODEL, error
from tests.support.waiting import wait_for


def readiness(corral, query=""):
    response = corral.request("GET", f"/readiness{query}")
    assert response.status_code == (503 if "reason" in response.json() else 200)
    return response.json().get("reason")


def test_readiness_explains_itself(corral, http_engine):
    assert [corral.request("GET", path).text for path in ("/health", "/liveness")] == ["OK", "OK"]
    assert corral.request("HEAD", "/health").ok
    assert readiness(corral) == "no workers are registered"
    corral.post_worker(http_engine(started=False).url)
    wait_for(lambda: readiness(corral) == "no worker has finished registering")

    corral.add(http_engine("sglang", ["a"]).url, worker_type="prefill")
    corral.add(http_engine("sglang", ["b"]).url, worker_type="decode")
    assert "a: on sglang over http, it has no decode worker" in readiness(corral)
    error(corral.chat("a"), 503)
    assert corral.get("/models/a")["topology"].keys() == {"prefill"}

    corral.add(http_engine().url)
    assert corral.get("/readiness") == {"status": "ready", "healthy_workers": 3, "total_workers": 4}
    assert readiness(corral, f"?model={MODEL}") is None
    assert "no prefill worker" in readiness(corral, "?model=b")
    assert "no worker serves" in readiness(corral, "?model=c")


@pytest.mark.parametrize("name", ["org/model", "/weights/model", "./model"])
def test_policy_and_aliases_are_set_live_and_outlive_the_workers(corral, http_engine, name):
    engine, path = http_engine(models=[name]), f"/models/{quote(name, safe='')}"
    worker_id = corral.add(engine.url)
    assert corral.ok("PUT", path, {"policy": {"regular": "round_robin"}, "aliases": ["default"]}) == {
        "id": name,
        "ready": True,
        "reason": None,
        "aliases": ["default"],
        "policy": {"regular": "round_robin"},
        "topology": {"regular": {"ready": 1, "total": 1, "worker_ids": [worker_id]}},
        "max_image_tiles": None,
        "parameters": None,
        "checks": None,
        "first_token_timeout_secs": None,
        "tool_formats": [],
    }
    corral.finish(corral.accept("DELETE", f"/workers/{worker_id}"))
    assert corral.get(path)["reason"] == "it has no workers"
    corral.add(engine.url)
    assert corral.chat("default").json()["model"] == name

    assert corral.ok("PUT", "/models/default", {})["policy"] == {"regular": "cache_and_load"}
    error(corral.chat("default"), 404)


def test_bad_settings_are_refused(corral, http_engine):
    corral.add(http_engine(models=["a", "b"]).url)
    corral.ok("PUT", "/models/a", {"aliases": ["first"]})
    assert "least_load" in error(corral.request("PUT", "/models/b", {"policy": "best"}), 400)["message"]
    for taken in ("a", "first"):
        assert error(corral.request("PUT", "/models/b", {"aliases": [taken]}), 409)["code"] == "alias_taken"
    error(corral.request("PUT", "/models/c", {}), 404)
    assert [model["aliases"] for model in corral.get("/models")["models"]] == [["first"], []]
