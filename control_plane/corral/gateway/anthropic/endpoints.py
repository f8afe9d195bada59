"""/v1/messages and /v1/messages/count_tokens"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import msgspec

from corral.domain.errors import InvalidRequest
from corral.engines.base import BadAnswer, Engine, EngineError
from corral.engines.http import HttpEngine
from corral.gateway.anthropic.replies import MessagesReply, error_message, read_answer
from corral.gateway.anthropic.requests import MessagesRequest, to_chat
from corral.gateway.generating import chat
from corral.gateway.generating.answer import Answer, begin
from corral.gateway.inference import Attempt, Inference
from corral.gateway.posting import WorkerResponse
from corral.gateway.relay import fetch, relay
from corral.gateway.request import InferenceRequest, decode_body
from corral.prompts.parsing.base import load_json
from corral.routing.route import Reading


async def begin_message(inference: Inference, reading: Reading) -> Answer:
    await inference.check_text(reading)
    return await begin(await _as_chat(inference, None), reading, chat.prepare)


async def relay_message(attempt: Attempt, engine: HttpEngine) -> None:
    with _in_own_words():
        await relay(Attempt(await _as_chat(attempt.inference, engine), attempt.plan), engine)


async def count_tokens(attempt: Attempt) -> None:
    engine, inference = attempt.leg.engine, attempt.inference
    if not isinstance(engine, HttpEngine):
        await inference.check_text(attempt.plan.reading)
    _, request = await inference.compute(_translate, inference.request, engine, is_count=True)
    as_chat = Attempt(replace(inference, request=request), attempt.plan)
    if isinstance(engine, HttpEngine):
        # Only the engine knows how it renders a chat, and all that it is sure to tell is its usage.
        with _in_own_words():
            usage = read_answer(await fetch(as_chat)).usage
        if usage is None:
            raise BadAnswer("The worker does not report its usage, so tokens cannot be counted", status=501)
        count = usage.prompt_tokens
    else:
        reader = await as_chat.prompt_reader()
        count = await attempt.inference.compute(chat.count_tokens, request.body, reader)
    await attempt.respond_json({"input_tokens": count})


async def _as_chat(inference: Inference, engine: HttpEngine | None) -> Inference:
    asked, request = await inference.compute(_translate, inference.request, engine, is_count=False)
    return replace(inference, request=request, reply=MessagesReply(inference.reply, asked))


def _translate(
    request: InferenceRequest, engine: Engine | None, *, is_count: bool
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
        running = {} if isinstance(engine, HttpEngine) else {"continuous_usage_stats": True}
        fields |= {"stream": True, "stream_options": {"include_usage": True, **running}}
    if not isinstance(engine, HttpEngine) or (asked.thinking and engine.takes_template_variables):
        fields["chat_template_kwargs"] = dict.fromkeys(("enable_thinking", "thinking"), asked.shows_thinking)
    body = msgspec.json.encode(fields)
    path, has_images = "/v1/chat/completions", request.may_have_images
    return asked, InferenceRequest(path, "", request.headers, body, asked.model, may_have_images=has_images)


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
