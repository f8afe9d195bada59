"""A chat template's capabilities, found by rendering test conversations. Many silently drop what they lack."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any

from corral.domain.errors import InvalidRequest
from corral.prompts.content import with_parts
from corral.prompts.template import ChatTemplate, Message

_USER = {"role": "user", "content": "Hello"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": ""}}, "required": ["key"]}
_BARE_TOOL = {"type": "function", "function": {"name": "probe_tool", "parameters": _PARAMETERS}}
_TOOL = {"type": "function", "function": {"name": "probe_tool", "description": "", "parameters": _PARAMETERS}}


@dataclass(frozen=True)
class ToolCallStyle:
    """The form in which a template wants earlier tool calls."""

    arguments_as_text: bool
    null_content: bool
    #: Mistral's templates require call ids of nine letters and digits.
    short_ids: bool


@dataclass(frozen=True)
class TemplateCapabilities:
    system: bool
    tools: bool
    needs_descriptions: bool
    #: None if the template does not render tool calls.
    calls: ToolCallStyle | None
    parallel_calls: bool


@lru_cache(maxsize=64)
def needs_content_parts(template: ChatTemplate) -> bool:
    """Whether the template renders text only from a list of content parts, as some vision models' templates do."""
    return not _renders(template, "Hello", [_USER]) and _renders(template, "Hello", [with_parts(_USER)])


@lru_cache(maxsize=64)
def renders_images(template: ChatTemplate, image_text: str) -> bool:
    content = [{"type": "image"}, {"type": "text", "text": "Hello"}]
    return _renders(template, image_text, [{"role": "user", "content": content}])


@lru_cache(maxsize=64)
def detect_capabilities(template: ChatTemplate) -> TemplateCapabilities:
    def renders(expected: str, messages: Sequence[Message], tool: dict[str, Any] = _TOOL) -> bool:
        adapted = [*map(with_parts, messages)] if needs_content_parts(template) else messages
        return _renders(template, expected, adapted, [tool])

    styles = (ToolCallStyle(*flags) for flags in product((False, True), repeat=3))
    style = next((style for style in styles if renders("probe_value_0", _history(style, 1))), None)
    return TemplateCapabilities(
        system=renders("probe_system", [{"role": "system", "content": "probe_system"}, _USER]),
        tools=renders("probe_tool", [_USER]),
        needs_descriptions=not renders("probe_tool", [_USER], _BARE_TOOL),
        calls=style,
        parallel_calls=style is not None and renders("probe_value_1", _history(style, 2)),
    )


def _renders(
    template: ChatTemplate, expected: str, messages: Sequence[Message], tools: list[dict[str, Any]] | None = None
) -> bool:
    try:
        return expected in template.render([*messages], {"tools": tools, "add_generation_prompt": True})
    except InvalidRequest:
        return False


def _history(style: ToolCallStyle, count: int) -> list[Message]:
    calls: list[dict[str, Any]] = []
    for number in range(count):
        value = f"probe_value_{number}"
        arguments = f'{{"key": "{value}"}}' if style.arguments_as_text else {"key": value}
        call_id = f"probe000{number}" if style.short_ids else f"call_of_the_probe_{number}"
        calls.append({"id": call_id, "type": "function", "function": {"name": "probe_tool", "arguments": arguments}})
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "done"} for call in calls]
    return [_USER, {"role": "assistant", "content": None if style.null_content else "", "tool_calls": calls}, *results]
