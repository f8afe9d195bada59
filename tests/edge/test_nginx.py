"""Corral under a path prefix, behind the nginx configuration of docs/edge.md."""

import asyncio
import copy
import html
import json
import re
import threading
from contextlib import closing
from urllib.parse import urljoin, urlsplit

import anthropic
import openai
import pytest
import requests
from playwright.sync_api import expect, sync_playwright

from tests.edge.nginx import Nginx
from tests.support.browser import Tab, chromium
from tests.support.corral import ADMIN_KEY, HELLO, MODEL, bearer
from tests.support.http_engine import DONE, WORDS, answering, begin_stream, chunk
from tests.support.ports import HeldPort
from tests.support.processes import ROOT
from tests.support.visitor import Visitor

PREFIX = "/corral"
URL_ATTRIBUTE = re.compile(r'\b(href|src|action|data-live)="([^"#][^"]*)"')


@pytest.fixture(scope="module")
def ports(shared):
    return {name: shared.enter_context(closing(HeldPort())) for name in ("keeps", "strips", "listed", "unlisted")}


@pytest.fixture(scope="module")
def proxies(start_shared, shared, shared_engine, ports, ca, tmp_path_factory):
    """Corral, as seen through an nginx that keeps the prefix and through one that strips it."""
    keys = {"CORRAL_ADMIN_KEY": ADMIN_KEY, "CORRAL_API_KEY": "inference-secret"}
    corral = start_shared(
        "--root-path", PREFIX, "--cors-allowed-origins", f"http://{ports['listed'].authority}", env=keys
    )
    corral.headers = bearer(ADMIN_KEY)
    corral.add(shared_engine.url)
    documented = re.search(r"```nginx\n(.*?)```", (ROOT / "docs/edge.md").read_text(), re.S)[1]
    chain, key = ca.issue("127.0.0.1")
    documented = documented.replace("/etc/nginx/llm.pem", str(chain)).replace("/etc/nginx/llm.key", str(key))
    servers, proxies = "", {}
    for name, upstream in (("keeps", corral.url), ("strips", f"{corral.url}/")):
        listening = documented.replace("listen 443", f"listen {ports[name].authority} reuseport")
        servers += listening.replace("http://127.0.0.1:30000", upstream)
        proxies[name] = copy.copy(corral)
        proxies[name].url = f"https://{ports[name].authority}{PREFIX}"
    for name in ("listed", "unlisted"):
        servers += f"server {{ listen {ports[name].authority} reuseport; default_type text/html; return 200 Hi; }}"
    shared.callback(Nginx(tmp_path_factory.mktemp("nginx"), servers, ports["unlisted"].port).kill)
    return proxies


@pytest.fixture(params=["keeps", "strips"])
def corral(request, proxies):
    return proxies[request.param]


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright, chromium(playwright) as started:
        yield started


@pytest.fixture
def allow_word(engine):
    """The engine sends each word after the first only once this has been called."""
    allowed = threading.Semaphore(0)

    async def paced(request):
        response = await begin_stream(request)
        for word in WORDS:
            await response.write(chunk(word))
            assert await asyncio.to_thread(allowed.acquire, timeout=60)
        await response.write(chunk(finish_reason="stop") + DONE)
        return response

    engine.on_chat(paced)
    engine.routes["/v1/responses"] = answering(404)  # so that Corral translates it
    yield allowed.release
    allowed.release(len(WORDS))


def read_until(response, marker):
    received = b""
    while marker not in received:
        received += (piece := response.raw.read1())
        assert piece, received


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/chat/completions", {"messages": HELLO}),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 9}),
        ("/v1/responses", {"input": "Hello"}),
    ],
)
def test_streams_arrive_token_by_token(corral, allow_word, path, fields):
    with corral.request("POST", path, {"model": MODEL, "stream": True, **fields}, stream=True) as response:
        for word in WORDS:
            read_until(response, json.dumps(word).encode())
            allow_word()
        response.raw.read()


def test_events_arrive_as_they_happen(corral):
    with requests.get(f"{corral.url}/events/stream", headers=corral.headers, stream=True, timeout=20) as response:
        key = corral.make_key("watched", "viewer")
        read_until(response, b"key.created")
        corral.request("DELETE", f"/keys/{key['id']}")
        read_until(response, b"key.revoked")


def test_the_api_gives_the_proxys_paths(corral, engine, ca):
    assert f":{corral.port}{PREFIX}\n" in corral.output
    response = corral.request("POST", "/workers", {"url": f"{engine.url}/shard1"})
    added = response.json()
    assert added["location"] == response.headers["location"] == f"{PREFIX}/workers/{added['worker_id']}"
    assert requests.get(urljoin(corral.url, added["location"]), headers=corral.headers).ok
    removal = corral.accept("DELETE", f"/workers/{added['worker_id']}")
    assert removal["location"] == added["location"]
    corral.finish(removal)
    assert corral.get("/schema")["servers"] == [{"url": PREFIX}]
    assert corral.request("GET", "/health").text == "OK"
    assert requests.get(f"http://127.0.0.1:{corral.port}{PREFIX}health", headers=corral.headers).status_code == 404


def test_the_cli_works_through_the_proxy(proxies, engine, ca):
    assert (
        engine.url
        in proxies["strips"].cli("workers", env={"SSL_CERT_FILE": ca.path, "CORRAL_ADMIN_KEY": ADMIN_KEY}).stdout
    )


