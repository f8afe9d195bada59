"""OpenAI requests as they are read for workers that take token ids."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from corral.domain.errors import InvalidRequest
from corral.engines.base import Sampling
from corral.gateway.request import InferenceRequest, decode_body

_LEGACY_MAX_TOKENS = 16
#: Fields that would change the answer and cannot be honoured, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "audio": (),
    "best_of": (1,),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "ebnf": (),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "include_stop_str_in_output": (False,),
    "json_schema": (),
    "logprobs": (False,),
    "n": (1,),
    "no_stop_trim": (False,),
    "regex": (),
    "response_format": ({"type": "text"},),
    "skip_special_tokens": (True,),
    "structured_outputs": (),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
}

TokenId = Annotated[int, Meta(ge=0, lt=2**31)]
TokenCount = Annotated[int, Meta(ge=1, lt=2**31)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Stop = Annotated[str, Meta(max_length=1024)]


class StreamOptions(Struct):
    include_usage: bool | None = None


class GenerationFields(Struct, kw_only=True):
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=64)] | None = None
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    min_tokens: TokenId | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=100)] | None = None
    seed: int | None = None
    logit_bias: dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    stop_token_ids: list[TokenId] | None = None
    ignore_eos: bool | None = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def sampling(self, defaults: dict[str, float], max_tokens: int | None) -> Sampling:
        """The client's value, else the model's default."""

        def chosen(name: str) -> Any:
            given = getattr(self, name)
            return defaults.get(name) if given is None else given

        top_k, top_p = chosen("top_k"), chosen("top_p")
        if top_p == 0:
            # Engines refuse a top_p of 0, by which OpenAI means the likeliest token alone.
            top_k, top_p = 1, 1.0
        return Sampling(
            max_tokens=max_tokens,
            min_tokens=self.min_tokens or 0,
            temperature=chosen("temperature"),
            top_p=top_p,
            top_k=None if top_k is None else int(top_k),
            min_p=chosen("min_p"),
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            repetition_penalty=chosen("repetition_penalty"),
            seed=self.seed,
            logit_bias=self.logit_bias or {},
            stop_token_ids=tuple(self.stop_token_ids or ()),
            ignore_eos=bool(self.ignore_eos),
        )


class ChatRequest(GenerationFields):
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)]

    def template_messages(self) -> list[dict[str, Any]]:
        return [_flattened(message, f"messages[{index}]") for index, message in enumerate(self.messages)]


class CompletionRequest(GenerationFields):
    prompt: str | list[Any]

    @property
    def token_limit(self) -> int:
        return super().token_limit or _LEGACY_MAX_TOKENS

    def prompt_text(self) -> str:
        match self.prompt:
            case str(text) | [str(text)]:
                return text
        raise _unsupported("prompt", "A prompt that is not one string")


def parse(request: InferenceRequest) -> ChatRequest | CompletionRequest:
    fields = decode_body(request.body, dict[str, msgspec.Raw])
    for name in sorted(fields.keys() & _UNSUPPORTED.keys()):
        value = decode_body(bytes(fields[name]), object)
        # By type too, since 0 == False, and `logprobs: 0` does ask for something.
        if value is not None and not any(value == v and type(value) is type(v) for v in _UNSUPPORTED[name]):
            raise _unsupported(name, f"The field {name!r}")
    if request.is_chat:
        return decode_body(request.body, ChatRequest)
    return decode_body(request.body, CompletionRequest)


def _flattened(message: dict[str, Any], place: str) -> dict[str, Any]:
    role, content = message.get("role"), message.get("content")
    if role not in ("system", "developer", "user", "assistant", "tool"):
        raise InvalidRequest(f"{place}.role must be system, developer, user, assistant or tool", param=f"{place}.role")
    if message.get("tool_calls"):
        raise _unsupported(f"{place}.tool_calls", "A message with tool calls")
    if isinstance(content, list):
        content = "\n".join(_part_text(part, f"{place}.content[{index}]") for index, part in enumerate(content))
    elif content is None and role == "assistant":
        content = ""
    elif not isinstance(content, str):
        raise InvalidRequest(f"{place}.content must be a string or a list of parts", param=f"{place}.content")
    return message | {"role": "system" if role == "developer" else role, "content": content}


def _part_text(part: Any, place: str) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise _unsupported(place, f"A content part of type {kind[:40]!r}")
    raise InvalidRequest(f'{place} must look like {{"type": "text", "text": "..."}}', param=place)


def _unsupported(param: str, what: str) -> InvalidRequest:
    message = f"{what} is not supported for models served over gRPC"
    return InvalidRequest(message, code="unsupported_parameter", param=param)
