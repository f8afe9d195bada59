import json

import pytest

from tests.support.corral import FAST_PROBES, NO_PROBES, content, error, steps
from tests.support.traffic import traffic
from tests.support.waiting import wait_for


def test_changes_under_traffic_fail_no_request(corral, any_engine):
    engine = any_engine()
    path = f"/workers/{corral.add(engine.url, labels={'zone': 'a'}, cost=2)}"
    changes = [
        (
            "PATCH",
            {"priority": 7, "labels": {"rack": "1"}},
            {"priority": 7, "labels": {"zone": "a", "rack": "1"}},
        ),
        ("PATCH", {"api_key": "new"}, {"has_api_key": True, "cost": 2}),
        (
            "PUT",
            {"url": engine.url + "/", "priority": 9},
            {"priority": 9, "labels": {}, "has_api_key": False},
        ),
    ]
    with traffic(corral, engine.answer) as more_requests:
        for method, change, expected in changes:
            corral.finish(corral.accept(method, path, change))
            assert (expected | {"status": "ready"}).items() <= corral.get(path).items()
            more_requests()


def test_a_stream_outlives_a_change_of_key(corral, any_engine):
    engine = any_engine()
    worker_id = corral.add(engine.url)
    engine.gate.clear()
    stream = corral.open_stream()
    corral.finish(corral.accept("PATCH", f"/workers/{worker_id}", {"api_key": "new"}))
    engine.gate.set()
    assert stream.finish().text == engine.answer


def test_a_missing_or_wrong_key_is_explained_and_a_patch_mends_it(corral, any_engine):
    engine = any_engine(api_key="right-key")
    accepted = corral.post_worker(engine.url)
    assert corral.finish(accepted, "failed")["error_code"] == "api_key_refused"
    wrong = corral.finish(corral.accept("PATCH", accepted["location"], {"api_key": "wrong-key"}), "failed")
    assert wrong["error_code"] == "api_key_refused"
    assert "wrong-key" not in str(wrong)
    corral.finish(corral.accept("PATCH", accepted["location"], {"api_key": "right-key"}))
    assert content(corral.chat()) == engine.answer


def test_a_label_can_be_set_on_a_pending_worker_without_disturbing_it(corral, http_engine):
    engine = http_engine(started=False)
    registration = corral.post_worker(engine.url)
    update = corral.finish(corral.accept("PATCH", registration["location"], {"labels": {"a": "b"}}))
    assert steps(update)["detect_connection"]["state"] == "skipped"
    engine.start()
    corral.finish(registration)
    assert corral.get(registration["location"])["labels"] == {"a": "b"}


def test_an_update_does_not_undo_a_drain(corral, http_engine):
    engine = http_engine()
    worker_id = corral.add(engine.url)
    engine.gate.clear()
    stream = corral.open_stream()
    drain = corral.drain(worker_id)
    corral.finish(corral.accept("PUT", f"/workers/{worker_id}", {"url": engine.url, "priority": 1}))
    assert corral.worker(worker_id)["status"] == "draining"
    engine.gate.set()
    stream.finish()
    corral.finish(drain)


def test_the_url_cannot_change(corral, http_engine):
    worker_id = corral.add(http_engine().url)
    assert error(corral.request("PUT", f"/workers/{worker_id}", {"url": http_engine().url}), 400)["param"] == "url"