def test_no_url_of_the_ui_escapes_the_prefix(corral):
    visitor = Visitor(corral).sign_in(ADMIN_KEY)
    assert {(cookie.path, cookie.secure) for cookie in visitor.cookies} == {(f"{PREFIX}/ui", True)}
    corral.declare("pause", {"name": "pause", "wait": {"secs": 0}})
    # The first worker that the crawl meets may be a removed one, whose page has no link to a drain.
    live = f"/ui/workers/{corral.get('/workers')['workers'][0]['id']}"
    waiting, seen = ["/", "/ui/no-such-page", live], set()
    while waiting:
        response = visitor.get(path := waiting.pop())
        assert response.status_code == (
            404 if "no-such-page" in path or " was removed</h1>" in response.text else 200
        ), path
        assert response.url.startswith(f"{corral.url}/ui")
        for attribute, value in (
            URL_ATTRIBUTE.findall(response.text) if "html" in response.headers["content-type"] else ()
        ):
            assert value.startswith(f"{PREFIX}/ui") and value.count(PREFIX) == 1, (path, attribute, value)
            target = urlsplit(html.unescape(value).removeprefix(PREFIX))
            # One page of each kind will do.
            kind = re.sub(r"[\da-f-]{36}", "ID", target.path), "remove" in target.query
            if attribute in ("href", "src") and kind not in seen:
                seen.add(kind)
                waiting.append(target.geturl())
    assert {"/ui/workers/ID/drain", "/ui/jobs/ID", "/ui/model", "/ui/workflows/pause", "/ui/static/main.js"} <= dict(
        seen
    ).keys()
    for target, landing in [("/ui/jobs", "/ui/jobs"), ("/ui/../../other", "/ui"), ("/ui/%2e%2e\\%2e%2e/other", "/ui")]:
        assert visitor.post("/ui/sign-in", key=ADMIN_KEY, next=target).url == corral.url + landing


def test_no_template_or_script_writes_a_url_without_the_prefix():
    """The crawl cannot reach every state of every page."""
    for path in (ROOT / "web/templates").rglob("*.html"):
        assert not re.findall(r'\b(?:href|src|action)=(?!"#|"\{\{ root_path \}\}).*', path.read_text()), path
    for path in (ROOT / "web/static").iterdir():
        assert not re.findall(r"(?<!rootPath\})/ui\b.*", path.read_text()), path


def test_pages_stay_live_in_a_browser(proxies, browser, engine, allow_word):
    corral = proxies["keeps"]
    tab, requested = Tab(browser, corral.url, ignore_https_errors=True), []
    tab.page.on("request", lambda request: requested.append(request.url))
    tab.allow_error("401")
    tab.page.goto(f"{corral.url}/ui/workers")
    tab.fill("Admin or viewer key", ADMIN_KEY)
    tab.press("Sign in")
    tab.sees_heading("Workers")
    worker_id = corral.add(f"{engine.url}/shard2")
    tab.sees("/shard2")
    corral.finish(corral.accept("DELETE", f"/workers/{worker_id}"))
    expect(tab.main).not_to_contain_text("/shard2")

    tab.press("Light / dark")
    tab.follow("Playground")
    expect(tab.page.locator("html")).to_have_attribute("data-theme", "dark")
    tab.fill("Message", "Count")
    tab.press("Send")
    for count in range(len(WORDS)):
        tab.sees("".join(WORDS[: count + 1]))
        allow_word()
    tab.follow(engine.url)
    tab.sees_heading(engine.authority)
    tab.press("Sign out")
    tab.page.wait_for_url(f"{corral.url}/ui/sign-in")
    assert [url for url in requested if not url.startswith(f"{corral.url}/ui")] == tab.problems == []
    assert {cookie["path"] for cookie in tab.page.context.cookies()} == {f"{PREFIX}/ui"}


def test_a_page_of_a_listed_origin_can_call_the_apis(proxies, browser, ports, engine):
    def fetch(path, headers, method="GET", body=None):
        script = """([url, options]) => fetch(url, options).then(
            async (r) => ({status: r.status, headers: Object.fromEntries(r.headers), text: await r.text()}),
            () => "blocked")"""
        sent = {name: value for name, value in headers.items() if isinstance(value, str)}
        return page.evaluate(
            script, [url + path, {"method": method, "headers": sent, "body": body and json.dumps(body)}]
        )

    url, chat = proxies["strips"].url, {"model": MODEL, "messages": HELLO, "max_tokens": 9, "stream": True}
    page = Tab(browser, url, ignore_https_errors=True).page
    page.goto(f"http://{ports['listed'].authority}")
    for path, sdk in (("/v1/chat/completions", openai.OpenAI), ("/v1/messages", anthropic.Anthropic)):
        client = sdk(api_key=ADMIN_KEY)
        headers = client.default_headers | client.auth_headers | {"anthropic-dangerous-direct-browser-access": "true"}
        streamed = fetch(path, headers, "POST", chat)
        assert '" four"' in streamed["text"]
        assert {"x-request-id", "request-id", "x-smg-routed-worker-id"} <= streamed["headers"].keys()
    refused = fetch("/v1/chat/completions", bearer("wrong"), "POST", chat)
    assert (refused["status"], refused["headers"]["x-smg-error-code"]) == (401, "invalid_api_key")
    assert fetch("/workers/1", bearer(ADMIN_KEY), "DELETE")["status"] == 400
    assert fetch("/ui/keys", bearer(ADMIN_KEY)) == "blocked"
    page.goto(f"http://{ports['unlisted'].authority}")
    assert fetch("/workers", bearer(ADMIN_KEY)) == fetch("/health", {}) == "blocked"
