"""Reading an HTTP engine's token counts where a search for their names would find the wrong ones.

A Responses object repeats the client's tools and metadata, and a batch has counts for each of its prompts.
"""

from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec import Struct

from corral.gateway.request import ClientRequest


class Counts(NamedTuple):
    prompt: int
    cached: int | None
    output: int


class _Details(Struct, gc=False):
    cached_tokens: int | None = None


class _Usage(Struct, gc=False):
    """Under OpenAI's two sets of names, and SGLang's."""

    id: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: _Details | None = None

    @property
    def counts(self) -> Counts:
        details = self.prompt_tokens_details or self.input_tokens_details
        prompt, output = self.prompt_tokens or self.input_tokens, self.completion_tokens or self.output_tokens
        return Counts(prompt or 0, details.cached_tokens if details else self.cached_tokens, output or 0)


class _Choice(Struct, gc=False):
    index: int | None = None


class _Document(Struct, gc=False):
    usage: _Usage | None = None
    meta_info: _Usage | None = None
    response: "_Document | None" = None
    choices: list[_Choice] | None = None
    index: int | None = None


_DECODER = msgspec.json.Decoder(_Document | list[_Document])


def needs_reader(request: ClientRequest) -> bool:
    return request.choices > 1 or request.path.startswith("/v1/responses")


class UsageReader:
    def __init__(self) -> None:
        #: The latest counts of each choice or prompt. Those of the whole request are under None.
        self._parts: dict[object, Counts] = {}

    def read_whole(self, body: bytes) -> Counts | None:
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            found = _DECODER.decode(body)
            for part, document in enumerate(found) if isinstance(found, list) else [(None, found)]:
                self._take(part, document)
        return self._total()

    def read_events(self, events: bytes) -> Counts | None:
        for line in events.splitlines():
            if line.startswith(b"data:") and b'_tokens"' in line:
                with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
                    if isinstance(event := _DECODER.decode(line.removeprefix(b"data:")), _Document):
                        self._take(_part_of(event), event.response or event)
        return self._total()

    def _take(self, part: object, document: _Document) -> None:
        if (usage := document.usage or document.meta_info) and usage.counts.prompt > 0:
            self._parts[part] = usage.counts

    def _total(self) -> Counts | None:
        if None in self._parts or not (parts := self._parts.values()):
            return self._parts.get(None)
        cached = [part.cached for part in parts if part.cached is not None]
        return Counts(sum(p.prompt for p in parts), sum(cached) if cached else None, sum(p.output for p in parts))


def _part_of(event: _Document) -> object:
    if event.meta_info:
        return event.meta_info.id if event.index is None else event.index
    return event.choices[0].index if event.choices else None
