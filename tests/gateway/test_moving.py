"""Streams that outlive their gRPC worker."""

import json

import pytest

from tests.support.corral import FAST_PROBES, HELLO, MODEL, NO_PROBES, Stream, content
from tests.support.grpc_engine import ANSWER, KINDS
from tests.support.team import register, workers
from tests.support.waiting import wait_for

MADE = 9  # in the middle of a character


@pytest.fixture
def add_two(corral, grpc_engine):
    """The first takes the requests, and stops after a few tokens."""

    def add(kind="tokenspeed", to=corral, made=MADE):
        first, second = grpc_engine(kind=kind), grpc_engine(kind=kind)
        first.id, first.gate_after = to.add(first.url), made
        second.id = to.add(second.url, priority=1)
        first.gate.clear()
        return first, second

    return add


def read_until(response, mark):
    """The stream's lines, which are first read up to the one with the mark."""
    lines, read = response.iter_lines(1), []
    while not read or mark not in read[-1]:
        read.append(next(lines))
    return read, lines


def events(read, rest):
    return [json.loads(line[6:]) for line in [*read, *rest] if line.startswith(b"data: {")]


@pytest.mark.parametrize("kind", KINDS)
def test_a_stream_goes_on_at_another_worker_with_no_gap_and_the_right_usage(corral, add_two, kind):
    first, second = add_two(kind, made=13)
    first.cached_tokens, second.cached_tokens = 2, 30
    response = corral.chat(stream=True, max_tokens=99, stream_options={"include_usage": True})
    lines = read_until(response, b'"s"')
    first.stop()
    *chunks, last = events(*lines)
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == ANSWER
    assert len({chunk["id"] for chunk in chunks}) == 1
    prompt, moved = first.seen[0]["input_ids"], second.seen[0]
    made = len(moved["input_ids"]) - len(prompt)
    assert 11 <= made <= 13
    assert moved["max_tokens"] == 99 - made
    assert (last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == (
        len(prompt),
        len(ANSWER.encode()) + 1,
    )
    assert last["usage"]["prompt_tokens_details"]["cached_tokens"] == (0 if kind == "mlx" else 2)


def test_a_forced_drain_moves_every_choice_and_a_messages_stream(corral, add_two):
    first, second = add_two()
    chat = corral.chat(stream=True, n=2, stop=["world"])
    asked = {"model": MODEL, "messages": HELLO, "max_tokens": 99, "stream": True}
    message = corral.request("POST", "/v1/messages", asked, stream=True)
    chat_lines, message_lines = read_until(chat, b'"e"'), read_until(message, b'"e"')
    wait_for(lambda: first.running == 3)
    corral.finish(corral.drain(first.id, force=True))
    texts = {0: "", 1: ""}
    for [choice] in (event["choices"] for event in events(*chat_lines)):
        texts[choice["index"]] += choice["delta"].get("content", "")
    assert texts == dict.fromkeys(texts, ANSWER.partition("world")[0])
    told = events(*message_lines)
    assert "".join(event.get("delta", {}).get("text", "") for event in told) == ANSWER
    assert [event["type"] for event in told].count("message_start") == 1
    assert len(second.seen) == 3
    wait_for(lambda: not first.running)


def test_a_stream_follows_a_rolling_drain_back_to_its_first_worker(corral, add_two):
    first, second = add_two(made=7)  # up to the e, and the second gets as far as the a
    second.gate_after = 2
    second.gate.clear()
    lines = read_until(corral.chat(stream=True), b'"e"')
    corral.finish(corral.drain(first.id, force=True))
    while b'"a"' not in lines[0][-1]:
        lines[0].append(next(lines[1]))
    first.gate.set()
    corral.finish(corral.accept("POST", f"/workers/{first.id}/resume"))
    corral.finish(corral.drain(second.id, force=True))
    assert "".join(event["choices"][0]["delta"].get("content", "") for event in events(*lines)) == ANSWER
    assert len(first.seen) == 2


def test_a_stream_passes_over_a_worker_with_another_tokenizer(corral, add_two, grpc_engine):
    first, second = add_two()
    corral.add(grpc_engine().url, priority=20, models=[{"id": MODEL, "chat_template": "{{ messages }}"}])
    stream = corral.open_stream()
    first.stop()
    assert (stream.finish().text, len(second.seen)) == (ANSWER, 1)


def test_a_tool_call_and_logprobs_are_whole_after_a_move(corral, add_two):
    first, second = add_two(made=50)
    first.answer = second.answer = 'Ok <tool_call>\n{"name": "f", "arguments": {"city": "Paris"}}\n</tool_call>'
    response = corral.chat(stream=True, logprobs=True, tools=[{"type": "function", "function": {"name": "f"}}])
    lines = read_until(response, b'"token":"{"')
    first.stop()
    choices = [event["choices"][0] for event in events(*lines)]
    [call] = [call["function"] for choice in choices for call in choice["delta"].get("tool_calls", ())]
    assert (call["name"], json.loads(call["arguments"]), len(second.seen)) == ("f", {"city": "Paris"}, 1)
    scored = [entry["token"] for choice in choices if choice["logprobs"] for entry in choice["logprobs"]["content"]]
    assert "".join(scored) == first.answer


def test_a_worker_that_dies_after_its_last_token_needs_no_other(corral, grpc_engine):
    first, second = grpc_engine(), grpc_engine()
    corral.add(first.url)
    corral.add(second.url, priority=1)
    first.ending = "silently"
    for fields, reason in [({}, "stop"), ({"max_tokens": 2}, "length")]:
        assert corral.open_stream(**fields).finish().finish_reasons == [reason]
    assert second.seen == []


@pytest.mark.parametrize("fields", [{"regex": ".*"}, {"presence_penalty": 1}])
def test_what_another_worker_would_get_wrong_is_an_error_or_starts_afresh(corral, add_two, in_background, fields):
    first, second = add_two()
    stream, whole = corral.open_stream(**fields), in_background(corral.chat, **fields)
    wait_for(lambda: first.running == 2)
    first.stop()
    assert (stream.finish().error["code"], stream.finish_reasons) == ("worker_unreachable", [])
    assert content(whole.result()) == ANSWER
    assert [seen["input_ids"] for seen in second.seen] == [first.seen[0]["input_ids"]]


def test_an_http_worker_is_not_asked_to_go_on(corral, grpc_engine, http_engine):
    first, other = grpc_engine(), http_engine()
    corral.add(first.url)
    corral.add(other.url, priority=1)
    first.gate.clear()
    stream = corral.open_stream()
    first.stop()
    assert stream.finish().error["code"] == "worker_unreachable"
    assert other.requests == []


@pytest.mark.parametrize("flags", [("--stream-idle-timeout-secs", 1, *NO_PROBES), FAST_PROBES])
def test_a_stream_that_stalls_moves(start_corral, add_two, flags):
    corral = start_corral(*flags, folder="watchful")
    first, _ = add_two(to=corral)
    response = corral.chat(stream=True)
    lines = read_until(response, b'"e"')
    first.healthy = False
    assert "".join(event["choices"][0]["delta"].get("content", "") for event in events(*lines)) == ANSWER


def test_killing_real_workers_in_the_middle_of_greedy_streams_changes_no_text(start_corral, tiny_model):
    with workers(tiny_model, "--served-model-name", MODEL, regular=2, prefill=1, decode=2) as team:
        for roles in (["regular"], ["decode", "prefill"]):
            corral, (victim, spare) = start_corral(*NO_PROBES, folder=roles[0]), team[roles[0]]
            register(corral, victim, *(team[role][0] for role in roles[1:]))
            register(corral, spare, priority=1)
            asked = [
                {"messages": [{"role": "user", "content": f"Story {n}"}], "temperature": 0, "max_tokens": 300}
                | {"ignore_eos": True, "stream": True}
                for n in range(4)
            ]
            expected = [Stream(corral.chat(**fields)).finish().text for fields in asked]
            streams = [Stream(corral.chat(**fields)) for fields in asked]
            victim.kill()
            assert [(stream.finish().text, stream.finish_reasons) for stream in streams] == [
                (text, ["length"]) for text in expected
            ]
            assert corral.worker(spare.id)["requests_total"] > 0
