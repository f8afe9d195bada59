import re

import pytest

from corral.admin.ui.pages import ROUTES
from corral.domain.access import Access
from corral.domain.errors import InvalidRequest
from corral.domain.keys import hash_secret
from corral.domain.snapshot import Snapshot
from corral.gateway.apis import APIS
from tests.support.corral import ADMIN_KEY, bearer, error
from tests.support.visitor import Visitor

HEALTH = ("/health", "/liveness", "/readiness")
INFERENCE = [
    *(("POST", path) for path in (*APIS, "/v1/rerank")),
    ("GET", "/v1/models"),
    ("GET", "/v1/models/x"),
]
SIGNING = ("/ui/sign-in", "/ui/sign-out")
# Read with GET, and still not for viewers.
ADMINS_ONLY = (
    "/deployments/x/replicas/x/log",
    "/ui/deployments/x/replicas/x",
    "/ui/deployments/x/edit",
    "/ui/deployments/x/remove",
    "/keys",
    "/keys/x",
    "/ui/keys",
    "/ui/keys/x",
    "/ui/playground",
    "/ui/workers/add",
)


def ui_routes():
    for handler in ROUTES:
        for path in handler.paths:
            yield from ((method, "/ui" + re.sub(r"\{.*?\}", "x", path)) for method in handler.http_methods)


def status_of(corral, method, path, headers):
    with corral.request(method, path, headers=headers, stream=True, allow_redirects=False) as response:
        return response.status_code


def every_route(corral):
    for path, operations in corral.get("/schema")["paths"].items():
        of_admin = [method for method, operation in operations.items() if operation["tags"] != ["inference"]]
        yield from ((method.upper(), re.sub(r"\{.*?\}", "x", path)) for method in of_admin)
    yield "GET", "/schema"


def test_with_no_key_a_foreign_host_or_origin_is_refused(corral):
    for method, path in [*every_route(corral), ("POST", "/v1/chat/completions"), ("GET", "/v1/models")]:
        assert error(corral.request(method, path, headers={"Host": "evil.example"}), 403)["code"] == "foreign_host"
        assert (
            error(corral.request(method, path, headers={"Origin": "http://evil.example"}), 403)["code"]
            == "foreign_origin"
        )
    for method, path in ui_routes():
        for foreign in ({"Host": "evil.example"}, {"Origin": "http://evil.example"}):
            assert status_of(corral, method, path, foreign) == 403, path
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
        Access(True, {}, False, Snapshot).admit("change", None, headers)
    assert refusal.value.status == 403


def test_the_admin_key_guards_every_route_but_health(start_corral, http_engine):
    corral = start_corral(env={"CORRAL_ADMIN_KEY": "secret"})
    corral.headers = bearer("secret")
    routes = list(every_route(corral))
    corral.add(http_engine().url)
    assert corral.get("/events?kind=worker.added")["events"][0]["actor"] == "CORRAL_ADMIN_KEY"
    assert corral.request("GET", "/workers", headers={"Host": "corral.example"}).ok

    for corral.headers in ({}, bearer("wrong")):
        for method, path in routes:
            assert corral.request(method, path).status_code == (200 if path in HEALTH else 401), path
    assert corral.chat().ok, "on loopback, inference stays open until it has a key of its own"
    error(corral.chat(headers={"Origin": "http://evil.example"}), 403)


def test_every_route_refuses_exactly_those_whom_it_should(guarded):
    keys = {role: guarded.make_key(role, role)["key"] for role in ("admin", "viewer", "inference")}
    revoked = guarded.make_key("gone", "admin")
    guarded.ok("DELETE", f"/keys/{revoked['id']}")
    keys |= {"revoked": revoked["key"], "wrong": "wrong", "setting": ADMIN_KEY}
    routes = [*every_route(guarded), *INFERENCE, *(route for route in ui_routes() if route[1] not in SIGNING)]
    assert {("DELETE", "/keys/x"), ("POST", "/ui/fleet"), ("GET", "/events/stream")} <= set(routes)
    guarded.headers = {}
    for method, path in routes:
        if (method, path) in INFERENCE:
            admitted = {"admin", "setting", "inference"}
        else:
            only_reads = (method == "GET" and path not in ADMINS_ONLY) or path == "/fleet/plan"
            admitted = {"admin", "setting", *(["viewer"] if only_reads else [])}
        for holder, headers in [("nobody", {}), *((holder, bearer(key)) for holder, key in keys.items())]:
            status = status_of(guarded, method, path, headers)
            if path in HEALTH or holder in admitted:
                assert status not in (401, 403, 500), (method, path, holder)
            else:
                assert status == (403 if holder in ("viewer", "inference") else 401), (method, path, holder)


def test_a_session_has_its_keys_role_in_the_ui_and_none_outside(guarded):
    viewer = Visitor(guarded).sign_in(guarded.make_key("oncall", "viewer")["key"])
    admin = Visitor(guarded).sign_in(ADMIN_KEY)
    for method, path in ui_routes():
        if method == "POST" and path not in SIGNING:
            assert viewer.post(path).status_code == 403, path
        elif method == "GET":
            assert (viewer.get(path).status_code == 403) == (path in ADMINS_ONLY), path
    cookie = {"Cookie": "; ".join(f"{name}={value}" for name, value in admin.cookies.items())}
    routes, guarded.headers = list(every_route(guarded)), {}
    assert status_of(guarded, "GET", "/ui/keys", cookie) == 200
    for method, path in routes:
        assert path in HEALTH or status_of(guarded, method, path, cookie) == 401, path


def test_every_form_needs_its_own_csrf_token(guarded):
    admin, other = Visitor(guarded).sign_in(ADMIN_KEY), Visitor(guarded).sign_in(ADMIN_KEY)
    for path in (path for method, path in ui_routes() if method == "POST"):
        for token in ("", other.csrf, "é"):
            refusal = admin.post(path, csrf=token)
            assert refusal.status_code == 403 and "out of date" in refusal.text, path


def test_an_inference_key_is_good_for_inference_only(start_corral, http_engine):
    corral = start_corral("--api-key", "client", "--admin-key", "boss")
    corral.headers = bearer("boss")
    corral.add(http_engine().url)
    corral.headers = {}
    assert error(corral.chat(), 401)["code"] == "invalid_api_key"
    assert corral.chat(headers=bearer("client")).ok and corral.chat(headers=bearer("boss")).ok
    error(corral.request("GET", "/workers", headers=bearer("client")), 403)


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
    assert key.encode() not in stored and hash_secret(key).encode() in stored

    corral = start_corral("--host", "0.0.0.0", "--allow-anonymous-inference")
    assert "Admin key" not in corral.output
    assert [corral.request("GET", path).status_code for path in ("/workers", "/v1/models")] == [401, 200]
    assert corral.request("GET", "/workers", headers=bearer(key)).ok

    replaced = start_corral("--host", "0.0.0.0", "--admin-key", "chosen")
    assert [replaced.request("GET", "/workers", headers=bearer(k)).status_code for k in (key, "chosen")] == [
        401,
        200,
    ]
