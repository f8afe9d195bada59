"""Requests that would cost far more than their size, under caps on the router's memory and CPU time."""

import asyncio
import json
import socket
import threading
import weakref
from contextlib import closing
from functools import partial

import pytest

from corral.domain.errors import ClientLeft
from corral.gateway import json_size
from corral.gateway.request import ClientRequest
from corral.gateway.threads import CLIENT, run_by_size
from corral.prompts.cancelling import stop_if_cancelled
from tests.gateway.costs import costing_at_most
from tests.prompts.vision import user
from tests.support.corral import HELLO, MODEL, NO_PROBES, content, error
from tests.support.grpc_engine import GrpcEngine
from tests.support.pictures import about
from tests.support.waiting import wait_for

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
DIGITS = "1234567890" * 390_000


def says(text):
    return [{"role": "user", "content": text}]


def with_schema(schema):
    return {"messages": HELLO, "max_tokens": 1, "json_schema": schema}


def tools(count, **fields):
    return [{"type": "function", "function": {"name": f"tool{number}", **fields}} for number in range(count)]


@pytest.fixture
def ask(start_corral, grpc_engine):
    """Sends a request to a model with a long context, under the caps."""
    corral, engine = start_corral(*NO_PROBES), grpc_engine()
    engine.context_length = 200_000
    corral.add(engine.url)
    content(corral.chat(**with_schema({})))

    def send(path, fields, cpu_secs=10, **options):
        body = fields if isinstance(fields, bytes) else json.dumps({"model": MODEL, **fields}).encode()
        with costing_at_most(corral, megabytes=150, cpu_secs=cpu_secs, what=body[:200]):
            return corral.request("POST", path, data=body, **options)

    return send


def test_a_prompt_past_the_context_is_refused_cheaply(ask):
    for path, fields in [
        (CHAT, {"messages": says(DIGITS)}),
        (CHAT, {"messages": says("東" * 3_900_000)}),
        (CHAT, {"messages": says("1") * 400_000}),
        (CHAT, {"messages": says("1" * 1000) * 3900}),
        (CHAT, {"messages": HELLO, "tools": tools(1, description=DIGITS)}),
        (CHAT, {"messages": HELLO, "tools": tools(10_001), "tool_choice": "none"}),
        (COMPLETIONS, {"prompt": "😀" * 1_000_000}),
        (COMPLETIONS, {"prompt": [1000] * 3_900_000}),
        (COMPLETIONS, {"prompt": ["1" * 100_000] * 161}),
        (COMPLETIONS, {"prompt": [[5] * 100, " " * 3_900_000]}),
        ("/v1/embeddings", {"input": "a" * 3_900_000}),
        ("/generate", {"text": DIGITS}),
    ]:
        assert error(ask(path, fields), 400)["code"] == "context_length_exceeded"
    refused = ask("/v1/messages", {"messages": says(DIGITS), "max_tokens": 1})
    assert "prompt is too long" in refused.json()["error"]["message"]


def test_a_prompt_is_refused_cheaply_if_it_leaves_no_room_or_is_wide_when_decoded(ask):
    for path, fields in [(CHAT, {"messages": says(" " * 3_900_000)}), (COMPLETIONS, {"prompt": "-" * 3_900_000})]:
        refusal = error(ask(path, fields | {"max_tokens": 199_900}), 400)
        assert "more than 100 tokens and max_tokens is 199900" in refusal["message"]
    wide = "a" * 40_000_000 + "😀"
    for path, fields in [
        ("/v1/messages", {"messages": says(wide), "max_tokens": 1}),
        ("/v1/messages/count_tokens", {"messages": says(wide)}),
        (CHAT, {"messages": says(wide)}),
        ("/v1/tokenize", {"prompt": wide}),
    ]:
        expected = "prompt is too long" if path.startswith("/v1/messages") else "The request has more than"
        assert expected in ask(path, fields).json()["error"]["message"]


@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_an_escape_or_a_wide_character_counts_once_at_most(ensure_ascii):
    body = json.dumps(["aé東\n" * 1000, 12345, "😀" * 1000], ensure_ascii=ensure_ascii).encode()
    assert 4000 <= json_size.count_characters(body) <= 5000


