"""/v1/tokenize and /v1/detokenize. Corral's copy of the tokenizer answers, or else an HTTP engine's own."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, cast

import msgspec
from msgspec import Meta, Struct

from corral.domain.errors import InvalidRequest
from corral.engines.http import HttpEngine
from corral.gateway.generating.fields import TokenId
from corral.gateway.generating.prompts import ALWAYS_TOKENIZED_CHARACTERS, PromptField, PromptReader, split_prompts
from corral.gateway.inference import Attempt
from corral.gateway.request import decode_body
from corral.prompts.cancelling import stop_if_cancelled

_MAX_DECODED_TOKENS = 1 << 21
_MAX_DECODED_CHARACTERS = 16_000_000
_TOKENS_AT_ONCE = 32 << 10


class TokenizeRequest(Struct):
    prompt: str | Annotated[list[str], Meta(max_length=2048)]
    add_special_tokens: bool = False


class DetokenizeRequest(Struct):
    tokens: list[TokenId | list[TokenId]]
    skip_special_tokens: bool = True


async def tokenize(attempt: Attempt) -> None:
    await attempt.inference.check_text(attempt.plan.reading)
    request = await attempt.inference.compute(decode_body, attempt.request.body, TokenizeRequest)
    texts, special = [request.prompt] if isinstance(request.prompt, str) else request.prompt, request.add_special_tokens
    if sum(map(len, texts)) > ALWAYS_TOKENIZED_CHARACTERS:
        raise InvalidRequest(f"Up to {ALWAYS_TOKENIZED_CHARACTERS} characters are tokenized at once", param="prompt")
    tokens: Sequence[Sequence[int]]
    if engine := _engine_to_ask(attempt):
        model = attempt.leg.model.engine_name
        tokens = [await engine.tokenize(model, text, add_special_tokens=special) for text in texts]
    else:
        tokenizer = (await attempt.prompt_reader()).tokenizer
        tokens = await attempt.inference.compute(
            lambda: [tokenizer.encode_unbounded(text, "prompt", add_special_tokens=special) for text in texts]
        )
    counts = list(map(len, tokens))
    tokens_json = await attempt.inference.compute(list, map(_as_json, tokens))
    del tokens  # which may be tens of megabytes
    answer: dict[str, Sequence[object]] = {"tokens": tokens_json, "count": counts, "char_count": list(map(len, texts))}
    is_one = isinstance(request.prompt, str)
    await attempt.respond_json({name: values[0] if is_one else values for name, values in answer.items()})


def _as_json(ids: Sequence[int]) -> msgspec.Raw:
    """In pieces, since a list of them all would take ten times the memory."""
    text = bytearray(b"[")
    for start in range(0, len(ids), _TOKENS_AT_ONCE):
        text += (b"," if start else b"") + msgspec.json.encode(list(ids[start : start + _TOKENS_AT_ONCE]))[1:-1]
    text += b"]"
    return msgspec.Raw(text)


async def detokenize(attempt: Attempt) -> None:
    if attempt.request.size.values > _MAX_DECODED_TOKENS:
        raise InvalidRequest(f"Up to {_MAX_DECODED_TOKENS} tokens are detokenized at once", param="tokens")
    request = await attempt.inference.compute(decode_body, attempt.request.body, DetokenizeRequest)
    lists = [
        ids
        for ids in await attempt.inference.compute(split_prompts, cast(PromptField, request.tokens), "tokens")
        if isinstance(ids, list)
    ]
    if engine := _engine_to_ask(attempt):
        texts = [await engine.detokenize(attempt.leg.model.engine_name, ids) for ids in lists]
    else:
        reader = await attempt.prompt_reader()
        texts = await attempt.inference.compute(_decode, reader, lists, request.skip_special_tokens)
    is_batch = bool(request.tokens) and isinstance(request.tokens[0], list)
    await attempt.respond_json({"text": texts if is_batch else texts[0]})


def _decode(reader: PromptReader, lists: list[list[int]], skip_special_tokens: bool) -> list[str]:
    decode, characters = partial(reader.tokenizer.decode, skip_special_tokens=skip_special_tokens), 0
    for ids in lists:
        reader.check_tokens(ids, "tokens")
    # One token may stand for hundreds of characters, so the text is first measured in pieces.
    if sum(map(len, lists)) > _TOKENS_AT_ONCE:
        for ids in lists:
            for start in range(0, len(ids), _TOKENS_AT_ONCE):
                stop_if_cancelled()
                characters += len(decode(ids[start : start + _TOKENS_AT_ONCE]))
                if characters > _MAX_DECODED_CHARACTERS:
                    message = f"The tokens stand for more than {_MAX_DECODED_CHARACTERS} characters"
                    raise InvalidRequest(message, param="tokens")
    return [decode(ids) for ids in lists]


def _engine_to_ask(attempt: Attempt) -> HttpEngine | None:
    engine = attempt.leg.engine
    if attempt.plan.reading.tokenizer or not isinstance(engine, HttpEngine):
        return None
    attempt.leg.mark_sent()
    return engine
