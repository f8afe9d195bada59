"""Mutual TLS to workers, with a private CA."""

import asyncio
import socket
import ssl
from contextlib import suppress
from datetime import UTC, datetime

import pytest

from corral.domain.address import parse_address
from corral.domain.engine_errors import NotDelivered
from corral.domain.workers import Endpoint
from corral.engines.http import HttpEngine, HttpPool
from corral.transport.certificates import KeyPair, PemFile
from corral.transport.tls import ClientTls
from tests.edge.pki import Authority, client_flags
from tests.support.corral import FAST_PROBES, routed_to
from tests.support.http_engine import answering
from tests.support.waiting import wait_for

QUICK_RETRIES = ("--worker-startup-check-interval", 0.2)


@pytest.fixture(scope="module")
def corral(start_shared, ca):
    trusted = ("--ca-cert-paths", Authority(ca.path.parent).path, ca.path)
    return start_shared(*FAST_PROBES, *client_flags(ca.issue("corral")), *trusted)


@pytest.fixture
def engines(http_engine, grpc_engine):
    def start(model, issuer, clients, **options):
        return (
            http_engine("sglang", [model], tls=issuer.http_server(clients, **options)),
            grpc_engine(model, tls=issuer.grpc_server(clients, **options)),
        )

    return start


def wait_for_error(corral, worker_id, words):
    wait_for(lambda: words in (corral.worker(worker_id)["last_error"] or ""), lambda: corral.worker(worker_id), 20)


def test_every_call_to_a_worker_has_the_certificate(corral, engines, ca):
    http, grpc = pair = engines("both", ca, ca)
    http.routes["/flush_cache"] = answering(200)
    # The engine's tokenizer is on no disk that Corral knows of, so registering downloads it.
    ids = [corral.add(http.url), corral.add(grpc.authority)]
    assert http.checks and grpc.checks
    assert {routed_to(corral.chat("both")) for _ in range(6)} == {engine.url for engine in pair}
    assert corral.request("POST", "/flush_cache").ok
    assert grpc.flushes == 1 and http.requests[-1].path == "/flush_cache"
    http.routes["/health"], grpc.healthy = answering(500), False
    for worker_id in ids:
        corral.wait_worker(worker_id, status="not_ready")
    del http.routes["/health"]
    grpc.healthy = True
    for worker_id in ids:
        corral.wait_worker(worker_id, status="ready")


def test_a_failure_names_its_cause(corral, engines, ca, tmp_path):
    stranger = Authority(tmp_path)
    causes = {
        "unable to get local issuer certificate; give its CA in --ca-cert-paths": engines("m", stranger, ca),
        "certificate is not valid for '127.0.0.1'": engines("m", ca, ca, host="other.test"),
        "certificate has expired": engines("m", ca, ca, not_after=datetime(2020, 1, 1, tzinfo=UTC)),
        "--client-cert-path": engines("m", ca, stranger),
    }
    posted = [(corral.post_worker(one.url)["worker_id"], words) for words, pair in causes.items() for one in pair]
    for worker_id, words in posted:
        wait_for_error(corral, worker_id, words)


async def test_an_alert_after_the_handshake_means_that_nothing_was_delivered(ca, tmp_path, cleanup):
    async def refusal(pair):
        tls = ClientTls()
        tls.load(ca.path.read_bytes(), pair and KeyPair(*(PemFile.read("", path) for path in pair), "clientAuth"))
        with pytest.raises(NotDelivered) as raised:
            await HttpEngine(Endpoint(address), HttpPool(tls=tls)).check_health()
        return raised.value.message

    def refuse():
        accepted, _ = listener.accept()
        with context.wrap_socket(accepted, server_side=True, do_handshake_on_connect=False) as connection:
            with pytest.raises(ssl.SSLError):
                connection.do_handshake()
            # Closing with the request unread would reset the connection, and could lose the alert.
            with suppress(OSError):
                while socket.socket.recv(connection, 1 << 16):
                    pass

    context, listener = ca.http_server(ca), cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    address = parse_address(f"https://127.0.0.1:{listener.getsockname()[1]}")
    for pair, words in [
        (None, "it requires a TLS client certificate"),
        (
            Authority(tmp_path).issue("corral"),
            "refused the TLS client certificate in --client-cert-path: tlsv1 alert unknown ca",
        ),
    ]:
        message, _ = await asyncio.gather(refusal(pair), asyncio.to_thread(refuse))
        assert words in message


def test_renewed_files_are_used_without_a_restart(start_corral, engines, tmp_path):
    old_ca, next_ca = Authority(tmp_path), Authority(tmp_path)
    files = *old_ca.issue("corral"), old_ca.path
    corral = start_corral(*QUICK_RETRIES, *client_flags(files), "--ca-cert-paths", old_ca.path)
    accepted = [corral.post_worker(engine.url) for engine in engines("renewed", next_ca, next_ca)]
    for one in accepted:
        wait_for_error(corral, one["worker_id"], "--ca-cert-paths")
    for new, old in zip((*next_ca.issue("corral"), next_ca.path), files, strict=True):
        new.replace(old)
    for one in accepted:
        corral.finish(one)
