from tests.support.corral import content, error, steps
from tests.support.traffic import traffic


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
    assert "it wants an api_key" in corral.finish(accepted, "failed")["error"]
    wrong = corral.finish(corral.accept("PATCH", accepted["location"], {"api_key": "wrong-key"}), "failed")
    assert "its api_key was refused" in wrong["error"]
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
