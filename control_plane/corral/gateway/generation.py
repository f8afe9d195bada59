"""Serving an OpenAI request from a worker that takes and gives token ids."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from corral.domain.errors import InvalidRequest
from corral.domain.usage import Tally
from corral.engines.base import EngineError, Finish, Generation, Tokens
from corral.engines.grpc import GrpcEngine
from corral.gateway import openai_requests
from corral.gateway.exchange import Exchange
from corral.gateway.openai_requests import ChatRequest, CompletionRequest
from corral.gateway.openai_responses import ResponseBuilder
from corral.gateway.request import InferenceRequest, routed_header
from corral.prompts.stops import StopMatcher
from corral.prompts.tokenizer import Detokenizer, Tokenizer
from corral.routing.target import Reservation

# Below this, preparing a prompt takes less time than handing it to a thread.
_INLINE_BODY_BYTES = 4096
# Tokenizing takes some hundred bytes of memory for each character, so hopeless prompts are not tokenized.
_ALWAYS_TOKENIZED_CHARACTERS = 4_000_000
_MOST_CHARACTERS_PER_TOKEN = 32
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


async def generate(
    exchange: Exchange, request: InferenceRequest, reservation: Reservation, engine: GrpcEngine, tally: Tally
) -> None:
    model, tokenizer = reservation.model, reservation.tokenizer
    if tokenizer is None:
        raise EngineError("The worker's stored tokenizer no longer loads; resume the worker to fetch it again")
    if len(request.body) <= _INLINE_BODY_BYTES:
        fields, prompt_ids = _prepare(request, tokenizer, model.context_length)
    else:
        fields, prompt_ids = await asyncio.to_thread(_prepare, request, tokenizer, model.context_length)
    max_tokens = _fit(len(prompt_ids), fields, model.context_length)
    include_usage = bool(fields.stream_options and fields.stream_options.include_usage)
    builder = ResponseBuilder(model.id, len(prompt_ids), is_chat=request.is_chat, include_usage=include_usage)

    reservation.mark_sent()
    events = engine.generate(Generation(builder.id, prompt_ids, fields.sampling(model.sampling_defaults, max_tokens)))
    detokenizer = tokenizer.detokenizer(() if request.is_chat else prompt_ids)
    parts = []
    async with aclosing(to_text(events, detokenizer, StopMatcher(fields.stops), tally.reach)) as pieces:
        async for piece in pieces:
            reservation.mark_answered()
            if fields.stream and not exchange.begun:
                await exchange.begin(200, [*_STREAM_HEADERS, routed_header(reservation)])
                await exchange.write(builder.opening())
            if isinstance(piece, Finish):
                finish = piece
            elif not fields.stream:
                parts.append(piece)
            elif piece:
                await exchange.write(builder.delta(piece))
    tally.reach(finish.completion_tokens)
    if fields.stream:
        await exchange.end(builder.closing(finish))
    else:
        await exchange.respond_json(200, builder.whole("".join(parts), finish), [routed_header(reservation)])


async def to_text(
    events: AsyncGenerator[Tokens | Finish],
    detokenizer: Detokenizer,
    stops: StopMatcher,
    on_count: Callable[[int], None] = lambda count: None,
) -> AsyncGenerator[str | Finish]:
    """Pieces of text, then one Finish. A stop string ends the engine's work."""
    count, finish = 0, None
    async with aclosing(events):
        async for event in events:
            if isinstance(event, Finish):
                finish = event
                yield stops.push(detokenizer.flush()) + stops.flush()
                break
            text = ""
            for token in event.ids:
                count += 1
                text += stops.push(detokenizer.push(token))
                if stops.matched:
                    break
            on_count(count)
            yield text
            if stops.matched:
                break
    yield finish if finish and not stops.matched else Finish("stop", count, stops.matched)


def _prepare(
    request: InferenceRequest, tokenizer: Tokenizer, context_length: int | None
) -> tuple[ChatRequest | CompletionRequest, list[int]]:
    fields = openai_requests.parse(request)
    text = (
        tokenizer.render_chat(fields.template_messages()) if isinstance(fields, ChatRequest) else fields.prompt_text()
    )
    if context_length and len(text) > max(_ALWAYS_TOKENIZED_CHARACTERS, context_length * _MOST_CHARACTERS_PER_TOKEN):
        raise _too_long(f"The prompt has {len(text)} characters", context_length, fields)
    # A chat template writes its own special tokens.
    prompt_ids = tokenizer.encode(text, add_special_tokens=not request.is_chat)
    if not prompt_ids:
        raise InvalidRequest("The prompt is empty", param=_prompt_field(fields))
    return fields, prompt_ids


def _fit(prompt_tokens: int, fields: ChatRequest | CompletionRequest, context_length: int | None) -> int | None:
    """The number of tokens to ask for."""
    if context_length is None:
        return fields.token_limit
    room = context_length - prompt_tokens
    if room < 1:
        raise _too_long(f"The prompt has {prompt_tokens} tokens", context_length, fields)
    asked = fields.max_completion_tokens or fields.max_tokens
    if asked and asked > room:
        total = f"The prompt has {prompt_tokens} tokens and max_tokens is {asked}, {prompt_tokens + asked} in all"
        raise _too_long(total, context_length, fields)
    return min(fields.token_limit or room, room)


def _too_long(size: str, context_length: int, fields: ChatRequest | CompletionRequest) -> InvalidRequest:
    message = f"{size}, but the model's context length is {context_length} tokens, answer included"
    return InvalidRequest(message, code="context_length_exceeded", param=_prompt_field(fields))


def _prompt_field(fields: ChatRequest | CompletionRequest) -> str:
    return "messages" if isinstance(fields, ChatRequest) else "prompt"
