"""/v1/tokenize and /v1/detokenize. Corral's copy of the tokenizer answers, or else an HTTP engine's own."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, cast

import msgspec
from msgspec import Meta, Struct

from corral.dispatch.attempt import Attempt
from corral.domain.errors import InvalidRequest
from corral.gateway.apis.base import Api
from corral.gateway.generation.prompts import ALWAYS_TOKENIZED_CHARACTERS, Preprocessor, split_prompts
from corral.gateway.generation.request import PromptField, TokenId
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


class _TokenizerApi(Api):
    is_model_optional = True
    runs_model = False

    async def _own_preprocessor(self, attempt: Attempt) -> Preprocessor | None:
        """None if the engine must be asked."""
        config = attempt.selection.config
        return await self.preprocessor(config) if config.tokenizer or attempt.answering.engine.takes_token_ids else None


class TokenizeApi(_TokenizerApi):
    async def serve(self, attempt: Attempt) -> None:
        preprocessor = await self._own_preprocessor(attempt)
        request = await self.request.compute(decode_body, self.request.body, TokenizeRequest)
        texts, special = (
            [request.prompt] if isinstance(request.prompt, str) else request.prompt,
            request.add_special_tokens,
        )
        if sum(map(len, texts)) > ALWAYS_TOKENIZED_CHARACTERS:
            raise InvalidRequest(
                f"Up to {ALWAYS_TOKENIZED_CHARACTERS} characters are tokenized at once", param="prompt"
            )
        tokens: Sequence[Sequence[int]]
        if preprocessor is None:
            attempt.answering.mark_sent()
            engine, model = attempt.answering.engine, attempt.answering.model.engine_name
            tokens = [await engine.tokenize(model, text, add_special_tokens=special) for text in texts]
        else:
            tokenizer = preprocessor.tokenizer
            tokens = await self.request.compute(
                lambda: [tokenizer.encode_unbounded(text, "prompt", add_special_tokens=special) for text in texts]
            )
        counts = list(map(len, tokens))
        tokens_json = await self.request.compute(list, map(_as_json, tokens))
        del tokens  # which may be tens of megabytes
        result: dict[str, Sequence[object]] = {
            "tokens": tokens_json,
            "count": counts,
            "char_count": list(map(len, texts)),
        }
        is_one = isinstance(request.prompt, str)
        await self.respond_json(attempt, {name: values[0] if is_one else values for name, values in result.items()})


def _as_json(ids: Sequence[int]) -> msgspec.Raw:
    """In pieces, since a list of them all would take ten times the memory."""
    text = bytearray(b"[")
    for start in range(0, len(ids), _TOKENS_AT_ONCE):
        text += (b"," if start else b"") + msgspec.json.encode(list(ids[start : start + _TOKENS_AT_ONCE]))[1:-1]
    text += b"]"
    return msgspec.Raw(text)


class DetokenizeApi(_TokenizerApi):
    async def serve(self, attempt: Attempt) -> None:
        if self.request.size.values > _MAX_DECODED_TOKENS:
            raise InvalidRequest(f"Up to {_MAX_DECODED_TOKENS} tokens are detokenized at once", param="tokens")
        request = await self.request.compute(decode_body, self.request.body, DetokenizeRequest)
        lists = [
            ids
            for ids in await self.request.compute(split_prompts, cast(PromptField, request.tokens), "tokens")
            if isinstance(ids, list)
        ]
        if (preprocessor := await self._own_preprocessor(attempt)) is None:
            (leg := attempt.answering).mark_sent()
            texts = [await leg.engine.detokenize(leg.model.engine_name, ids) for ids in lists]
        else:
            texts = await self.request.compute(_decode, preprocessor, lists, request.skip_special_tokens)
        is_batch = bool(request.tokens) and isinstance(request.tokens[0], list)
        await self.respond_json(attempt, {"text": texts if is_batch else texts[0]})


def _decode(preprocessor: Preprocessor, lists: list[list[int]], skip_special_tokens: bool) -> list[str]:
    decode, characters = partial(preprocessor.tokenizer.decode, skip_special_tokens=skip_special_tokens), 0
    for ids in lists:
        preprocessor.check_tokens(ids, "tokens")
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
