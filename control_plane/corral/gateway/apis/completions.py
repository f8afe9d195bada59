"""/v1/completions"""

import codecs
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from corral.domain.errors import InvalidRequest
from corral.engines.inference import Logprob
from corral.gateway.apis.base import BodyDecoder, Decoded, GeneratingApi
from corral.gateway.apis.openai import (
    OPENAI_REFUSALS,
    LogprobCounts,
    OpenAiEncoder,
    OpenAiFields,
    StreamOptions,
    ending_fields,
    finite,
)
from corral.gateway.generation.output import Choice, Delta
from corral.gateway.generation.preprocess import PreparedRequest
from corral.gateway.generation.request import Alternatives, GenerationRequest, PromptField, RawPrompts, TokenId

_DEFAULT_MAX_TOKENS = 16


class CompletionRequest(OpenAiFields):
    prompt: PromptField
    max_tokens: TokenId | None = None
    max_completion_tokens: TokenId | None = None
    logprobs: Alternatives | None = None
    echo: bool | None = None
    add_special_tokens: bool = True


_DECODER = BodyDecoder(CompletionRequest, {**OPENAI_REFUSALS, "tools": ([],), "top_logprobs": (0,)})


class CompletionsApi(GeneratingApi):
    @staticmethod
    def decode(body: bytes) -> Decoded:
        fields = _DECODER.decode(body)
        max_tokens = fields.max_tokens if fields.max_completion_tokens is None else fields.max_completion_tokens
        if max_tokens == 0 and not fields.echo:
            raise InvalidRequest("max_tokens must be at least 1, unless echo is set", param="max_tokens")
        request = GenerationRequest(
            RawPrompts(fields.prompt, "prompt", _DEFAULT_MAX_TOKENS, fields.add_special_tokens),
            fields,
            max_tokens,
            bool(fields.stream),
            fields.engine_logprobs(fields.logprobs),
            prompt_logprobs=fields.prompt_logprobs is not None or (bool(fields.echo) and fields.logprobs is not None),
            prompt_logprobs_param="echo" if fields.prompt_logprobs is None else "prompt_logprobs",
        )
        counts = LogprobCounts(fields.logprobs, fields.prompt_logprobs)
        return request, partial(CompletionEncoder, options=fields.stream_options, echo=bool(fields.echo), counts=counts)


class CompletionEncoder(OpenAiEncoder):
    def __init__(
        self,
        prepared: PreparedRequest,
        options: StreamOptions | None,
        *,
        echo: bool,
        counts: LogprobCounts | None = None,
    ) -> None:
        super().__init__(prepared, options, "cmpl", ("text_completion", "text_completion"), counts)
        self._echo = echo
        self._offsets: dict[int, _Offset] = defaultdict(_Offset)

    def opening(self, choices: Sequence[Choice]) -> bytes:
        return b""

    def chunk(self, choice: Choice, delta: Delta) -> bytes:
        content = self._content(choice, delta)
        events = self._event(choice, content) if content["text"] or delta.logprobs else b""
        return events + self._event(choice, {"text": "", **ending_fields(choice)}) if choice.finish_reason else events

    def _content(self, choice: Choice, delta: Delta) -> dict[str, Any]:
        text, entries = delta.text, [*(delta.prompt_logprobs if self._echo else ()), *delta.logprobs]
        if self._echo and delta.is_first:
            prompt, skip = choice.prompt, self._prepared.fields.skip_special_tokens is not False
            text = (prompt.text or self._tokenizer.decode(prompt.ids, skip_special_tokens=skip)) + text
        logprobs = None if self._counts.output is None else self._logprobs(entries, self._offsets[choice.index])
        return {"text": text, "logprobs": logprobs, **self._prompt_logprobs(delta)}

    def _logprobs(self, entries: Sequence[Logprob], offset: "_Offset") -> dict[str, Any]:
        hidden, read = self._prepared.hidden_tokens, self._tokenizer.token_bytes
        return {
            "tokens": [self._name(entry.token) for entry in entries],
            "token_logprobs": [finite(entry.value) for entry in entries],
            "top_logprobs": [None if entry.value is None else self._alternatives(entry) for entry in entries],
            "text_offset": [offset.advance(b"" if entry.token in hidden else read(entry.token)) for entry in entries],
        }

    def _alternatives(self, entry: Logprob) -> dict[str, float | None]:
        shown = [*entry.alternatives[: self._counts.output], (entry.token, entry.value)]
        return {self._name(token): finite(value) for token, value in shown}

    def _name(self, token: int) -> str:
        raw = self._tokenizer.token_bytes(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


class _Offset:
    """Counts characters, of which a token may have only a part."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._characters = 0

    def advance(self, raw: bytes) -> int:
        start, self._characters = self._characters, self._characters + len(self._decoder.decode(raw))
        return start
