"""One control plane for a module's tests, and engines that come and go under their own model names."""

import itertools
from dataclasses import dataclass

import anthropic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.support.corral import HELLO, NO_PROBES, Corral
from tests.support.grpc_engine import KINDS, GrpcEngine
from tests.support.http_engine import HttpEngine

_numbers = itertools.count()


@dataclass
class Served:
    """A model, and the official clients to call it with."""

    corral: Corral
    model: str
    engine: object = None
    kind: str = ""

    def chat(self, messages=HELLO, **fields):
        return self.corral.openai().chat.completions.create(model=self.model, messages=messages, **fields)

    def streamed_chat(self, messages=HELLO, **fields):
        """As the client's own helper puts the chunks together."""
        state = ChatCompletionStreamState()
        for chunk in self.chat(messages, stream=True, stream_options={"include_usage": True}, **fields):
            state.handle_chunk(chunk)
            for choice in chunk.choices:
                state.current_completion_snapshot.choices[choice.index].matched_stop = getattr(
                    choice, "matched_stop", None
                )
        return state.current_completion_snapshot

    def both_chats(self, messages=HELLO, **fields):
        return [self.chat(messages, **fields), self.streamed_chat(messages, **fields)]

    def complete(self, prompt="Once", **fields):
        return self.corral.openai().completions.create(model=self.model, prompt=prompt, **fields)

    @property
    def messages(self):
        return anthropic.Anthropic(base_url=self.corral.url, api_key="unused", max_retries=0).messages

    def both_messages(self, messages=HELLO, max_tokens=300, **fields):
        request = {"model": self.model, "messages": messages, "max_tokens": max_tokens, **fields}
        with self.messages.stream(**request) as stream:
            streamed = stream.get_final_message()
        return [self.messages.create(**request), streamed]

    def post(self, path, **fields):
        return self.corral.request("POST", path, {"model": self.model, **fields})

    @property
    def seen(self):
        return self.engine.seen[-1]

    @property
    def prompt(self):
        return self.engine.tokenizer.decode(self.seen["input_ids"], skip_special_tokens=False)


def register(corral, cleanup, url, **spec):
    # A port may be handed out again, so the worker goes with its engine.
    worker_id = corral.add(url, **spec)
    cleanup.callback(lambda: corral.finish(corral.accept("DELETE", f"/workers/{worker_id}?force=true")))


@pytest.fixture(scope="module")
def shared_corral(tmp_path_factory):
    corral = Corral(tmp_path_factory.mktemp("corral"), *NO_PROBES, "--disable-circuit-breaker")
    yield corral
    corral.kill()
    assert "Traceback" not in corral.output, corral.output


@pytest.fixture
def serve(shared_corral, tiny_model, cleanup):
    def serve_(kind="tokenspeed", *, folder=tiny_model, model=None, settings=None, **spec):
        model = model or f"model-{next(_numbers)}"
        engine = GrpcEngine(folder, model, kind=kind)
        cleanup.callback(engine.close)
        vars(engine).update({"context_length": 2048, **(settings or {})})
        register(shared_corral, cleanup, engine.start().url, models=[{"id": model, **spec}])
        return Served(shared_corral, model, engine, kind)

    return serve_


@pytest.fixture(params=KINDS)
def scripted(request, serve):
    """Runs the test once for each gRPC protocol."""
    return serve(request.param)


@pytest.fixture
def serve_http(shared_corral, cleanup):
    def serve_(kind="generic", *, model=None, **spec):
        model = model or f"model-{next(_numbers)}"
        engine = HttpEngine(kind, [model]).start()
        cleanup.callback(engine.close)
        register(shared_corral, cleanup, engine.url, models=[{"id": model, **spec}])
        return Served(shared_corral, model, engine, kind)

    return serve_
