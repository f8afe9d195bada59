"""Too many requests, and requests that are too much."""

import time
from collections import Counter
from itertools import pairwise

import psutil

from corral.dispatch.retries import RetryBudget, RetrySettings
from tests.support.corral import MODEL, NO_PROBES, content, error
from tests.support.http_engine import ANSWER, answering
from tests.support.waiting import wait_for


def test_past_the_limit_requests_queue_and_past_the_queue_they_are_refused(start_corral, http_engine, in_background):
    corral, engine = start_corral("--max-concurrent-requests", 2, "--queue-size", 3), http_engine()
    corral.add(engine.url)
    engine.gate.clear()
    asking = [in_background(corral.chat) for _ in range(9)]
    wait_for(lambda: sum(future.done() for future in asking) == 4 and engine.running == 2)
    refused = corral.chat()
    assert (error(refused, 429)["code"], refused.headers["retry-after"]) == ("overloaded", "1")
    assert corral.model_names() == [MODEL]
    engine.gate.set()
    assert Counter(future.result().status_code for future in asking) == {200: 5, 429: 4}


def test_a_queued_request_gives_up_its_place_when_it_times_out_or_its_client_leaves(start_corral, http_engine):
    corral = start_corral("--max-concurrent-requests", 1, "--queue-size", 1, "--queue-timeout-secs", 1)
    corral.add((engine := http_engine()).url)
    engine.gate.clear()
    stream = corral.open_stream()
    with corral.unanswered_chat():
        pass
    wait_for(lambda: "waited for 1 s" in error(corral.chat(), 429)["message"])
    engine.gate.set()
    assert stream.finish().text == content(corral.chat()) == ANSWER
    assert len(engine.requests) == 2


def test_retries_after_a_refusal_back_off(start_corral, http_engine):
    flags = ("--retry-initial-backoff-ms", 100, "--retry-backoff-multiplier", 2, "--retry-jitter-factor", 0)
    corral, times = start_corral(*flags), []

    def refuse(request):
        times.append(time.monotonic())
        return answering(429)(request)

    for engine in [http_engine() for _ in range(3)]:
        engine.on_chat(refuse)
        corral.add(engine.url)
    assert corral.chat().status_code == 429
    first, second = (later - earlier for earlier, later in pairwise(times))
    assert first > 0.09 and second > 0.19


def test_a_fleet_that_refuses_everything_is_not_asked_over_and_over(start_corral, http_engine):
    corral = start_corral("--retry-initial-backoff-ms", 0, "--retry-budget-ratio", 0)
    engines = [http_engine() for _ in range(6)]
    for engine in engines:
        engine.on_chat(answering(429))
        corral.add(engine.url)
    started = time.monotonic()
    assert {corral.chat().status_code for _ in range(60)} == {429}
    retries = sum(len(engine.requests) for engine in engines) - 60
    assert 100 <= retries <= 100 + 10 * (time.monotonic() - started)


def test_the_retry_budget_runs_out_and_requests_refill_it(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 0)
    budget = RetryBudget(0.25)
    assert sum(budget.spend() for _ in range(500)) == 100
    for _ in range(8):
        budget.record_request()
    assert sum(budget.spend() for _ in range(500)) == 2
    assert RetrySettings(5, 50, 80, 1.5, 0, 0).backoff_secs(900) == 0.08


def test_a_stalled_client_holds_its_grpc_worker_back_and_no_other_stream(start_corral, grpc_engine):
    corral, engine = start_corral(*NO_PROBES), grpc_engine()
    engine.context_length = 10_000_000
    corral.add(engine.url)
    sent, ids = [0], engine._encode("x" * 100)
    chunk = {"token_ids": ids, "output_logprobs": {"token_logprobs": [0] * 100}}

    def flood(call):
        while True:
            sent[0] += 100
            yield engine.pb.GenerateResponse(chunk=chunk)

    usual, engine._respond = engine._respond, flood
    before = psutil.Process(corral.pid).memory_info().rss
    stream = corral.open_stream(logprobs=True)  # large events, which soon fill the sockets
    engine._respond, counts = usual, [-1]

    def has_stopped():
        counts.append(sent[0])
        return content(corral.chat()) and counts[-9:] == counts[-1:] * 9

    wait_for(has_stopped)
    assert psutil.Process(corral.pid).memory_info().rss - before < 60 << 20
    stream.response.close()
    wait_for(lambda: not engine.running)


def test_other_requests_are_served_while_a_huge_prompt_is_tokenized(corral, grpc_engine, in_background):
    engine = grpc_engine()
    engine.context_length, engine.answer = 2_000_000, "a"
    corral.add(engine.url)
    content(corral.chat())
    huge = in_background(corral.chat, messages=[{"role": "user", "content": "word " * 380_000}], max_tokens=1)
    meanwhile = 0
    while not any(len(seen["input_ids"]) > 1000 for seen in engine.seen):
        meanwhile += bool(content(corral.chat()))
    assert huge.result().ok
    assert meanwhile > 10
