"""What a chat template can show, found by rendering small conversations. Many drop the rest without a word."""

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
class CallStyle:
    """The form in which a template wants earlier tool calls."""

    arguments_as_text: bool
    null_content: bool
    #: Mistral's want nine letters and digits.
    short_ids: bool


@dataclass(frozen=True)
class Abilities:
    system: bool
    tools: bool
    needs_descriptions: bool
    #: None if it shows no calls.
    calls: CallStyle | None
    parallel_calls: bool


@lru_cache(maxsize=64)
def wants_parts(template: ChatTemplate) -> bool:
    """Whether it shows a message's text only if that is a list of parts, as some vision models' do."""
    return not _shows(template, "Hello", [_USER]) and _shows(template, "Hello", [with_parts(_USER)])


@lru_cache(maxsize=64)
def shows_images(template: ChatTemplate, image_text: str) -> bool:
    content = [{"type": "image"}, {"type": "text", "text": "Hello"}]
    return _shows(template, image_text, [{"role": "user", "content": content}])


@lru_cache(maxsize=64)
def find_abilities(template: ChatTemplate) -> Abilities:
    def shows(words: str, messages: Sequence[Message], tool: dict[str, Any] = _TOOL) -> bool:
        return _shows(template, words, [*map(with_parts, messages)] if wants_parts(template) else messages, [tool])

    styles = (CallStyle(*flags) for flags in product((False, True), repeat=3))
    style = next((style for style in styles if shows("probe_value_0", _history(style, 1))), None)
    return Abilities(
        system=shows("probe_system", [{"role": "system", "content": "probe_system"}, _USER]),
        tools=shows("probe_tool", [_USER]),
        needs_descriptions=not shows("probe_tool", [_USER], _BARE_TOOL),
        calls=style,
        parallel_calls=style is not None and shows("probe_value_1", _history(style, 2)),
    )


def _shows(
    template: ChatTemplate, words: str, messages: Sequence[Message], tools: list[dict[str, Any]] | None = None
) -> bool:
    try:
        return words in template.render([*messages], {"tools": tools, "add_generation_prompt": True})
    except InvalidRequest:
        return False


def _history(style: CallStyle, count: int) -> list[Message]:
    calls: list[dict[str, Any]] = []
    for number in range(count):
        arguments = (
            f'{{"key": "probe_value_{number}"}}' if style.arguments_as_text else {"key": f"probe_value_{number}"}
        )
        call_id = f"probe000{number}" if style.short_ids else f"call_of_the_probe_{number}"
        calls.append({"id": call_id, "type": "function", "function": {"name": "probe_tool", "arguments": arguments}})
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "done"} for call in calls]
    return [_USER, {"role": "assistant", "content": None if style.null_content else "", "tool_calls": calls}, *results]
