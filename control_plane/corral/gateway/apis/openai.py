"""What OpenAI's chat and completions APIs have in common."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from corral.domain.errors import InvalidRequest
from corral.engines.inference import Constraint, Logprob
from corral.gateway.apis import refusals
from corral.gateway.apis.structured_outputs import StructuredOutputs
from corral.gateway.exchange import END_OF_STREAM, sse
from corral.gateway.generation.output import Choice, Delta, count_prompts
from corral.gateway.generation.preprocess import PreparedRequest
from corral.gateway.generation.request import Alternatives, SamplingFields, schema_constraint
from corral.prompts.constraints import Schema

# JSON has no infinity. OpenAI writes this for a token that cannot be chosen.
_MIN_LOGPROB = -9999.0

OPENAI_REFUSALS = {
    **refusals.OPENAI,
    **refusals.VLLM,
    **refusals.SGLANG,
    **refusals.SGLANG_SAMPLING,
    **refusals.LLAMA_CPP,
}


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(Struct):
    schema: Schema


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class OpenAiFields(SamplingFields, kw_only=True):
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    prompt_logprobs: Alternatives | None = None

    def engine_logprobs(self, of_output: int | None) -> int | None:
        """Engines are asked for one number of alternatives, for the prompt and the output alike."""
        if self.prompt_logprobs is None:
            return of_output
        if self.stream:
            raise InvalidRequest("prompt_logprobs cannot be streamed", param="prompt_logprobs")
        return max(self.prompt_logprobs, of_output or 0)

    def _constraints(self) -> list[Constraint]:
        wanted, others = self.response_format, super()._constraints()
        if self.structured_outputs:
            others.append(self.structured_outputs.constraint())
        if wanted is None or wanted.type == "text":
            return others
        if wanted.type == "json_object":
            return [Constraint("json_schema", '{"type":"object"}', "response_format"), *others]
        if wanted.json_schema is None:
            raise InvalidRequest("response_format needs its json_schema", param="response_format.json_schema")
        return [schema_constraint(wanted.json_schema.schema, "response_format"), *others]


class LogprobCounts(NamedTuple):
    """How many alternatives the client gets with each token. None for no logprobs."""

    output: int | None
    prompt: int | None = None


class OpenAiEncoder(ABC):
    def __init__(
        self,
        prepared: PreparedRequest,
        options: StreamOptions | None,
        id_prefix: str,
        kinds: tuple[str, str],
        counts: LogprobCounts | None = None,
    ) -> None:
        self._counts = counts or LogprobCounts(prepared.sampling.logprobs)
        self.id = f"{id_prefix}-{uuid.uuid4().hex}"
        self._prepared = prepared
        self._tokenizer = prepared.preprocessor.tokenizer
        self._options = options or StreamOptions()
        head = {"id": self.id, "created": int(time.time()), "model": prepared.preprocessor.model.id}
        self._whole_head, self._chunk_head = ({**head, "object": kind} for kind in kinds)

    @abstractmethod
    def _content(self, choice: Choice, delta: Delta) -> dict[str, Any]:
        """A choice's fields, for a response that is not streamed."""

    def whole(self, choices: Sequence[Choice], outputs: Sequence[Delta]) -> dict[str, Any]:
        contents = [
            {"index": choice.index, **self._content(choice, output), **ending_fields(choice)}
            for choice, output in zip(choices, outputs, strict=True)
        ]
        return {**self._whole_head, "choices": contents, "usage": self._usage(choices)}

    def closing(self, choices: Sequence[Choice]) -> bytes:
        if not self._options.include_usage:
            return END_OF_STREAM
        return sse({**self._chunk_head, "choices": [], "usage": self._usage(choices)}) + END_OF_STREAM

    def _event(self, choice: Choice, content: dict[str, Any]) -> bytes:
        event = {
            **self._chunk_head,
            "choices": [{"index": choice.index, "logprobs": None, "finish_reason": None, **content}],
        }
        if self._options.include_usage:
            event["usage"] = self._usage([choice]) if self._options.continuous_usage_stats else None
        return sse(event)

    def _prompt_logprobs(self, output: Delta) -> dict[str, Any]:
        """The `prompt_logprobs` field in vLLM's form, if it was asked for."""
        if self._counts.prompt is None:
            return {}
        return {"prompt_logprobs": [None if e.value is None else self._ranked(e) for e in output.prompt_logprobs]}

    def _ranked(self, entry: Logprob) -> dict[int, dict[str, Any]]:
        # No protocol tells the rank of a token that is not among the alternatives.
        ranks = {token: rank for rank, (token, _) in enumerate(entry.alternatives, 1)}
        shown = [(entry.token, entry.value), *entry.alternatives[: self._counts.prompt]]
        return {
            token: {
                "logprob": finite(value),
                "rank": ranks.get(token),
                "decoded_token": self._tokenizer.token_bytes(token).decode(errors="replace"),
            }
            for token, value in shown
        }

    def _usage(self, choices: Sequence[Choice]) -> dict[str, Any]:
        prompt, cached = count_prompts(choices, self._prepared.n)
        completion = sum(choice.tokens for choice in choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


def finite(logprob: float | None) -> float | None:
    return logprob if logprob is None or logprob > _MIN_LOGPROB else _MIN_LOGPROB


def ending_fields(choice: Choice) -> dict[str, Any]:
    reason = "tool_calls" if choice.has_calls and choice.finish_reason == "stop" else choice.finish_reason
    return {"finish_reason": reason, "matched_stop": choice.matched_stop}
