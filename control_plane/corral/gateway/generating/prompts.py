"""Prompts as token ids that fit a model."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from corral.domain.errors import InvalidRequest
from corral.domain.images import Image
from corral.domain.workers import ServedModel
from corral.gateway.generating.fields import TokenId
from corral.prompts.images.base import LoadedImage
from corral.prompts.tokenizer import Tokenizer

# Tokenizing takes some hundred bytes of memory for each character, so hopeless prompts are not tokenized.
ALWAYS_TOKENIZED_CHARACTERS = 4_000_000
_MOST_CHARACTERS_PER_TOKEN = 32

#: One text, one list of tokens, or a list of either.
PromptField = str | list[str | TokenId | list[TokenId]]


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
class PromptReader:
    model: ServedModel
    tokenizer: Tokenizer
    #: Those of a chat request, in order.
    images: Sequence[LoadedImage] = ()

    def encode(self, given: str | list[int], param: str, *, add_special_tokens: bool) -> list[int]:
        if isinstance(given, str):
            context = self.model.context_length or 0
            if len(given) > max(ALWAYS_TOKENIZED_CHARACTERS, context * _MOST_CHARACTERS_PER_TOKEN):
                raise self._too_long(f"The prompt has {len(given)} characters", param)
            ids = self.tokenizer.encode(given, add_special_tokens=add_special_tokens)
        else:
            self.check_tokens(ids := given, param)
        if not ids:
            raise InvalidRequest(f"The {param} must not be empty", param=param)
        return ids

    def fit(self, ids: list[int], param: str, asked: int | None, default: int | None = None) -> int | None:
        """The number of tokens to generate. A default shrinks to fit; what the client asked for must fit."""
        if self.model.context_length is None:
            return default if asked is None else asked
        room, size = self.model.context_length - len(ids), f"The prompt has {len(ids)} tokens"
        if self.images:
            size += f" ({sum(image.placeholder_count for image in self.images)} of them for images)"
        if room < (0 if asked == 0 else 1):
            raise self._too_long(size, param)
        if asked and asked > room:
            raise self._too_long(f"{size} and max_tokens is {asked}, {len(ids) + asked} in all", param)
        return min(default or room, room) if asked is None else asked

    def read(self, given: PromptField, param: str, asked: int | None, default: int, *, special: bool) -> list[Prompt]:
        prompts = []
        for one in split_prompts(given, param):
            ids = self.encode(one, param, add_special_tokens=special)
            prompts.append(Prompt(ids, self.fit(ids, param, asked, default), one if isinstance(one, str) else None))
        return prompts

    def check_tokens(self, ids: Collection[int], param: str) -> None:
        # Some engines die of a token that is out of range, with every other request in the batch.
        size = max(self.tokenizer.size, self.model.vocab_size or 0)
        if ids and max(ids) >= size:
            raise InvalidRequest(f"{param} has the token {max(ids)}, outside the vocabulary of {size}", param=param)

    def _too_long(self, size: str, param: str) -> InvalidRequest:
        limit = self.model.context_length
        reason = f"but the model's context length is {limit} tokens, answer included" if limit else "which is too many"
        return InvalidRequest(f"{size}, {reason}", code="context_length_exceeded", param=param)


def split_prompts(given: PromptField, param: str, most: int = 2048) -> list[str | list[int]]:
    if isinstance(given, str):
        return [given]
    prompts = [one for one in given if not isinstance(one, int)]
    if not prompts:
        return [[token for token in given if isinstance(token, int)]]
    if len(prompts) < len(given) or len(prompts) > most:
        raise InvalidRequest(
            f"{param} must be a text, a list of tokens, or a list of up to {most} of those", param=param
        )
    return prompts
