"""`corral up`, with real worker processes."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import pytest

from corral.app.local_workers import LocalPlan, parse_topology
from tests.support.corral import NO_PROBES, Stream, content, routed_to
from tests.support.pictures import about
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


def start_up(start, *arguments, **options):
    corral = start(*arguments, command="up", **options)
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


@contextmanager
def paused(processes):
    """So that requests cannot end before the block does."""
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()


def test_the_whole_story(start_corral, cleanup, tiny_model):
    port = HeldPort()
    cleanup.callback(port.close)
    pool = cleanup.enter_context(ThreadPoolExecutor(4))
    # With no probes, a paused worker stays ready.
    arguments = ("--model", tiny_model, "--port", port.port, *NO_PROBES)

    def chat(**fields):
        return corral.chat(str(tiny_model), max_tokens=16, temperature=0, ignore_eos=True, **fields)

    def streamed():
        return Stream(chat(stream=True)).finish().text

    def in_flight():
        return sum(worker["load"] for worker in corral.get("/workers")["workers"])

    corral = start_up(start_corral, *arguments)
    for words in (
        "worker 1: [8/8] activate succeeded",
        "worker 2: [8/8]",
        f"curl {corral.url}/v1/chat/completions",
    ):
        assert words in corral.output
    drained, other = corral.get("/workers")["workers"]
    expected = content(chat())
    assert expected

    # Drain one worker that has open streams.
    with paused([psutil.Process(int(corral.expect(rf"process (\d+) at {drained['url']}")[1]))]):
        with paused([psutil.Process(int(corral.expect(rf"process (\d+) at {other['url']}")[1]))]):
            streams = [pool.submit(streamed) for _ in range(4)]
            wait_for(lambda: in_flight() == 4)
        drain = corral.drain(drained["id"])
        during = corral.worker(drained["id"])
        assert (during["status"], during["load"]) == ("draining", 2)
        assert routed_to(chat()) == other["url"]
    assert [stream.result() for stream in streams] == [expected] * 4
    corral.finish(drain)
    corral.wait_worker(drained["id"], status="drained", requests_total=during["requests_total"])

    # A worker added by REST survives kill -9. The local ones end with their parent, and are replaced.
    added = WorkerProcess(tiny_model)
    cleanup.callback(added.kill)
    added_id = corral.add(added.url)
    children = psutil.Process(corral.pid).children()
    corral.kill()
    wait_until_gone(children)
    corral = start_up(start_corral, *arguments, "--topology", 1)
    workers = corral.get("/workers")["workers"]
    assert [(w["source"], w["status"]) for w in workers] == [("api", "ready"), ("up", "ready")]
    assert workers[0]["id"] == added_id
    assert {routed_to(chat()) for _ in range(2)} == {w["url"] for w in workers}

    # SIGTERM lets a stream on a local worker finish, and leaves only the worker that is not its own.
    corral.finish(corral.drain(added_id))
    children = psutil.Process(corral.pid).children()
    with paused(children):
        stream = pool.submit(streamed)
        wait_for(in_flight)
        corral.signal(signal.SIGTERM)
        corral.expect("Stopping once 1 open request")
    assert stream.result() == expected
    assert corral.wait() == 0
    wait_until_gone(children)
    assert [worker["id"] for worker in start_corral().get("/workers")["workers"]] == [added_id]


def test_an_image_goes_through_encode_prefill_and_decode(start_corral, tiny_vision_model):
    # Every worker would take this port, and decode would refuse it.
    env = {"CORRAL_BOOTSTRAP_PORT": 1}
    corral = start_up(start_corral, "--model", tiny_vision_model, "--topology", "1e1p1d", env=env)
    assert content(corral.chat(str(tiny_vision_model), messages=about("red"), max_tokens=8, temperature=0))
    workers = corral.get("/workers")["workers"]
    assert sorted(worker["worker_type"] for worker in workers) == ["decode", "encode", "prefill"]
    for worker in workers:
        corral.expect(rf"{worker['worker_type']} 1: process \d+ at {worker['url']}")
        corral.wait_worker(worker["id"], requests_total=1)


def test_an_encoder_for_a_text_model_ends_with_the_workers_own_words(tmp_path, tiny_model):
    result = run_corral("up", "--port", 0, "--data-dir", tmp_path, "--model", tiny_model, "--topology", "1e1p1d")
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert "vision tower" in line


def test_greedy_text_equals_transformers_alone_and_all_at_once(start_corral):
    # An answer that is cut inside a character ends before it.
    expected = [(text.rstrip("\ufffd"), *counts) for text, *counts in (greedy(question, 24) for question in QUESTIONS)]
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


def test_a_bad_topology_is_named(tmp_path):
    result = run_corral("up", "--port", 0, "--data-dir", tmp_path, "--topology", "1e1p")
    assert "--topology: '1e1p' has no decode worker" in result.stderr


@pytest.mark.parametrize(
    ("topology", "complaint"),
    [
        *((text, "not from 1 to 64") for text in ("0", "65", "60p5d", "9999999999999p1d")),
        *((text, "neither a number") for text in ("", "two", "pd", "1p1d2", "1p1p1d", "-1")),
        ("0p1d", "no prefill worker"),
        ("2e", "no prefill and no decode worker"),
    ],
)
def test_bad_topologies(topology, complaint):
    with pytest.raises(ValueError, match=complaint):
        parse_topology(topology)


def test_roles_get_names_and_ports_and_encoders_get_no_cache():
    plan = LocalPlan("model", parse_topology("1D2e1p"), ("cpu",), 1000, 256)

    def options(index):
        given = dict(argument.split("=") for argument in plan.arguments(index))
        return plan.name(index), given["--role"], given.get("--bootstrap-port"), given.get("--cache-mb")

    assert list(map(options, range(plan.count))) == [
        ("encode 1", "encode", "0", None),
        ("encode 2", "encode", "0", None),
        ("prefill 1", "prefill", "0", "500"),
        ("decode 1", "decode", None, "500"),
    ]


def test_cores_devices_and_cache_are_shared_out(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(7), raising=False)
    plan = LocalPlan("model", parse_topology("3"), ("cuda:0", "cuda:1"), 1000, 256)
    assert [plan.arguments(index)[-3:] for index in range(3)] == [
        ["--device=cuda:0", "--threads=2", "--cache-mb=500"],
        ["--device=cuda:1", "--threads=2", "--cache-mb=1000"],
        ["--device=cuda:0", "--threads=2", "--cache-mb=500"],
    ]
