"""Each agent runs a tool that the scripted model calls, and prints the answer that follows."""

import secrets
import socket

import pytest

from tests.real_agents.agents import KEY, MODEL, ClaudeCode
from tests.support.corral import HELLO, bearer
from tests.support.waiting import wait_for
from tests.telemetry.signals import scrape

ANSWER = "All done. Grüße aus 東京!"


def script(engine, first_turn):
    """Returns the prompts that hold a tool's result, as they come. Retries and side requests cannot upset the order."""
    with_result = []

    def answer_to(prompt):
        if "<tool_response>" not in prompt.rpartition("<|im_start|>user")[2]:
            return first_turn
        with_result.append(prompt)
        return ANSWER

    engine.answer_to = answer_to
    return with_result


@pytest.fixture
def word():
    return secrets.token_hex(8)


@pytest.fixture
def note(agent, word):
    path = agent.project / "note.txt"
    path.write_text(f"{word}\n")
    return path


def test_it_thinks_reads_a_file_and_answers(agent, engine, serve, note, word):
    thought = "<think>The note will tell.</think>"
    prompts = script(engine, f"{thought}Let me look.{agent.read(note)}")
    agent.start(serve().url, "What is in note.txt?")

    assert agent.finish() == ANSWER
    before, _, result = prompts[0].rpartition("<tool_response>")
    assert word in result
    assert f"{thought}Let me look." in before


def test_it_writes_a_file_from_a_long_streamed_call(agent, engine, serve):
    path = agent.project / "long.txt"
    text = "".join(f'{number}: "Grüße"\taus 東京 🐎, C:\\new\n' for number in range(40))
    script(engine, agent.write(path, text))
    agent.start(serve().url, "Write long.txt")

    assert agent.finish() == ANSWER
    assert path.read_text() == text


def test_it_waits_through_keep_alives_for_the_first_token(agent, engine, serve):
    engine.answer, engine.gate_after = ANSWER, 0
    engine.gate.clear()
    corral = serve("--sse-keepalive-secs", 0.05)
    agent.start(corral.url, "Hello")
    wait_for(lambda: engine.running, lambda: f"a request from the agent:\n{agent.output}")

    # The agent's stream is older than this one, so it has had at least as many keep-alives.
    fields = {"messages": HELLO, "max_tokens": 100} if agent.route == "/v1/messages" else {"input": "Hello"}
    body = {"model": MODEL, "stream": True, **fields}
    with corral.request("POST", agent.route, body, bearer(KEY), stream=True) as witness:
        keep_alives = (line for line in witness.iter_lines(1) if line in (b"event: ping", b": keep-alive"))
        for _ in range(3):
            next(keep_alives)
    engine.gate.set()

    assert agent.finish() == ANSWER
    assert len(engine.seen) == 2, "the agent sent its request again"


@pytest.mark.parametrize("agent", [ClaudeCode], indirect=True, ids=["claude"])
def test_it_asks_for_fewer_tokens_when_the_context_is_small(agent, engine, serve, note, word):
    # Room for its prompt of about 50,000 bytes, but not for 32,000 tokens more.
    engine.context_length = 65_536
    prompts = script(engine, agent.read(note))
    corral = serve()
    agent.start(corral.url, "What is in note.txt?")

    assert agent.finish() == ANSWER
    assert word in prompts[0]
    assert scrape(corral)("corral_requests_total", route=agent.route, status="400") > 0


def test_it_is_not_started_where_it_could_reach_a_network(agent, monkeypatch):
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    # If the guard is broken, this must still start no agent.
    agent.path = "true"
    with pytest.raises(AssertionError, match="could reach the network"):
        agent.start("unused", "Hello")
