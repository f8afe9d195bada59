"""A router whose open connections to a worker go silent, with the real waits."""

import queue
import re
import time
from contextlib import closing

import pytest

from tests.support.corral import content
from tests.support.dark_link import DarkLink
from tests.support.grpc_engine import ANSWER as GRPC_ANSWER
from tests.support.http_engine import ANSWER as HTTP_ANSWER
from tests.support.waiting import wait_for

#: It takes about 5 s. TCP keepalive, where it helps at all, takes a minute.
LIMIT_SECS = 30


@pytest.fixture
def add_linked(cleanup):
    def add(corral, engine, **spec):
        link = cleanup.enter_context(closing(DarkLink(engine.port)))
        return link, corral.add(engine.url.replace(engine.authority, link.authority), **spec)

    return add


def test_grpc_requests_are_saved_whether_begun_or_not(start_corral, grpc_engine, add_linked, in_background):
    corral, engine = start_corral("--policy", "round_robin"), grpc_engine()
    link, _ = add_linked(corral, engine)
    engine.gate.clear()
    stream = corral.open_stream()
    link.go_dark()
    engine.gate.set()
    began, chats = time.monotonic(), [in_background(corral.chat) for _ in range(2)]
    assert {stream.finish().text, *(content(chat.result()) for chat in chats)} == {GRPC_ANSWER}
    assert time.monotonic() - began < LIMIT_SECS
    wait_for(lambda: engine.seen[0]["request_id"] in engine.aborted)


def test_http_requests_are_saved_or_ended(start_corral, http_engine, add_linked, in_background):
    corral, engine = start_corral("--health-check-interval-secs", 0.2), http_engine()
    link, worker_id = add_linked(corral, engine)
    engine.gate.clear()
    stream, unanswered = corral.open_stream(), in_background(corral.chat)
    wait_for(lambda: engine.running == 2)
    engine.probes.clear()
    wait_for(lambda: sum(probe.path == "/corral-ping" for probe in engine.probes) > 1)
    link.go_dark()
    began = time.monotonic()
    wait_for(lambda: engine.cancelled == 2)
    engine.gate.set()
    assert content(unanswered.result()) == HTTP_ANSWER
    assert stream.finish().error["code"] == "worker_unreachable"
    assert time.monotonic() - began < LIMIT_SECS
    assert "not ready" not in str(corral.get("/events"))
    assert corral.worker(worker_id)["status"] == "ready"
    faults = re.findall(r"^corral_leg_faults_total\S* (\S+)", corral.request("GET", "/metrics").text, re.MULTILINE)
    assert list(map(float, faults)) == [0]


def test_kv_events_are_subscribed_to_again(start_corral, grpc_engine, add_linked):
    corral, engine = start_corral("--policy", "cache_and_load"), grpc_engine(kind="sglang")
    engine.kv_events = queue.Queue()
    link, _ = add_linked(corral, engine)
    corral.add(grpc_engine().url)
    wait_for(lambda: engine.subscriptions == 1)
    link.go_dark()
    wait_for(lambda: engine.subscriptions == 2, timeout=LIMIT_SECS)
