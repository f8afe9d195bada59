"""`--router-processes`: several processes act as one server."""

import signal
import socket
from contextlib import ExitStack, suppress

import psutil
import pytest
import requests

from tests.edge.pki import Authority, server_flags
from tests.support.corral import MODEL, content, error
from tests.support.deployments import is_alive
from tests.support.http_engine import ANSWER
from tests.support.metrics import metric
from tests.support.processes import run_corral
from tests.support.slot_engine import Slots
from tests.support.waiting import wait_for


@pytest.fixture
def start_server(start_corral, cleanup):
    def start(count, *flags):
        corral = start_corral("--router-processes", count, *flags)
        cleanup.callback(end_children, corral)
        return corral

    return start


def children(corral):
    return psutil.Process(corral.pid).children()


def end_children(corral):
    with suppress(psutil.NoSuchProcess):
        for child in children(corral):
            child.kill()


def holder(corral, stream):
    """The process that has the other end of the stream's connection."""
    with socket.fromfd(stream.response.raw.fileno(), socket.AF_INET, socket.SOCK_STREAM) as own_end:
        address = own_end.getsockname()
    return next(child for child in children(corral) if any(one.raddr == address for one in child.net_connections()))


def test_one_that_dies_costs_only_its_own_requests_and_a_drain_waits_for_all(start_server, http_engine):
    corral, engine = start_server(3), http_engine()
    worker_id = corral.add(engine.url)
    assert len({one["address"] for one in corral.get("/routers")["routers"]}) == 3
    # Each of these is a new connection, so they go round the processes.
    for number in range(6):
        corral.ok("PUT", f"/models/{MODEL}", {"aliases": [f"name{number}"]})
        assert content(corral.chat(f"name{number}")) == ANSWER
    wait_for(lambda: metric(corral, "corral_requests_total") == 6)

    engine.gate.clear()
    streams = [corral.open_stream() for _ in range(9)]
    holders = [holder(corral, stream) for stream in streams]
    assert len(set(holders)) == 3
    assert metric(corral, "corral_requests_open") == 9
    wait_for(lambda: corral.worker(worker_id)["load"] == 9)
    holders[0].kill()
    wait_for(lambda: metric(corral, "corral_router_restarts_total") == 1)
    assert metric(corral, "corral_requests_total") >= 6
    assert corral.request("GET", "/readiness").ok

    drain = corral.drain(worker_id)
    left = 9 - holders.count(holders[0])
    wait_for(lambda: engine.running == left and corral.worker(worker_id)["load"] == left)
    assert corral.job(drain)["finished_at"] is None
    engine.gate.set()
    for stream, process in zip(streams, holders, strict=True):
        if process == holders[0]:
            with pytest.raises(requests.RequestException):
                stream.finish()
        else:
            assert stream.finish().text == ANSWER
    corral.finish(drain)
    wait_for(lambda: metric(corral, "corral_router_processes") == 3)


def test_limits_are_the_servers_and_sigterm_lets_requests_end(start_server, http_engine, team, in_background):
    corral = start_server(2, "--max-concurrent-requests", 3, "--queue-size", 4)
    slots = Slots(engine := http_engine(), 100)
    corral.add(engine.url, capacity=100)
    key = team(corral, "slow", limits={"requests_per_minute": 6})
    wait_for(lambda: key.chat().status_code == 429)
    assert 5 <= len(engine.requests) <= 7

    engine.gate.clear()
    open_key = team(corral, "open")
    answers = []
    for count in range(1, 6):
        answers.append(in_background(open_key.chat))
        wait_for(lambda: slots.running + metric(corral, "corral_requests_queued") == count)  # noqa: B023
    assert slots.running == 3

    processes = [child.pid for child in children(corral)]
    corral.signal(signal.SIGTERM)
    corral.expect(r"Stopping once 5 open request")
    engine.gate.set()
    assert [content(answer.result()) for answer in answers] == ["Yes"] * 5
    assert (corral.wait(), slots.peak) == (0, 3)
    assert not any(map(is_alive, processes))


def test_a_frozen_process_holds_up_neither_a_free_slot_nor_a_second_signal(start_server, http_engine):
    corral = start_server(2, "--max-concurrent-requests", 1)
    corral.add((engine := http_engine()).url)
    engine.gate.clear()
    stream = corral.open_stream()
    (other,) = set(children(corral)) - {holder(corral, stream)}
    with ExitStack() as queued:
        # Until one of them waits in the other process.
        while not any(one.status == "ESTABLISHED" and one.laddr.port == corral.port for one in other.net_connections()):
            count = metric(corral, "corral_requests_queued")
            queued.enter_context(corral.unanswered_chat())
            wait_for(lambda: metric(corral, "corral_requests_queued") > count)  # noqa: B023
        other.suspend()
        engine.gate.set()
        assert stream.finish().text == content(corral.chat()) == ANSWER
    wait_for(lambda: metric(corral, "corral_router_processes") == 1)
    corral.signal(signal.SIGTERM)
    wait_for(lambda: sum(is_alive(child.pid) for child in children(corral)) == 1)
    assert corral.terminate() == 0
    assert not is_alive(other.pid)


def test_a_process_that_stays_frozen_is_replaced(start_server, http_engine):
    corral = start_server(2)
    corral.add(http_engine().url)
    frozen = children(corral)[0]
    frozen.suspend()
    wait_for(lambda: not is_alive(frozen.pid), timeout=120)
    wait_for(lambda: metric(corral, "corral_router_processes") == 2)
    assert [content(corral.chat()) for _ in range(4)] == [ANSWER] * 4


def test_corral_up_serves_through_them(start_corral, tiny_model, cleanup):
    corral = start_corral("--router-processes", 2, "--model", tiny_model, command="up")
    cleanup.callback(end_children, corral)
    corral.expect("Ctrl-C stops")
    assert all(corral.chat(str(tiny_model), max_tokens=2).ok for _ in range(4))
    assert metric(corral, "corral_router_processes") == 2
    assert corral.terminate() == 0


def test_they_serve_tls_and_end_after_their_supervisor(start_server, http_engine, tmp_path, monkeypatch):
    authority = Authority(tmp_path)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(authority.path))
    corral, engine = start_server(2, *server_flags(authority.issue("127.0.0.1"))), http_engine()
    corral.add(engine.url)
    assert error(requests.get(f"http://127.0.0.1:{corral.port}/liveness", timeout=30), 400)["code"] == "tls_required"
    engine.gate.clear()
    stream, processes = corral.open_stream(), [child.pid for child in children(corral)]
    corral.kill()
    wait_for(lambda: sum(map(is_alive, processes)) == 1)
    engine.gate.set()
    assert stream.finish().text == ANSWER
    wait_for(lambda: not any(map(is_alive, processes)))


@pytest.mark.parametrize("flags", [("--router-processes", 0), ("--router-processes", 2, "--only", "jobs")])
def test_a_number_that_cannot_work_is_refused_by_its_flag(flags, tmp_path):
    result = run_corral("serve", "--port", 0, "--data-dir", tmp_path, *flags)
    assert result.returncode != 0
    assert "--router-processes" in result.stderr
