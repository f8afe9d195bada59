import json
from contextlib import closing

import pytest

from tests.support.cluster import Cluster
from tests.support.corral import MODEL, bearer, error
from tests.support.waiting import wait_for


def test_a_key_is_shown_once_and_names_its_holder_in_the_audit_log(guarded, http_engine):
    made = guarded.make_key("deploy bot", "admin")
    assert made["key"] not in json.dumps([guarded.get("/keys"), guarded.get("/events")])
    guarded.headers = bearer(made["key"])
    worker_id = guarded.add(http_engine().url)
    guarded.finish(guarded.accept("PATCH", f"/workers/{worker_id}", {"priority": 3}))
    guarded.ok("PUT", f"/models/{MODEL}", {"aliases": ["default"]})
    guarded.finish(guarded.drain(worker_id))
    guarded.finish(guarded.accept("POST", f"/workers/{worker_id}/resume"))
    guarded.finish(guarded.accept("DELETE", f"/workers/{worker_id}"))
    guarded.ok("DELETE", f"/keys/{guarded.make_key('other', 'viewer')['id']}")
    assert sum(event["actor"] == "deploy bot" for event in guarded.get("/events")["events"]) == 8
    guarded.terminate()
    assert made["key"].encode() not in (guarded.data_dir / "corral.db").read_bytes()


def test_the_first_inference_key_closes_inference_and_revoking_it_does_not_open_it(corral, http_engine):
    corral.add(http_engine().url)
    assert corral.chat().ok
    made = corral.make_key("app", "inference")
    error(corral.chat(), 401)
    assert corral.chat(headers=bearer(made["key"])).ok
    assert corral.ok("DELETE", f"/keys/{made['id']}")["state"] == "revoked"
    assert "revoked" in error(corral.chat(headers=bearer(made["key"])), 401)["message"]
    error(corral.chat(), 401)


def test_a_limited_key_sees_and_uses_only_its_models(corral, http_engine):
    engine = http_engine(models=["small", "large"])
    corral.add(engine.url)
    corral.ok("PUT", "/models/small", {"aliases": ["cheap"]})
    corral.ok("PUT", "/models/large", {"aliases": ["best"]})
    corral.headers = bearer(corral.make_key("app", "inference", models=["small"])["key"])
    assert sorted(corral.model_names()) == ["cheap", "small"]
    assert corral.chat("small").ok and corral.chat("cheap").ok
    for name in ("large", "best", "unknown"):
        refusal = error(corral.chat(name), 403)
        assert refusal["code"] == "model_not_allowed"
        assert name == "large" or "large" not in refusal["message"]
    error(corral.request("GET", "/v1/models/large"), 403)
    assert len(engine.requests) == 2


def test_a_key_expires_and_frees_its_name(guarded):
    made = guarded.make_key("brief", "viewer", expires_in_secs=1)
    wait_for(lambda: not guarded.request("GET", "/workers", headers=bearer(made["key"])).ok)
    assert "expired" in error(guarded.request("GET", "/workers", headers=bearer(made["key"])), 401)["message"]
    guarded.make_key("brief", "viewer")
    assert [key["state"] for key in guarded.get("/keys")["keys"]] == ["expired", "active"]


def test_bad_keys_are_refused_by_field(corral):
    corral.make_key("taken", "viewer")
    for fields, status, param in [
        ({"name": "Taken"}, 409, "name"),
        ({"name": " "}, 400, "name"),
        ({"name": "two\nlines"}, 400, "name"),
        ({"name": "system"}, 400, "name"),
        ({"role": "root"}, 400, "role"),
        ({"models": ["m"]}, 400, "models"),
        ({"expires_at": "2001-01-01T00:00:00Z"}, 400, "expires_at"),
        ({"expires_in_secs": 0}, 400, "expires_in_secs"),
    ]:
        refusal = corral.request("POST", "/keys", {"name": "new", "role": "viewer"} | fields)
        assert error(refusal, status)["param"] == param
    assert corral.get("/keys")["total"] == 1


def test_the_last_admin_key_cannot_be_revoked(start_corral):
    corral = start_corral("--host", "0.0.0.0")
    corral.headers = bearer(corral.expect(r"Admin key.*: (\S+)")[1])
    (first,) = corral.get("/keys")["keys"]
    assert error(corral.request("DELETE", f"/keys/{first['id']}"), 409)["code"] == "last_admin_key"
    corral.make_key("second", "admin")
    corral.ok("DELETE", f"/keys/{first['id']}")
    error(corral.request("GET", "/workers"), 401)


@pytest.mark.parametrize("with_redis", [True, False])
def test_a_key_and_its_revocation_reach_every_router(tmp_path, postgres, redis, with_redis):
    with closing(
        Cluster(tmp_path, postgres.new_database(), redis.url if with_redis else None, runners=0, routers=2)
    ) as cluster:
        made = cluster.api.make_key("app", "inference")

        def statuses(headers):
            return {router.request("GET", "/v1/models", headers=headers).status_code for router in cluster.routers}

        wait_for(lambda: statuses({}) == {401})
        assert statuses(bearer(made["key"])) == {200}
        cluster.api.ok("DELETE", f"/keys/{made['id']}")
        wait_for(lambda: statuses(bearer(made["key"])) == {401})


def test_keys_from_the_shell(corral):
    made = corral.cli("keys", "create", "app", "--role", "Inference", "--model", "small", "--expires-in", "30d")
    assert "No worker serves small yet" in made.stderr
    assert corral.request("GET", "/v1/models", headers=bearer(made.stdout.strip())).ok
    assert corral.cli("keys").stdout.splitlines()[1].split()[1:5] == ["app", "inference", "small", "active"]
    assert "not a time" in corral.cli("keys", "create", "b", "--role", "admin", "--expires-in", "soon").stderr
    assert corral.cli("keys", "revoke", "nobody").returncode == 1
    assert corral.cli("keys", "revoke", "APP").returncode == 0
    assert corral.get("/keys")["keys"][0]["state"] == "revoked"
