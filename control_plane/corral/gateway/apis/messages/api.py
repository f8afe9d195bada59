"""/v1/messages and /v1/messages/count_tokens"""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from corral.dispatch.attempt import Attempt
from corral.domain.decoding import invalid_field
from corral.domain.engine_errors import BadResponse, EngineError
from corral.domain.errors import InvalidRequest
from corral.engines.base import Engine
from corral.engines.overflow import read_overflow
from corral.gateway.apis.base import Api, Decoded, GeneratingApi
from corral.gateway.apis.chat import ChatRequest, typed_request
from corral.gateway.apis.messages.request import Json, MessagesRequest, to_chat
from corral.gateway.apis.messages.response import ANTHROPIC_ERRORS, PING, MessagesEncoder
from corral.gateway.chat_reader import ChatReader, read_refusal, read_response
from corral.gateway.generation.preprocess import count_tokens
from corral.gateway.generation.request import Chat, GenerationRequest, unsupported
from corral.gateway.proxy import Proxy, WorkerResponse
from corral.gateway.request import ClientRequest, decode_body


class MessagesApi(GeneratingApi):
    keep_alive = PING
    error_format = ANTHROPIC_ERRORS
    prompt_field = "messages"

    @staticmethod
    def decode(body: bytes) -> Decoded:
        asked = _decode_message(body)
        if asked.cache_salt is not None:
            raise unsupported("cache_salt", "The field 'cache_salt'")
        return _typed_request(asked), lambda prepared: MessagesEncoder(asked, prepared.call_id)

    async def serve_http(self, attempt: Attempt) -> None:
        def translate() -> tuple[MessagesRequest, ClientRequest]:
            asked = _decode_message(self.request.body)
            engine = attempt.answering.engine
            streaming = {"stream": True, "stream_options": {"include_usage": True}, **engine.early_usage_fields}
            return asked, _chat_request(self.request, asked, engine, streaming if asked.stream else {})

        asked, request = await self.request.compute(translate)
        with _translating_errors(asked.max_tokens):
            await Proxy(attempt, request).relay(
                ChatReader(self.exchange, MessagesEncoder(asked, lambda call, _: call.id))
            )


class CountTokensApi(Api):
    runs_model = False
    error_format = ANTHROPIC_ERRORS
    prompt_field = "messages"

    async def serve(self, attempt: Attempt) -> None:
        count = self._count_here if attempt.answering.engine.takes_token_ids else self._count_at_worker
        await self.respond_json(attempt, {"input_tokens": await count(attempt)})

    async def _count_here(self, attempt: Attempt) -> int:
        request, config = self.request, attempt.selection.config
        preprocessor = await self.preprocessor(config)
        typed = await request.compute(lambda: _typed_request(decode_body(request.body, MessagesRequest)))
        assert isinstance(typed.input, Chat)
        preprocessor = await self.load_images(typed, preprocessor, config.max_image_tiles)
        return await request.compute(count_tokens, typed.input, typed.fields, preprocessor)

    async def _count_at_worker(self, attempt: Attempt) -> int:
        """Only the engine knows how it renders a chat, so it is asked for one token, and its usage is read."""
        request, engine = self.request, attempt.answering.engine
        chat = await request.compute(
            lambda: _chat_request(request, decode_body(request.body, MessagesRequest), engine, {"max_tokens": 1})
        )
        with _translating_errors(None):
            usage = read_response(await Proxy(attempt, chat).fetch()).usage
        if usage is None or usage.prompt_tokens is None:
            raise BadResponse("The worker does not report its usage, so tokens cannot be counted", status=501)
        return usage.prompt_tokens


def _decode_message(body: bytes) -> MessagesRequest:
    asked = decode_body(body, MessagesRequest)
    if asked.max_tokens is None:
        raise InvalidRequest(
            "The field 'max_tokens' is required", code="missing_required_parameter", param="max_tokens"
        )
    return asked


def _typed_request(asked: MessagesRequest) -> GenerationRequest:
    fields = to_chat(asked, keeps_places=True) | _thinking_switches(asked) | {"stream": asked.stream}
    try:
        return typed_request(msgspec.convert(fields, ChatRequest))
    except msgspec.ValidationError as error:
        raise invalid_field(error) from None


def _chat_request(original: ClientRequest, asked: MessagesRequest, engine: Engine, added: Json) -> ClientRequest:
    fields = (
        to_chat(asked)
        | added
        | (_thinking_switches(asked) if asked.thinking and engine.takes_template_variables else {})
    )
    return ClientRequest("/v1/chat/completions", "", original.headers, msgspec.json.encode(fields), asked.model)


def _thinking_switches(asked: MessagesRequest) -> Json:
    switches = dict.fromkeys(("enable_thinking", "thinking"), asked.shows_thinking)
    return {"chat_template_kwargs": switches | (asked.chat_template_kwargs or {})}


@contextmanager
def _translating_errors(max_tokens: int | None) -> Iterator[None]:
    """A worker's error response is in OpenAI's form, or its own, and cannot be passed on as it is."""
    try:
        yield
    except WorkerResponse as response:
        message, body = read_refusal(response)
        overflow = read_overflow(body, message, max_tokens) if response.status == 400 else None
        raise EngineError(message, status=response.status, overflow=overflow) from None
