"""`corral up`, with real worker processes."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from corral.app.local_workers import LocalPlan
from tests.support.corral import routed_to
from tests.support.ports import HeldPort
from tests.support.processes import WorkerProcess, run_corral
from tests.support.reference import SMOLLM, greedy, user
from tests.support.waiting import wait_for

QUESTIONS = [
    "What is the capital of France?",
    "Write a haiku about horses.",
    "Translate into Japanese, with an emoji: good morning",
    "Summarise this. " + "A corral is a pen in which horses or cattle are kept. " * 12,
    "Reply with just: OK",
]
LONG_QUESTION = "Tell me a long story about a horse."


def start_up(start, *arguments):
    corral = start(*arguments, command="up")
    corral.expect(r"Ctrl-C stops", timeout=280)
    return corral


def wait_until_gone(processes):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE
        return False

    assert processes
    wait_for(lambda: not any(map(is_alive, processes)))


def ask(client, question, max_tokens, **options):
    request = {"model": SMOLLM, "messages": user(question), "temperature": 0, "max_tokens": max_tokens}
    return client.chat.completions.create(**request, **options)


def text_of(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def test_the_whole_story(start_corral, cleanup):
    expected, *_ = greedy(LONG_QUESTION, 48)
    port = HeldPort()
    cleanup.callback(port.close)
    corral = start_up(start_corral, "--port", port.port)
    for words in (
        "worker 1: [7/7] activate succeeded",
        "worker 2: [7/7]",
        f"curl {corral.url}/v1/chat/completions",
    ):
        assert words in corral.output
    drained, other = corral.get("/workers")["workers"]
    client = corral.openai()
    assert "Paris" in ask(client, QUESTIONS[0], 8).choices[0].message.content

    # Drain one worker in the middle of its streams. It is paused meanwhile, so that they cannot end first.
    streams = [ask(client, LONG_QUESTION, 48, stream=True) for _ in range(4)]
    process = psutil.Process(int(corral.expect(rf"process (\d+) at {drained['url']}")[1]))
    process.suspend()
    drain = corral.drain(drained["id"])
    during = corral.worker(drained["id"])
    process.resume()
    assert (during["status"], during["load"]) == ("draining", 2)
    assert routed_to(corral.chat(SMOLLM, max_tokens=1)) == other["url"]
    assert list(map(text_of, streams)) == [expected] * 4
    corral.finish(drain)
    corral.wait_worker(drained["id"], status="drained", requests_total=during["requests_total"])

    # A worker added by REST survives kill -9. The local ones end with their parent, and are replaced.
    added = WorkerProcess(SMOLLM)
    cleanup.callback(added.kill)
    added_id = corral.add(added.url)
    children = psutil.Process(corral.pid).children()
    corral.kill()
    wait_until_gone(children)
    corral = start_up(start_corral, "--port", port.port)
    workers = corral.get("/workers")["workers"]
    assert [(w["source"], w["status"]) for w in workers] == [
        ("api", "ready"),
        ("up", "ready"),
        ("up", "ready"),
    ]
    assert workers[0]["id"] == added_id
    assert {routed_to(corral.chat(SMOLLM, max_tokens=1)) for _ in range(3)} == {w["url"] for w in workers}

    # SIGTERM lets a stream on a local worker finish, and leaves only the worker that is not its own.
    corral.finish(corral.drain(added_id))
    children = psutil.Process(corral.pid).children()
    stream = ask(corral.openai(), LONG_QUESTION, 48, stream=True)
    assert corral.terminate() == 0
    assert text_of(stream) == expected
    wait_until_gone(children)
    assert [worker["id"] for worker in start_corral().get("/workers")["workers"]] == [added_id]


def test_greedy_text_equals_transformers_alone_and_all_at_once(start_corral):
    expected = [greedy(question, 24) for question in QUESTIONS]
    client = start_up(start_corral, "--topology", 1).openai()

    def answer(question):
        reply = ask(client, question, 24)
        return reply.choices[0].message.content, reply.usage.prompt_tokens, reply.usage.completion_tokens

    assert list(map(answer, QUESTIONS)) == expected
    with ThreadPoolExecutor(2 * len(QUESTIONS)) as pool:
        whole = pool.map(answer, QUESTIONS)
        streamed = pool.map(lambda question: text_of(ask(client, question, 24, stream=True)), QUESTIONS)
        assert list(whole) == expected
        assert list(streamed) == [text for text, *_ in expected]

    completion = client.completions.create(model=SMOLLM, prompt="Once upon a", temperature=0, max_tokens=12)
    assert completion.choices[0].text == greedy("Once upon a", 12, chat=False)[0]
    past_the_end = ask(client, QUESTIONS[-1], 40, extra_body={"ignore_eos": True})
    assert (past_the_end.usage.completion_tokens, past_the_end.choices[0].finish_reason) == (40, "length")


def test_a_missing_model_is_one_line_and_leaves_no_worker_behind(tmp_path, start_corral):
    result = run_corral("up", "--port", 0, "--data-dir", tmp_path / "data", "--model", tmp_path / "no-such-model")
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "no-such-model" in line
    assert start_corral().get("/workers")["total"] == 0


def test_a_second_up_on_the_same_folder_is_refused(start_corral, tiny_model):
    first = start_up(start_corral, "--model", tiny_model, "--topology", 1)
    second = run_corral("up", "--port", 0, "--data-dir", first.data_dir)
    assert "Another `corral up`" in second.stderr
    assert first.chat(str(tiny_model), max_tokens=2).ok


@pytest.mark.parametrize("topology", ["0", "two", "1p1d"])
def test_a_bad_topology_is_named(tmp_path, topology):
    assert "--topology" in run_corral("up", "--port", 0, "--data-dir", tmp_path, "--topology", topology).stderr


def test_cores_devices_and_cache_are_shared_out(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(7), raising=False)
    plan = LocalPlan("model", 3, ("cuda:0", "cuda:1"), 1000)
    assert [plan.arguments(index)[-3:] for index in range(3)] == [
        ["--device=cuda:0", "--threads=2", "--cache-mb=500"],
        ["--device=cuda:1", "--threads=2", "--cache-mb=1000"],
        ["--device=cuda:0", "--threads=2", "--cache-mb=500"],
    ]
