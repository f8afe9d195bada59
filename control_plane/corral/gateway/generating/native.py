"""/generate, in SGLang's form."""

import uuid
from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct

from corral.domain.errors import InvalidRequest
from corral.engines.generation import Logprob
from corral.gateway.exchange import END_OF_STREAM, sse
from corral.gateway.generating.choice import Choice, Delta, joined
from corral.gateway.generating.fields import Alternatives, Refusals, SamplingFields, TokenId, refuse_fields
from corral.gateway.generating.openai_writers import finite
from corral.gateway.generating.prompts import PromptField, PromptReader
from corral.gateway.generating.task import Task
from corral.gateway.request import decode_body

_DEFAULT_MAX_TOKENS = 128
_REFUSALS: Refusals = {
    **dict.fromkeys(("image_data", "video_data", "audio_data", "input_embeds", "token_ids_logprob"), ([],)),
    **dict.fromkeys(("lora_path", "custom_logit_processor", "session_params"), ()),
    "return_hidden_states": (False,),
}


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


def prepare(body: bytes, reader: PromptReader) -> tuple[Task, "NativeWriter"]:
    refuse_fields(body, _REFUSALS)
    request = decode_body(body, GenerateRequest)
    param, given = ("input_ids", request.input_ids) if request.text is None else ("text", request.text)
    if given is None or (request.text is not None and request.input_ids is not None):
        raise InvalidRequest("Give either text or input_ids", param="text")
    fields = request.sampling_params or SamplingParams()
    sampling = fields.sampling(
        reader.model.sampling_defaults,
        constraint=fields.constraint(),
        logprobs=(request.top_logprobs_num or 0) if request.return_logprob else None,
        prompt_logprobs=bool(request.return_logprob) and request.logprob_start_len not in (None, -1),
    )
    prompts = reader.read(given, param, fields.max_new_tokens, _DEFAULT_MAX_TOKENS, special=True)
    task = Task(reader, prompts, fields, sampling, bool(request.stream))
    is_batch = task.n > 1 or not (isinstance(given, str) or isinstance(given[0], int))
    return task, NativeWriter(task, request, is_batch=is_batch)


class NativeWriter:
    def __init__(self, task: Task, request: GenerateRequest, *, is_batch: bool) -> None:
        self.id = uuid.uuid4().hex
        self._task = task
        self._request = request
        self._is_batch = is_batch
        self._so_far: dict[int, Delta] = {}

    def opening(self, choices: Sequence[Choice]) -> bytes:
        return b""

    def chunk(self, choice: Choice, delta: Delta) -> bytes:
        """As SGLang's, each event has the whole answer so far."""
        answer = self._so_far[choice.index] = delta if delta.is_first else joined([self._so_far[choice.index], delta])
        return sse(self._result(choice, answer) | ({"index": choice.index} if self._is_batch else {}))

    def closing(self, choices: Sequence[Choice]) -> bytes:
        return END_OF_STREAM

    def whole(self, choices: Sequence[Choice], answers: Sequence[Delta]) -> Any:
        results = list(map(self._result, choices, answers))
        return results if self._is_batch else results[0]

    def _result(self, choice: Choice, answer: Delta) -> dict[str, Any]:
        endings: dict[str, dict[str, Any]] = {
            "stop": {"matched": choice.matched_stop},
            "length": {"length": choice.tokens},
        }
        info: dict[str, Any] = {
            "id": f"{self.id}-{choice.index:03}" if self._is_batch else self.id,
            "finish_reason": choice.finish_reason and {"type": choice.finish_reason, **endings[choice.finish_reason]},
            "matched_stop": choice.matched_stop,
            "prompt_tokens": len(choice.prompt.ids),
            "completion_tokens": choice.tokens,
            "cached_tokens": choice.cached_tokens,
        }
        if self._request.return_logprob:
            info |= self._logprobs("input", answer.prompt_logprobs[self._request.logprob_start_len :])
            info |= self._logprobs("output", answer.logprobs)
        return {"text": answer.text, "output_ids": answer.ids, "meta_info": info}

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
        wants_text, tokenizer = self._request.return_text_in_logprobs, self._task.reader.tokenizer
        return finite(value), token, tokenizer.token_bytes(token).decode(errors="replace") if wants_text else None