@pytest.mark.parametrize("manner", ["PATCH", "PUT", "a file"])
def test_a_wrong_key_never_takes_effect(start_corral, any_engine, manner):
    corral, engine = start_corral(env={"RIGHT": "key", "TYPO": "typo"}), any_engine(api_key="key")
    right = {"pools": {"chat": {"workers": [{"url": engine.url, "api_key_env": "RIGHT"}]}}}
    corral.finish(corral.accept("PUT", "/fleet", right))
    path = f"/workers/{corral.get('/workers')['workers'][0]['id']}"
    call = {
        "PATCH": ("PATCH", path, {"api_key": "typo"}),
        "PUT": ("PUT", path, {"url": engine.url, "pool": "chat"}),
        "a file": ("PUT", "/fleet", json.loads(json.dumps(right).replace("RIGHT", "TYPO"))),
    }[manner]
    with traffic(corral, engine.answer) as more_requests:
        for _ in range(2):
            corral.finish(corral.accept(*call), "failed")
            more_requests()
    assert "api_key" in corral.get(path)["last_error"]
    assert corral.ok("PUT", "/fleet", right)["status"] == "unchanged"
    corral.finish(corral.accept("POST", f"{path}/drain"))
    corral.finish(corral.accept("POST", f"{path}/resume"))
    assert content(corral.chat()) == engine.answer


def test_a_wrong_role_never_takes_effect(corral, grpc_engine):
    for role in ("prefill", "decode"):
        engine = grpc_engine()
        engine.role, engine.launch = role, {"disaggregation_mode": role}
        worker_id = corral.add(engine.url, worker_type=role)
    with traffic(corral, engine.answer) as more_requests:
        change = {"url": engine.url, "worker_type": "prefill", "priority": 7}
        corral.finish(corral.accept("PUT", f"/workers/{worker_id}", change), "failed")
        more_requests()
    corral.wait_worker(worker_id, worker_type="decode", priority=7)


@pytest.mark.parametrize("how", ["a retry", "the prober"])
def test_a_key_that_came_before_its_engine_takes_effect_later(start_corral, any_engine, how):
    corral, engine = start_corral(*(NO_PROBES if how == "a retry" else FAST_PROBES)), any_engine(api_key="old")
    worker_id = corral.add(engine.url, api_key="old")
    job = corral.finish(corral.accept("PATCH", f"/workers/{worker_id}", {"api_key": "new"}), "failed")
    engine.api_key = "new"
    if how == "a retry":
        corral.accept("POST", f"/jobs/{job['id']}/retry")
    wait_for(lambda: corral.job(job)["state"] == "succeeded")
    assert content(corral.chat()) == engine.answer


@pytest.mark.parametrize("command", ["an update", "a drain", "a resume"])
def test_a_later_command_does_not_lose_a_key_that_awaits_its_probe(corral, http_engine, command):
    engine = http_engine(api_key="old")
    path = f"/workers/{corral.add(engine.url, api_key='old')}"
    engine.stop()
    last = corral.accept("PATCH", path, {"api_key": "new"})
    if command == "an update":
        corral.finish(corral.accept("PATCH", path, {"priority": 1}))
    else:
        if command == "a drain":
            corral.finish(corral.accept("POST", f"{path}/drain"))
        last = corral.accept("POST", f"{path}/resume")
    engine.api_key = "new"
    engine.start()
    corral.finish(last)
    assert content(corral.chat()) == engine.answer


def test_a_file_can_take_back_a_change_that_awaits_its_probe(corral, http_engine):
    engine = http_engine()
    right, wrong = (
        {"pools": {"chat": {"workers": [f"{scheme}://{engine.authority}"]}}} for scheme in ("http", "https")
    )
    corral.finish(corral.accept("PUT", "/fleet", right))
    corral.accept("PUT", "/fleet", wrong)
    assert corral.ok("PUT", "/fleet", wrong)["status"] == "unchanged"
    assert content(corral.chat()) == engine.answer
    corral.finish(corral.accept("PUT", "/fleet", right))
    assert corral.get("/fleet")["pools"] == right["pools"]


def test_a_drain_does_not_put_an_unprobed_scheme_in_force(corral, http_engine):
    engine = http_engine()
    path = f"/workers/{corral.add(engine.url)}"
    change = corral.accept("PUT", path, {"url": f"grpc://{engine.authority}"})
    for verb in ("drain", "resume"):
        corral.finish(corral.accept("POST", f"{path}/{verb}"))
    corral.finish(change, "cancelled")
    assert content(corral.chat()) == engine.answer
