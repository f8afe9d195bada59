"""What OpenAI's chat and completions APIs have in common."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from corral.domain.errors import InvalidRequest
from corral.engines.inference import Constraint
from corral.gateway.apis.base import Refusals
from corral.gateway.exchange import END_OF_STREAM, sse
from corral.gateway.generation.output import Choice, Delta, count_prompts
from corral.gateway.generation.preprocess import PreparedRequest
from corral.gateway.generation.request import SamplingFields, schema_constraint
from corral.prompts.constraints import Schema

# JSON has no infinity. OpenAI writes this for a token that cannot be chosen.
_MIN_LOGPROB = -9999.0

OPENAI_REFUSALS: Refusals = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "documents": ([],),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "guided_choice": (),
    "image_data": ([],),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "lora_path": (),
    "modalities": (["text"],),
    "prompt_logprobs": (),
    "structured_outputs": (),
    "suffix": ("",),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "web_search_options": (),
    "length_penalty": (1,),
    "typical_p": (1,),
    "min_new_tokens": (0,),
    **dict.fromkeys(
        (
            "custom_logit_processor",
            "logits_processors",
            "sampling_seed",
            "stop_regex",
            "structural_tag",
            "thinking_token_budget",
        ),
        (),
    ),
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

    def _constraints(self) -> list[Constraint]:
        wanted, others = self.response_format, super()._constraints()
        if wanted is None or wanted.type == "text":
            return others
        if wanted.type == "json_object":
            return [Constraint("json_schema", '{"type":"object"}', "response_format"), *others]
        if wanted.json_schema is None:
            raise InvalidRequest("response_format needs its json_schema", param="response_format.json_schema")
        return [schema_constraint(wanted.json_schema.schema, "response_format"), *others]


class OpenAiEncoder(ABC):
    def __init__(
        self, prepared: PreparedRequest, options: StreamOptions | None, id_prefix: str, kinds: tuple[str, str]
    ) -> None:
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
    reason = "tool_calls" if choice.calls and choice.finish_reason == "stop" else choice.finish_reason
    return {"finish_reason": reason, "matched_stop": choice.matched_stop}
