"""/v1/messages and /v1/messages/count_tokens"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import msgspec

from corral.domain.errors import InvalidRequest
from corral.engines.base import BadAnswer, Engine, EngineError
from corral.engines.grpc import GrpcEngine
from corral.engines.http import HttpEngine
from corral.gateway.anthropic.replies import MessagesReply, error_message, read_answer
from corral.gateway.anthropic.requests import MessagesRequest, to_chat
from corral.gateway.attempt import Attempt
from corral.gateway.generating import chat
from corral.gateway.generating.running import generate
from corral.gateway.posting import WorkerResponse
from corral.gateway.relay import fetch, relay
from corral.gateway.request import InferenceRequest, decode_body
from corral.prompts.parsing.base import load_json


async def create_message(attempt: Attempt) -> None:
    engine = attempt.reservation.engine
    asked, request = await attempt.compute(_translate, attempt.request, engine, is_count=False)
    attempt = replace(attempt, request=request, reply=MessagesReply(attempt.reply, asked))
    if isinstance(engine, GrpcEngine):
        await generate(attempt, engine, chat.prepare)
        return
    assert isinstance(engine, HttpEngine)
    with _in_own_words():
        await relay(attempt, engine)


async def count_tokens(attempt: Attempt) -> None:
    engine = attempt.reservation.engine
    _, request = await attempt.compute(_translate, attempt.request, engine, is_count=True)
    if isinstance(engine, HttpEngine):
        # Only the engine knows how it renders a chat, and all that it is sure to tell is its usage.
        with _in_own_words():
            usage = read_answer(await fetch(replace(attempt, request=request))).usage
        if usage is None:
            raise BadAnswer("The worker does not report its usage, so tokens cannot be counted", status=501)
        count = usage.prompt_tokens
    else:
        reader = await replace(attempt, request=request).prompt_reader()
        count = await attempt.compute(chat.count_tokens, request.body, reader)
    await attempt.respond_json({"input_tokens": count})


def _translate(
    request: InferenceRequest, engine: Engine, *, is_count: bool
) -> tuple[MessagesRequest, InferenceRequest]:
    asked = decode_body(request.body, MessagesRequest)
    if asked.max_tokens is None and not is_count:
        raise InvalidRequest(
            "The field 'max_tokens' is required", code="missing_required_parameter", param="max_tokens"
        )
    fields = to_chat(asked, keeps_places=not isinstance(engine, HttpEngine))
    if is_count:
        fields["max_tokens"] = 1
    elif asked.stream:
        # With running usage, the first event can have the prompt's size.
        running = {"continuous_usage_stats": True} if isinstance(engine, GrpcEngine) else {}
        fields |= {"stream": True, "stream_options": {"include_usage": True, **running}}
    if not isinstance(engine, HttpEngine) or (asked.thinking and engine.takes_template_variables):
        fields["chat_template_kwargs"] = dict.fromkeys(("enable_thinking", "thinking"), asked.shows_thinking)
    body = msgspec.json.encode(fields)
    return asked, InferenceRequest("/v1/chat/completions", "", request.headers, body, asked.model)


@contextmanager
def _in_own_words() -> Iterator[None]:
    """A worker's error response is in OpenAI's form, or its own, and cannot be passed on as it is."""
    try:
        yield
    except WorkerResponse as response:
        message = response.message
        with suppress(ValueError):
            message = error_message(load_json(response.content.decode())) or message
        raise EngineError(message[:2000], status=response.status) from None
