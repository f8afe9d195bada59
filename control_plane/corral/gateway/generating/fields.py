"""The request fields that every generating endpoint has."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from corral.domain.errors import InvalidRequest
from corral.engines.base import Unsupported
from corral.engines.generation import Constraint, Sampling
from corral.gateway.json_size import MAX_CONTAINERS
from corral.gateway.request import decode_body
from corral.prompts.constraints import MAX_GRAMMAR_CHARACTERS, Schema, check_schemas
from corral.prompts.parsing.base import load_json

TokenId = Annotated[int, Meta(ge=0, lt=2**31)]
TokenCount = Annotated[int, Meta(ge=1, lt=2**31)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Stop = Annotated[str, Meta(max_length=1024)]
Grammar = Annotated[str, Meta(min_length=1, max_length=MAX_GRAMMAR_CHARACTERS)]
SchemaText = Annotated[str, Meta(max_length=MAX_GRAMMAR_CHARACTERS)]

#: Fields that would change the answer and cannot be honoured, each with the values that ask for nothing.
Refusals = Mapping[str, tuple[Any, ...]]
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


class SamplingFields(Struct, kw_only=True):
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=64)] | None = None
    min_tokens: TokenId | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=1e-6, le=100)] | None = None
    seed: int | None = None
    logit_bias: dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    stop_token_ids: Annotated[list[TokenId], Meta(max_length=4096)] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    no_stop_trim: bool | None = None
    include_stop_str_in_output: bool | None = None
    json_schema: SchemaText | Schema | None = None
    regex: Grammar | None = None
    ebnf: Grammar | None = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    def sampling(self, defaults: Mapping[str, float], **more: Any) -> Sampling:
        """The client's value, else the model's default, else one that changes nothing."""
        chosen: dict[str, Any] = dict(defaults)
        chosen |= {name: value for name in _COPIED if (value := getattr(self, name)) is not None}
        chosen["top_k"] = max(int(chosen.get("top_k", 0)), 0)
        if chosen.get("top_p") == 0:
            # Engines refuse a top_p of 0, by which OpenAI means the likeliest token alone.
            chosen |= {"top_k": 1, "top_p": 1.0}
        chosen["stop_token_ids"] = tuple(self.stop_token_ids or ())
        return Sampling(**chosen | more)

    def constraint(self) -> Constraint | None:
        found = self._constraints()
        if len(found) > 1:
            raise InvalidRequest(f"Give {found[0].param} or {found[1].param}, not both", param=found[1].param)
        return found[0] if found else None

    def _constraints(self) -> list[Constraint]:
        found = [] if self.json_schema is None else [schema_constraint(self.json_schema, "json_schema")]
        found += [Constraint("regex", self.regex, "regex")] if self.regex else []
        return found + ([Constraint("ebnf", self.ebnf, "ebnf")] if self.ebnf else [])


_COPIED = (
    *("temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("min_tokens", "seed", "logit_bias", "ignore_eos"),
)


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


def schema_constraint(schema: str | Schema, param: str) -> Constraint:
    try:
        document = load_json(schema) if isinstance(schema, str) else schema
    except ValueError as error:
        raise InvalidRequest(f"{param} is not JSON: {error}", code="invalid_json_schema", param=param) from None
    check_schemas([document], param)
    return Constraint("json_schema", msgspec.json.encode(document).decode(), param)


def refuse_fields(body: bytes, refusals: Refusals) -> None:
    # Those in strings count too, since the arguments of tool calls are decoded as well.
    if body.count(b"[") + body.count(b"{") > MAX_CONTAINERS:
        raise InvalidRequest(f"The body has more than {MAX_CONTAINERS} brackets", code="invalid_json")
    fields = decode_body(body, dict[str, msgspec.Raw])
    for name in sorted(fields.keys() & refusals.keys()):
        value = decode_body(bytes(fields[name]), object)
        if value is not None and value not in refusals[name]:
            raise unsupported(name, f"The field {name!r}")


def unsupported(param: str, what: str) -> Unsupported:
    return Unsupported(f"{what} is not supported for models served over gRPC", param=param)
