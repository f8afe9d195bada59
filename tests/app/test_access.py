import re

import pytest

from corral.app.access import Access, hash_key
from corral.domain.errors import InvalidRequest
from tests.support.corral import error

HEALTH = ("/health", "/liveness", "/readiness")


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def every_route(corral):
    for path, operations in corral.get("/schema")["paths"].items():
        yield from ((method.upper(), re.sub(r"\{.*?\}", "x", path)) for method in operations)
    yield "GET", "/schema"


def test_with_no_key_a_foreign_host_or_origin_is_refused(corral):
    for method, path in [*every_route(corral), ("POST", "/v1/chat/completions"), ("GET", "/v1/models")]:
        assert error(corral.request(method, path, headers={"Host": "evil.example"}), 403)["code"] == "foreign_host"
        assert (
            error(corral.request(method, path, headers={"Origin": "http://evil.example"}), 403)["code"]
            == "foreign_origin"
        )
    own = {"Host": f"localhost:{corral.port}", "Origin": corral.url}
    assert corral.request("GET", "/workers", headers=own).ok


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "127.0.0.1.evil.example:30000"},
        {"host": "evil.example@localhost:30000"},
        {"host": "["},
        {"host": "localhost:30000", "origin": "null"},
        {"host": "localhost:30000", "origin": "http://localhost:8080"},
    ],
)
def test_names_that_only_look_local_are_foreign(headers):
    with pytest.raises(InvalidRequest) as refusal:
        Access(True, None, None, False).admit("admin", headers)
    assert refusal.value.status == 403


def test_the_admin_key_guards_every_route_but_health(start_corral, http_engine):
    corral = start_corral(env={"CORRAL_ADMIN_KEY": "secret"})
    corral.headers = bearer("secret")
    routes = list(every_route(corral))
    corral.add(http_engine().url)
    assert corral.get("/events?kind=worker.added")["events"][0]["actor"] == "admin"
    assert corral.request("GET", "/workers", headers={"Host": "corral.example"}).ok

    for corral.headers in ({}, bearer("wrong")):
        for method, path in routes:
            assert corral.request(method, path).status_code == (200 if path in HEALTH else 401), path
    assert corral.chat().ok, "on loopback, inference stays open until it has a key of its own"
    error(corral.chat(headers={"Origin": "http://evil.example"}), 403)


def test_an_inference_key_is_good_for_inference_only(start_corral, http_engine):
    corral = start_corral("--api-key", "client", "--admin-key", "boss")
    corral.headers = bearer("boss")
    corral.add(http_engine().url)
    corral.headers = {}
    assert error(corral.chat(), 401)["code"] == "invalid_api_key"
    assert corral.chat(headers=bearer("client")).ok and corral.chat(headers=bearer("boss")).ok
    error(corral.request("GET", "/workers", headers=bearer("client")), 401)


def test_off_loopback_a_key_is_made_shown_once_and_stored_hashed(start_corral):
    corral = start_corral("--host", "0.0.0.0")
    key = corral.expect(r"Admin key.*: (\S+)")[1]
    assert [corral.request("GET", path).status_code for path in ("/workers", "/v1/models", "/health")] == [
        401,
        401,
        200,
    ]
    assert corral.request("GET", "/v1/models", headers=bearer(key)).ok
    corral.terminate()
    stored = (corral.data_dir / "corral.db").read_bytes()
    assert key.encode() not in stored and hash_key(key).encode() in stored

    corral = start_corral("--host", "0.0.0.0", "--allow-anonymous-inference")
    assert "Admin key" not in corral.output
    assert [corral.request("GET", path).status_code for path in ("/workers", "/v1/models")] == [401, 200]
    assert corral.request("GET", "/workers", headers=bearer(key)).ok

    replaced = start_corral("--host", "0.0.0.0", "--admin-key", "chosen")
    assert [replaced.request("GET", "/workers", headers=bearer(k)).status_code for k in (key, "chosen")] == [
        401,
        200,
    ]
