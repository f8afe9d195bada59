"""The router's queue in front of a vLLM that runs 8 requests at once."""

import threading
import time

import pytest

from tests.support.corral import bearer
from tests.support.waiting import wait_for


@pytest.mark.parametrize("model", ["http", "grpc"])
def test_its_capacity_is_learned_and_a_chat_passes_a_flood(vllm, start_corral, in_background, model):
    corral, stop, ended_at = start_corral(), threading.Event(), []
    worker_id = corral.add(getattr(vllm, model).url)
    keys = {name: bearer(corral.make_key(name, "inference", priority=name)["key"]) for name in ("batch", "interactive")}

    def ask(name, tokens):
        response = corral.chat(model, keys[name], max_tokens=tokens, ignore_eos=True, stream=True)
        assert response.ok and b"[DONE]" in response.content
        ended_at.append(time.monotonic())

    def flood(tokens):
        while not stop.is_set():
            ask("batch", tokens)

    def waiting():
        return sum(queue["batch"] for queue in corral.get("/queues")["queues"])

    clients = [in_background(flood, 4 + number % 5) for number in range(32)]
    wait_for(lambda: waiting() >= 20, timeout=120)
    assert 6 <= wait_for(lambda: corral.worker(worker_id)["learned_capacity"]) <= 10
    before = len(ended_at)
    ask("interactive", 1)
    assert len(ended_at) - before < 16, "it waited behind the flood"
    stop.set()
    assert not any(client.exception() for client in clients)
