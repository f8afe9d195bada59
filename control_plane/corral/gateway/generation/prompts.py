"""Prompts as token ids that fit a model."""

from array import array
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from corral.domain.errors import InvalidRequest, Overflow
from corral.domain.images import Image
from corral.domain.workers import ServedModel
from corral.gateway.generation.request import PromptField, RawPrompts
from corral.multimodal.base import LoadedImage
from corral.prompts.long_texts import MAX_SAMPLED_BYTES
from corral.prompts.tokenizer import Tokenizer, TooManyTokens

# Tokenizing takes about a second for each million characters, so a prompt that cannot fit is refused untokenized.
ALWAYS_TOKENIZED_CHARACTERS = 4_000_000
_MAX_CHARACTERS_PER_TOKEN = 32
# Over all the prompts of a batch.
_MAX_BATCH_CHARACTERS = 16_000_000
_MAX_BATCH_TOKENS = 4_200_000
# Of keys, schemas and the like.
_MAX_OTHER_CHARACTERS = 4_000_000
_MAX_CHOICES = 256


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    max_tokens: int | None
    #: None if the client gave tokens.
    text: str | None
    images: tuple[Image, ...] = ()
    #: With images, the ids with one placeholder for each, for an engine that preprocesses them itself.
    ids_before_images: list[int] | None = None

    @property
    def unexpanded_ids(self) -> list[int]:
        return self.ids_before_images or self.ids


@dataclass(frozen=True)
class Preprocessor:
    """Tokenizes a request's prompts for one model, within the limits on their size."""

    model: ServedModel
    tokenizer: Tokenizer
    #: Those of a chat request, in order.
    images: Sequence[LoadedImage] = ()

    @property
    def max_characters(self) -> int:
        return max(ALWAYS_TOKENIZED_CHARACTERS, (self.model.context_length or 0) * _MAX_CHARACTERS_PER_TOKEN)

    def max_body_characters(self, *, is_chat: bool) -> int:
        prompts = self.max_characters if is_chat else max(_MAX_BATCH_CHARACTERS, self.max_characters)
        return prompts + _MAX_OTHER_CHARACTERS

    def check_characters(self, count: int, param: str) -> None:
        if count > self.max_characters:
            raise self.too_long(f"The prompt has {count} characters", param)

    def encode(
        self, given: str | list[int], param: str, *, add_special_tokens: bool, asked: int | None = None
    ) -> list[int]:
        """`asked` is the number of tokens to generate."""
        if isinstance(given, str):
            self.check_characters(len(given), param)
            limit = self.model.context_length or _MAX_BATCH_TOKENS
            # A shorter text costs little, and `fit` tells the client its exact size.
            if asked and self.model.context_length and len(given) > MAX_SAMPLED_BYTES:
                limit = max(limit - asked, 0)
                size = f"The prompt has more than {limit} tokens and max_tokens is {asked}"
            else:
                size = f"The prompt has more than {limit} tokens"
            try:
                ids = self.tokenizer.encode(given, add_special_tokens=add_special_tokens, max_tokens=limit)
            except TooManyTokens:
                raise self.too_long(size, param, limit + 1) from None
        else:
            self.check_tokens(ids := given, param)
        if not ids:
            raise InvalidRequest(f"The {param} must not be empty", param=param)
        return ids

    def encode_each(
        self, prompts: Sequence[str | list[int]], param: str, *, special: bool, asked: int | None = None
    ) -> Iterator["array[int]"]:
        """As arrays, which take less memory than lists while a later prompt may yet be refused."""
        characters = [len(one) for one in prompts if isinstance(one, str)]
        self.check_characters(max(characters, default=0), param)
        if sum(characters) > (limit := max(_MAX_BATCH_CHARACTERS, self.max_characters)):
            raise _batch_too_long(f"{limit} characters", param)
        tokens, limit = 0, max(_MAX_BATCH_TOKENS, self.model.context_length or 0)
        for one in prompts:
            ids = array("I", self.encode(one, param, add_special_tokens=special, asked=asked))
            yield ids
            if (tokens := tokens + len(ids)) > limit:
                raise _batch_too_long(f"{limit} tokens", param)

    def fit(self, ids: Sequence[int], param: str, asked: int | None, default: int | None = None) -> int | None:
        """The number of tokens to generate. A default shrinks to fit; what the client asked for must fit."""
        if (limit := self.model.max_prompt_tokens) and limit < len(ids) <= (self.model.context_length or len(ids)):
            message = f"The prompt has {len(ids)} tokens, but the engine takes prompts of at most {limit}"
            sizes = Overflow(len(ids), None, limit)
            raise InvalidRequest(message, code="context_length_exceeded", param=param, overflow=sizes)
        if self.model.context_length is None:
            return default if asked is None else asked
        room, size = self.model.context_length - len(ids), f"The prompt has {len(ids)} tokens"
        if self.images:
            size += f" ({sum(image.placeholder_count for image in self.images)} of them for images)"
        if room < (0 if asked == 0 else 1):
            raise self.too_long(size, param, len(ids))
        if asked and asked > room:
            raise self.too_long(f"{size} and max_tokens is {asked}, {len(ids) + asked} in all", param, len(ids), asked)
        return min(default or room, room) if asked is None else asked

    def raw_prompts(self, raw: RawPrompts, asked: int | None) -> list[Prompt]:
        prompts, packed = split_prompts(raw.given, raw.param), []
        for ids in self.encode_each(prompts, raw.param, special=raw.add_special_tokens, asked=asked):
            packed.append((ids, self.fit(ids, raw.param, asked, raw.default_max_tokens)))
            check_choices(len(prompts))
        return [
            Prompt(ids.tolist(), max_tokens, one if isinstance(one, str) else None)
            for one, (ids, max_tokens) in zip(prompts, packed, strict=True)
        ]

    def check_tokens(self, ids: Collection[int], param: str) -> None:
        # Some engines die of a token that is out of range, with every other request in the batch.
        size = max(self.tokenizer.size, self.model.vocab_size or 0)
        if ids and max(ids) >= size:
            raise InvalidRequest(f"{param} has the token {max(ids)}, outside the vocabulary of {size}", param=param)

    def too_long(self, size: str, param: str, tokens: int | None = None, asked: int | None = None) -> InvalidRequest:
        """`tokens` is the prompt's count, or the least that it can be. Without it, the prompt alone is too long."""
        limit = self.model.context_length
        reason = f"but the model's context length is {limit} tokens, answer included" if limit else "which is too many"
        sizes = Overflow(tokens or limit + 1, asked, limit) if limit else None
        return InvalidRequest(f"{size}, {reason}", code="context_length_exceeded", param=param, overflow=sizes)


def check_choices(count: int) -> None:
    if count > _MAX_CHOICES:
        raise InvalidRequest(f"One request may ask for {_MAX_CHOICES} choices, over all its prompts", param="n")


def _batch_too_long(limit: str, param: str) -> InvalidRequest:
    message = f"The prompts have more than {limit} in all; send them in several requests"
    return InvalidRequest(message, code="context_length_exceeded", param=param)


def split_prompts(given: PromptField, param: str, limit: int = 2048) -> list[str | list[int]]:
    if isinstance(given, str):
        return [given]
    prompts = [one for one in given if not isinstance(one, int)]
    if not prompts:
        return [cast(list[int], given)]
    if len(prompts) < len(given) or len(prompts) > limit:
        raise InvalidRequest(
            f"{param} must be a text, a list of tokens, or a list of up to {limit} of those", param=param
        )
    return prompts
