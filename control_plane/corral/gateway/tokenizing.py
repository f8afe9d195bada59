"""/v1/tokenize and /v1/detokenize. Corral's copy of the tokenizer answers, or else an HTTP engine's own."""

from typing import Annotated

from msgspec import Meta, Struct

from corral.domain.errors import InvalidRequest
from corral.engines.http import HttpEngine
from corral.gateway.generating.fields import TokenId
from corral.gateway.generating.prompts import ALWAYS_TOKENIZED_CHARACTERS, PromptReader, split_prompts
from corral.gateway.inference import Attempt
from corral.gateway.request import decode_body


class TokenizeRequest(Struct):
    prompt: str | Annotated[list[str], Meta(max_length=2048)]
    add_special_tokens: bool = False


class DetokenizeRequest(Struct):
    tokens: list[TokenId | list[TokenId]]
    skip_special_tokens: bool = True


async def tokenize(attempt: Attempt) -> None:
    request = await attempt.inference.compute(decode_body, attempt.request.body, TokenizeRequest)
    texts, special = [request.prompt] if isinstance(request.prompt, str) else request.prompt, request.add_special_tokens
    if sum(map(len, texts)) > ALWAYS_TOKENIZED_CHARACTERS:
        raise InvalidRequest(f"Up to {ALWAYS_TOKENIZED_CHARACTERS} characters are tokenized at once", param="prompt")
    if engine := _engine_to_ask(attempt):
        model = attempt.leg.model.engine_name
        tokens = [await engine.tokenize(model, text, add_special_tokens=special) for text in texts]
    else:
        tokenizer = (await attempt.prompt_reader()).tokenizer
        tokens = await attempt.inference.compute(
            lambda: [tokenizer.encode(t, add_special_tokens=special) for t in texts]
        )
    answer: dict[str, list[int] | list[list[int]]] = {
        "tokens": tokens,
        "count": list(map(len, tokens)),
        "char_count": list(map(len, texts)),
    }
    is_one = isinstance(request.prompt, str)
    await attempt.respond_json({name: values[0] if is_one else values for name, values in answer.items()})


async def detokenize(attempt: Attempt) -> None:
    request = await attempt.inference.compute(decode_body, attempt.request.body, DetokenizeRequest)
    lists = [
        ids
        for ids in await attempt.inference.compute(split_prompts, list(request.tokens), "tokens")
        if isinstance(ids, list)
    ]
    if engine := _engine_to_ask(attempt):
        texts = [await engine.detokenize(attempt.leg.model.engine_name, ids) for ids in lists]
    else:
        reader = await attempt.prompt_reader()
        texts = await attempt.inference.compute(lambda: [_decode(reader, ids, request) for ids in lists])
    is_batch = bool(request.tokens) and isinstance(request.tokens[0], list)
    await attempt.respond_json({"text": texts if is_batch else texts[0]})


def _decode(reader: PromptReader, ids: list[int], request: DetokenizeRequest) -> str:
    reader.check_tokens(ids, "tokens")
    return reader.tokenizer.decode(ids, skip_special_tokens=request.skip_special_tokens)


def _engine_to_ask(attempt: Attempt) -> HttpEngine | None:
    engine = attempt.leg.engine
    if attempt.plan.reading.tokenizer or not isinstance(engine, HttpEngine):
        return None
    attempt.leg.mark_sent()
    return engine
