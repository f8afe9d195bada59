"""TLS on Corral's own port."""

import json
import os
import resource
import signal
import socket
import ssl
import subprocess
import sys
from contextlib import closing
from http.client import HTTPSConnection

import psutil
import pytest
import requests
from aiohttp import web
from click.testing import CliRunner

from corral.app.cli import main
from tests.edge.pki import Authority, server_flags
from tests.support.corral import HELLO, MODEL, content, error
from tests.support.http_engine import ANSWER, begin_stream, chunk
from tests.support.processes import ROOT
from tests.support.visitor import Visitor
from tests.support.waiting import wait_for

CHAT = {"model": MODEL, "messages": HELLO}
LARGE = b"x" * (24 << 20)


@pytest.fixture(scope="module")
def corral(start_shared, shared_engine, ca):
    timeouts = ("--header-read-timeout-secs", 2, "--send-timeout-secs", 2)
    chain, key = ca.issue("127.0.0.1")
    corral = start_shared(*server_flags((chain, key)), *timeouts)
    corral.chain = chain
    corral.add(shared_engine.url)
    return corral


def connect(corral, ca):
    return closing(HTTPSConnection("127.0.0.1", corral.port, context=ca.client_context(), timeout=60))


def play(corral):
    request = json.dumps(CHAT | {"stream": True})
    return Visitor(corral).post("/ui/playground/chat", request=request, api_key="").text


def test_the_api_streams_the_cli_and_the_ui_work(corral, engine, ca):
    assert f"serving at https://127.0.0.1:{corral.port}\n" in corral.output
    assert content(corral.chat()) == corral.open_stream().finish().text == ANSWER
    assert engine.url in corral.cli("workers", env={"SSL_CERT_FILE": ca.path}).stdout
    assert "; Secure" in corral.request("GET", "/ui").headers["set-cookie"]
    assert '" four"' in play(corral)
    subprocess.run([sys.executable, ROOT / "docker/check_health.py", f"{corral.url}/health"], check=True)


def test_the_cli_asks_for_a_ca_only_where_one_would_help(corral, ca, tmp_path):
    def workers(host, ca_path):
        arguments = ["workers", "--server", f"https://{host}:{corral.port}", "--ca-cert-path", str(ca_path)]
        return CliRunner().invoke(main, arguments, env={"CORRAL_CONFIG": os.devnull})

    assert workers("127.0.0.1", ca.path).exit_code == 0
    assert "Give its CA with" in workers("127.0.0.1", Authority(tmp_path).path).stderr
    assert "Give its root CA with" in workers("127.0.0.1", corral.chain).stderr
    misnamed = workers("localhost", ca.path).stderr
    assert "not valid for 'localhost'" in misnamed and "--ca-cert-path" not in misnamed


def test_plain_http_is_told_so(corral):
    assert error(requests.post(f"http://127.0.0.1:{corral.port}/health", b"x" * 9999), 400)["code"] == "tls_required"


def test_a_plain_page_on_the_same_host_is_another_origin(corral):
    def status(origin):
        return corral.request("GET", "/workers", headers={"Host": "localhost", "Origin": origin}).status_code

    assert (status("https://localhost"), status("http://localhost")) == (200, 403)


def test_the_limits_on_requests_hold(corral, ca, cleanup):
    assert error(corral.request("GET", "/health", headers={"x": "y" * (70 << 10)}), 431)["code"] == "headers_too_large"
    silent, halfway, wordless = (
        cleanup.enter_context(socket.create_connection(("127.0.0.1", corral.port), 30)) for _ in range(3)
    )
    halfway.sendall(b"\x16\x03\x01")
    wordless = cleanup.enter_context(ca.client_context().wrap_socket(wordless, server_hostname="127.0.0.1"))
    assert silent.recv(1) == halfway.recv(1) == b""
    assert wordless.recv(12) == b"HTTP/1.1 408"


def test_a_client_that_leaves_or_stops_reading_stops_its_worker(corral, engine, ca):
    async def flood(request):
        response = await begin_stream(request)
        while True:
            await response.write(chunk("x" * 50_000))

    engine.gate.clear()
    corral.open_stream().response.close()
    wait_for(lambda: not engine.running)
    cancelled = engine.cancelled
    assert cancelled
    engine.on_chat(flood)
    with connect(corral, ca) as stalled:
        stalled.request("POST", "/v1/chat/completions", json.dumps(CHAT | {"stream": True}))
        wait_for(lambda: engine.running)
        wait_for(lambda: not engine.running)


def test_unfinished_handshakes_cannot_use_up_the_files(start_corral, ca, cleanup):
    corral = start_corral(*server_flags(ca.issue("127.0.0.1")), "--header-read-timeout-secs", 600)
    resource.prlimit(corral.pid, resource.RLIMIT_NOFILE, (256, 256))
    for _ in range(300):
        cleanup.enter_context(socket.create_connection(("127.0.0.1", corral.port))).sendall(b"\x16")
    assert corral.request("GET", "/health").text == "OK"
    assert psutil.Process(corral.pid).num_fds() < 200


def test_renewal_and_shutdown_cut_nothing(start_corral, engine, ca, tmp_path, cleanup):
    async def large(request):
        return web.json_response({"text": LARGE.decode()})

    (chain, key), next_ca = ca.issue("127.0.0.1"), Authority(tmp_path)
    corral = start_corral(*server_flags((chain, key)), "--shutdown-grace-period-secs", 600)
    corral.add(engine.url)
    engine.gate.clear()
    stream = corral.open_stream()

    new_chain, new_key = next_ca.issue("127.0.0.1")
    new_chain.replace(chain)
    corral.expect("previous certificates stay in use: --tls-key-path .* is not the key of")
    assert corral.request("GET", "/health").ok
    new_key.replace(key)

    def connects():
        connection = cleanup.enter_context(connect(corral, next_ca))
        try:
            connection.connect()
        except ssl.SSLCertVerificationError:
            return None
        return connection

    # An idle client never answers a close_notify, and must not hold up the exit.
    wait_for(connects)
    engine.on_chat(large)
    unread = connects()
    unread.request("POST", "/v1/chat/completions", json.dumps(CHAT))
    response = unread.getresponse()
    corral.signal(signal.SIGTERM)
    corral.expect("Stopping once")
    engine.gate.set()
    assert stream.finish().text == ANSWER
    assert len(json.load(response)["text"]) == len(LARGE)
    assert corral.popen.wait(20) == 0


def test_the_playground_finds_a_router_in_another_process(start_corral, engine, ca):

    api = start_corral("--only", "api,jobs", *server_flags(ca.issue("127.0.0.1")), "--ca-cert-paths", ca.path)
    api.add(engine.url)
    router = start_corral("--only", "router", *server_flags(ca.issue("127.0.0.1")))
    assert '" four"' in play(api)
    assert router.url in play(api)
