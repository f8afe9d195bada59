"""CORS on a Corral that needs no key, where the guard against foreign origins matters. test_nginx has a browser."""

import pytest

from tests.support.corral import error
from tests.support.http_engine import answering

LISTED, OTHER = "https://chat.example.com", "https://chat.example.com.other.test"
ALLOW = "access-control-allow-origin"


@pytest.fixture(scope="module")
def corral(start_shared, shared_engine):
    corral = start_shared("--cors-allowed-origins", "http://localhost:5173", LISTED)
    corral.add(shared_engine.url)
    return corral


def preflight(corral, path, origin):
    asked = {"Access-Control-Request-Method": "DELETE", "Access-Control-Request-Headers": "authorization,x-new"}
    return corral.request("OPTIONS", path, headers={"Origin": origin, **asked})


def test_a_listed_origin_is_let_in(corral):
    response = preflight(corral, "/workers/1", LISTED)
    assert (response.status_code, response.headers[ALLOW]) == (204, LISTED)
    assert response.headers["access-control-allow-headers"] == "authorization,x-new"
    assert "DELETE" in response.headers["access-control-allow-methods"]
    origin = {"Origin": LISTED}
    for response in (corral.chat(headers=origin), corral.request("GET", "/workers", headers=origin)):
        assert (response.status_code, response.headers[ALLOW], response.headers["vary"]) == (200, LISTED, "Origin")
        assert "access-control-allow-credentials" not in response.headers


@pytest.mark.parametrize("origin", [OTHER, "null", "*", "http://chat.example.com", "http://localhost:5174"])
def test_any_other_origin_is_still_refused(corral, origin):
    for response in (
        preflight(corral, "/v1/chat/completions", origin),
        corral.chat(headers={"Origin": origin}),
        corral.request("POST", "/workers", {"url": "http://127.0.0.1:1"}, {"Origin": origin}),
    ):
        assert error(response, 403)["code"] == "foreign_origin"
        assert ALLOW not in response.headers


def test_a_listed_origin_gets_neither_a_foreign_host_nor_the_ui(corral):
    rebound = corral.request("GET", "/workers", headers={"Origin": LISTED, "Host": "chat.example.com"})
    assert error(rebound, 403)["code"] == "foreign_host"
    assert ALLOW not in preflight(corral, "/ui/keys", LISTED).headers
    page = corral.request("GET", "/ui", headers={"Origin": LISTED})
    assert page.status_code == 403 and ALLOW not in page.headers


def test_a_workers_own_cors_headers_are_dropped(corral, engine):
    engine.on_chat(answering(200, "{}", headers={"Access-Control-Allow-Origin": "*"}))
    assert corral.chat(headers={"Origin": LISTED}).headers[ALLOW] == LISTED
    assert ALLOW not in corral.chat().headers


def test_any_origin_still_needs_a_key(start_corral):
    corral, origin = start_corral("--cors-allowed-origins", "*"), {"Origin": OTHER}
    assert preflight(corral, "/v1/models", OTHER).headers[ALLOW] == "*"
    for path in ("/workers", "/v1/models"):
        assert "name the origin" in error(corral.request("GET", path, headers=origin), 403)["message"]
    key = corral.make_key("page", "inference")["key"]
    response = corral.request("GET", "/v1/models", headers=origin | {"X-Api-Key": key})
    assert (response.status_code, response.headers[ALLOW]) == (200, "*")
