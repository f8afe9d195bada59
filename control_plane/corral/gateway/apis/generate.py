"""/generate, in SGLang's form."""

import uuid
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

from msgspec import Meta, Struct

from corral.domain.errors import InvalidRequest
from corral.engines.inference import Logprob
from corral.gateway.apis import refusals
from corral.gateway.apis.base import BodyDecoder, Decoded, GeneratingApi
from corral.gateway.apis.openai import finite
from corral.gateway.exchange import END_OF_STREAM, sse
from corral.gateway.generation.output import Choice, Delta, joined
from corral.gateway.generation.preprocess import PreparedRequest
from corral.gateway.generation.request import (
    Alternatives,
    GenerationRequest,
    PromptField,
    RawPrompts,
    SamplingFields,
    TokenId,
)

_DEFAULT_MAX_TOKENS = 128


class SamplingParams(SamplingFields, forbid_unknown_fields=True):
    max_new_tokens: TokenId | None = None
    min_new_tokens: TokenId | None = None
    sampling_seed: int | None = None
    #: It changes nothing for a tokenizer.json, which is all that Corral loads.
    spaces_between_special_tokens: bool | None = None

    def __post_init__(self) -> None:
        self.min_tokens = self.min_new_tokens or self.min_tokens
        self.seed = self.seed if self.sampling_seed is None else self.sampling_seed


class GenerateRequest(Struct):
    text: PromptField | None = None
    input_ids: PromptField | None = None
    sampling_params: SamplingParams | None = None
    stream: bool | None = None
    return_logprob: bool | None = None
    top_logprobs_num: Alternatives | None = None
    logprob_start_len: Annotated[int, Meta(ge=-1)] | None = None
    return_text_in_logprobs: bool | None = None


_DECODER = BodyDecoder(GenerateRequest, refusals.SGLANG)


class GenerateApi(GeneratingApi):
    is_model_optional = True
    prompt_field = "text"

    @staticmethod
    def decode(body: bytes) -> Decoded:
        fields = _DECODER.decode(body)
        param, given = ("input_ids", fields.input_ids) if fields.text is None else ("text", fields.text)
        if given is None or (fields.text is not None and fields.input_ids is not None):
            raise InvalidRequest("Give either text or input_ids", param="text")
        sampling = fields.sampling_params or SamplingParams()
        request = GenerationRequest(
            RawPrompts(given, param, _DEFAULT_MAX_TOKENS),
            sampling,
            sampling.max_new_tokens,
            bool(fields.stream),
            logprobs=(fields.top_logprobs_num or 0) if fields.return_logprob else None,
            prompt_logprobs=bool(fields.return_logprob) and fields.logprob_start_len not in (None, -1),
            prompt_logprobs_param="logprob_start_len",
        )
        has_many_prompts = isinstance(given, list) and bool(given) and not isinstance(given[0], int)
        return request, partial(GenerateEncoder, request=fields, has_many_prompts=has_many_prompts)


class GenerateEncoder:
    def __init__(self, prepared: PreparedRequest, request: GenerateRequest, *, has_many_prompts: bool) -> None:
        self.id = uuid.uuid4().hex
        self._prepared = prepared
        self._request = request
        self._is_batch = has_many_prompts or prepared.n > 1
        self._so_far: dict[int, Delta] = {}

    def opening(self, choices: Sequence[Choice]) -> bytes:
        return b""

    def chunk(self, choice: Choice, delta: Delta) -> bytes:
        """As SGLang's, each event has the whole output so far."""
        output = self._so_far[choice.index] = delta if delta.is_first else joined([self._so_far[choice.index], delta])
        return sse(self._result(choice, output) | ({"index": choice.index} if self._is_batch else {}))

    def closing(self, choices: Sequence[Choice]) -> bytes:
        return END_OF_STREAM

    def whole(self, choices: Sequence[Choice], outputs: Sequence[Delta]) -> Any:
        results = list(map(self._result, choices, outputs))
        return results if self._is_batch else results[0]

    def _result(self, choice: Choice, output: Delta) -> dict[str, Any]:
        endings: dict[str, dict[str, Any]] = {
            "stop": {"matched": choice.matched_stop},
            "length": {"length": choice.tokens},
        }
        info: dict[str, Any] = {
            "id": f"{self.id}-{choice.index:03}" if self._is_batch else self.id,
            "finish_reason": choice.finish_reason and {"type": choice.finish_reason, **endings[choice.finish_reason]},
            "matched_stop": choice.matched_stop,
            "prompt_tokens": choice.prompt_tokens,
            "completion_tokens": choice.tokens,
            "cached_tokens": choice.cached_tokens,
        }
        if self._request.return_logprob:
            info |= self._logprobs("input", output.prompt_logprobs[self._request.logprob_start_len :])
            info |= self._logprobs("output", output.logprobs)
        return {"text": output.text, "output_ids": output.ids, "meta_info": info}

    def _logprobs(self, side: str, entries: Sequence[Logprob]) -> dict[str, Any]:
        found: dict[str, Any] = {
            f"{side}_token_logprobs": [self._triple(entry.token, entry.value) for entry in entries]
        }
        if self._request.top_logprobs_num:
            found[f"{side}_top_logprobs"] = [
                [self._triple(*other) for other in entry.alternatives] or None for entry in entries
            ]
        return found

    def _triple(self, token: int, value: float | None) -> tuple[float | None, int, str | None]:
        wants_text, tokenizer = self._request.return_text_in_logprobs, self._prepared.preprocessor.tokenizer
        return finite(value), token, tokenizer.token_bytes(token).decode(errors="replace") if wants_text else None
