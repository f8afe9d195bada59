"""From a Responses request to a chat request."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from corral.domain.errors import InvalidRequest
from corral.gateway.apis.chat import ChatRequest
from corral.gateway.apis.openai import OPENAI_REFUSALS
from corral.gateway.apis.responses.input_items import to_messages
from corral.gateway.apis.responses.tools import Json, Tools, unsupported
from corral.gateway.generation.request import Alternatives, TokenCount
from corral.gateway.request import decode_body

_REFUSED = ("background", "context_management", "conversation", "moderation", "prompt", "prompt_logprobs")
# Engines take their sampling fields on this route too, so a chat's fields are kept, except those that are made here.
_KEPT = frozenset((*ChatRequest.__struct_fields__, *OPENAI_REFUSALS, "cache_salt")) - {
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "stream_options", "logprobs", "top_logprobs", "n")
}


class Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "answer"
    description: str | None = None
    schema: Json | None = None
    strict: bool | None = None


class Text(Struct):
    format: Format | None = None
    verbosity: str | None = None


class Reasoning(Struct):
    effort: str | None = None
    summary: str | None = None


class ResponsesRequest(Struct, kw_only=True):
    model: str
    input: str | list[Json] = []
    instructions: str | None = None
    stream: bool | None = None
    store: bool | None = None
    max_output_tokens: TokenCount | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    n: Annotated[int, Meta(ge=1, le=1)] | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    text: Text | None = None
    reasoning: Reasoning | None = None
    include: list[str] | None = None
    include_reasoning: bool | None = None
    top_logprobs: Alternatives | None = None
    chat_template_kwargs: Json | None = None
    metadata: Json | None = None
    max_tool_calls: int | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in (self.include or ())


@dataclass(frozen=True)
class Translation:
    #: Without its input, which the chat has.
    request: ResponsesRequest
    tools: Tools


def translate(body: bytes, *, keeps_places: bool, takes_template_variables: bool) -> tuple[Translation, bytes]:
    """Returns the chat's body too. With `keeps_places`, it is not for HTTP engines."""
    given = decode_body(body, dict[str, msgspec.Raw])
    for name in _REFUSED:
        if name in given and bytes(given[name]) not in (b"null", b"false", b"[]", b"{}"):
            raise unsupported(name, "This field")
    request, tools = decode_body(body, ResponsesRequest), Tools()
    tools.add(request.tools or [], "tools")
    items = [{"role": "user", "content": request.input}] if isinstance(request.input, str) else request.input
    if not (messages := to_messages(request.instructions, items, tools, keeps_places=keeps_places)):
        raise InvalidRequest("The field 'input' is required", code="missing_required_parameter", param="input")
    effort = request.reasoning and request.reasoning.effort
    made: dict[str, Any] = {
        "model": request.model,
        "messages": messages,
        "max_tokens": request.max_output_tokens,
        "reasoning_effort": effort,
        "response_format": _response_format(request.text.format if request.text else None),
        **_tool_fields(request, tools),
    }
    if effort == "none" and takes_template_variables:
        switches = dict.fromkeys(("enable_thinking", "thinking"), False)
        made["chat_template_kwargs"] = switches | (request.chat_template_kwargs or {})
    if request.stream:
        made["stream_options"] = {"include_usage": True}
    if request.wants_logprobs:
        made |= {"logprobs": True, "top_logprobs": request.top_logprobs}
    chat = {name: value for name, value in given.items() if name in _KEPT}
    chat |= {name: value for name, value in made.items() if value is not None}
    request.input = []
    return Translation(request, tools), msgspec.json.encode(chat)


def _tool_fields(request: ResponsesRequest, tools: Tools) -> Json:
    choice = tools.chat_choice(request.tool_choice or "auto")
    if functions := tools.functions:
        return {"tools": functions, "tool_choice": choice, "parallel_tool_calls": request.parallel_tool_calls}
    if choice == "required":
        raise InvalidRequest("tool_choice is required, and there are no tools that can be called", param="tool_choice")
    return {}


def _response_format(wanted: Format | None) -> Json | None:
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return {"type": "json_object"}
    if wanted.schema is None:
        raise InvalidRequest("text.format needs its schema", param="text.format.schema")
    fields = {"name": wanted.name, "description": wanted.description, "schema": wanted.schema, "strict": wanted.strict}
    return {"type": "json_schema", "json_schema": {name: value for name, value in fields.items() if value is not None}}