def test_images_do_not_count_as_text():
    file = "A" * 100_000
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": file}}
    for part, counts in [
        ({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{file}"}}, False),
        ({"type": "tool_result", "content": [image]}, False),
        ({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{file}😀"}}, True),
        ({"type": "text", "text": f"data:image/png;base64,{file}"}, True),
    ]:
        body = json.dumps({"messages": [*HELLO, user(image, part)]}).encode()
        assert ClientRequest.parse(CHAT, "", {}, body).has_more_text(1000) == counts


def test_texts_past_the_context_are_counted_and_tokenized_in_little_memory(ask):
    text = DIGITS[:1_200_000]
    count = partial(ask, "/v1/messages/count_tokens", cpu_secs=30)
    short, long = (count({"messages": says(one)}).json()["input_tokens"] for one in ("", text))
    assert long - short == len(text)
    ten = ask("/v1/tokenize", {"prompt": text[:10]}).json()["tokens"]
    assert ask("/v1/tokenize", {"prompt": text}, cpu_secs=30).json()["tokens"] == ten * 120_000


def test_other_fields_are_refused_cheaply(ask):
    deep = {}
    for _ in range(101):
        deep = {"items": deep}
    for path, fields, words in [
        (CHAT, {"messages": HELLO, "stream": [[]] * 5_000_000}, "500000 brackets"),
        (CHAT, {"messages": HELLO, "user": ["ab"] * 500_001}, "500000 strings"),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 1, "mcp_servers": [0.5] * 6_000_000}, "2500000 values"),
        (CHAT, b'{"n": ' + b"[" * 400_000, "not valid JSON"),
        (CHAT, with_schema({"anyOf": [{}] * 20_000}), "20000 objects"),
        (CHAT, with_schema(deep), "100 levels"),
        (CHAT, with_schema({"title": "a" * 4_000_000}), "4000000 bytes"),
        (CHAT, with_schema({"type": [{"a": number} for number in range(10_000)]}), "not a JSON schema"),
        (CHAT, {"messages": HELLO, "regex": "a" * 4_000_001}, "4000000"),
        (CHAT, {"messages": HELLO, "stop_token_ids": [5] * 4097}, "4096"),
        (COMPLETIONS, {"prompt": [5] * 140_000, "n": 128}, "16777216 tokens"),
        ("/v1/detokenize", {"tokens": [5] * 2_100_000}, "2097152 tokens"),
    ]:
        refused = ask(path, fields)
        assert (refused.status_code, words in refused.text) == (400, True), refused.text[:300]
    assert len(ask(CHAT, {"model": "a" * 10_000_000, "messages": HELLO}).content) < 2000
    form = {"content-type": "multipart/form-data; boundary=b"}
    assert ask("/v1/audio/translations", b";name=model;" * 4_000_000, headers=form).status_code == 404


def test_an_http_worker_is_passed_any_number_of_token_ids(corral, http_engine):
    corral.add(http_engine().url)
    assert corral.chat(input_ids=[0] * 2_600_000).ok


@pytest.mark.parametrize("shift", range(8))
def test_what_stands_in_a_string_is_not_counted(shift):
    text = "a" * shift + '\\"[{,\\' * 150_000
    assert json_size.measure(json.dumps({"a": [text, 1, text + "\\", {}]}).encode()) == (3, 3, 3)


async def test_large_work_holds_up_no_small_work_and_ends_with_its_client():
    started, stopped, ran = threading.Event(), threading.Event(), []

    def endless():
        started.set()
        try:
            while not stopped.wait(0.01):
                stop_if_cancelled()
        except ClientLeft:
            ran.append("stopped")

    running, work = asyncio.create_task(run_by_size(1 << 30, endless)), partial(ran.append, "queued")
    queued, kept = [asyncio.create_task(run_by_size(1 << 30, work)) for _ in range(50)], weakref.ref(work)
    try:
        async with asyncio.timeout(30):
            await asyncio.to_thread(started.wait)
            assert await run_by_size(10_000, lambda: "small") == "small"
            for task in queued:
                task.cancel()
            await asyncio.wait(queued)
            del work, queued, task
            await asyncio.sleep(0)
            assert kept() is None
            running.cancel()
            assert await run_by_size(1 << 30, lambda: ran) == ["stopped"]
    finally:
        stopped.set()


async def test_a_backlog_holds_up_neither_another_client_nor_a_small_or_new_job():
    started, gate, ran = threading.Event(), threading.Event(), []

    async def run(client, name, size=1 << 30):
        CLIENT.set(client)
        await run_by_size(size, partial(ran.append, name))

    # Work of this size has one thread.
    first = asyncio.create_task(run_by_size(1 << 30, lambda: started.set() or gate.wait(60)))
    assert await asyncio.to_thread(started.wait, 60)
    backlog = [run("a", number) for number in range(40)]
    others = [run("b", "other"), run("a", "small", 1 << 29)]
    jobs = asyncio.gather(first, *backlog[:20], *others, *backlog[20:], run("a", "new"))
    await asyncio.sleep(0)
    gate.set()
    await jobs
    assert set(ran[:4]) == {"other", "small", "new", 0}


def test_a_slow_image_url_holds_no_slot(start_corral, tiny_vision_model, cleanup):
    flags = ("--max-image-requests", 1, "--queue-size", 0, "--image-fetch-timeout-secs", 600)
    corral = start_corral(*flags, "--allow-private-image-urls")
    engine = cleanup.enter_context(closing(GrpcEngine(tiny_vision_model)))
    engine.supports_vision = True
    corral.add(engine.start().url)
    silent = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    silent.settimeout(60)
    url = f"http://127.0.0.1:{silent.getsockname()[1]}/"

    def showing(url):
        return [user({"type": "image_url", "image_url": {"url": url}})]

    with corral.unanswered_chat(messages=showing(url)):
        cleanup.enter_context(silent.accept()[0])
        assert content(corral.chat(messages=about("red")))
    wait_for(lambda: not engine.running)
    with costing_at_most(corral, megabytes=150, cpu_secs=20):
        assert error(corral.chat(messages=showing("data:," + "%41" * 2_000_000)), 400)["code"] == "invalid_image"
    assert "65536 characters" in error(corral.chat(messages=showing(url + "a" * 65_536)), 400)["message"]
