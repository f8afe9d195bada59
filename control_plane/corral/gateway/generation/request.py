"""The one typed request that every generating API decodes to."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from corral.domain.engine_errors import Unsupported
from corral.domain.errors import InvalidRequest
from corral.engines.inference import Constraint, Sampling
from corral.prompts.constraints import MAX_GRAMMAR_CHARACTERS, Schema, check_schemas
from corral.prompts.parsers.base import load_json
from corral.prompts.template import Message

TokenId = Annotated[int, Meta(ge=0, lt=2**31)]
TokenCount = Annotated[int, Meta(ge=1, lt=2**31)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Stop = Annotated[str, Meta(max_length=1024)]
Grammar = Annotated[str, Meta(min_length=1, max_length=MAX_GRAMMAR_CHARACTERS)]
SchemaText = Annotated[str, Meta(max_length=MAX_GRAMMAR_CHARACTERS)]

#: One text, one list of tokens, or a list of either.
PromptField = str | list[str | TokenId | list[TokenId]]
Tool = dict[str, Any]

# As vLLM and llama.cpp read it.
_RANDOM_SEED = -1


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
    bad_words: Annotated[list[Stop], Meta(max_length=128)] | None = None
    allowed_token_ids: Annotated[list[TokenId], Meta(min_length=1, max_length=1024)] | None = None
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
        if self.seed == _RANDOM_SEED:
            del chosen["seed"]
        if chosen.get("top_p") == 0:
            # Engines refuse a top_p of 0, by which OpenAI means the likeliest token alone.
            chosen |= {"top_k": 1, "top_p": 1.0}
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


@dataclass(slots=True)
class Chat:
    #: In OpenAI's form.
    messages: list[Message]
    tools: list[Tool]
    tool_choice: str | dict[str, Any] | None
    parallel_tool_calls: bool
    template_variables: dict[str, Any]
    separate_reasoning: bool
    add_generation_prompt: bool
    continue_final_message: bool


@dataclass(slots=True)
class RawPrompts:
    """Texts or token ids, to which no chat template is applied."""

    given: PromptField
    #: The client's field, for errors.
    param: str
    default_max_tokens: int
    add_special_tokens: bool = True


@dataclass(slots=True)
class GenerationRequest:
    input: Chat | RawPrompts
    fields: SamplingFields
    max_tokens: int | None
    stream: bool
    #: How many alternatives come with each token's logprob. None for no logprobs.
    logprobs: int | None = None
    prompt_logprobs: bool = False
    #: The client's field that asked for them.
    prompt_logprobs_param: str = "echo"


def schema_constraint(schema: str | Schema, param: str) -> Constraint:
    try:
        document = load_json(schema) if isinstance(schema, str) else schema
    except ValueError as error:
        raise InvalidRequest(f"{param} is not JSON: {error}", code="invalid_json_schema", param=param) from None
    check_schemas([document], param)
    return Constraint("json_schema", msgspec.json.encode(document).decode(), param)


def unsupported(param: str, what: str) -> Unsupported:
    return Unsupported(f"{what} is not supported for models served over gRPC", param=param)
