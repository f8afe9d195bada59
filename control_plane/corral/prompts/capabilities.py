"""A chat template's capabilities, found by rendering test conversations. Many silently drop what they lack."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any

from corral.domain.errors import InvalidRequest
from corral.prompts.content import with_parts
from corral.prompts.template import ChatTemplate, Message

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "thought", "tool_plan")
_USER = {"role": "user", "content": "Hello"}
_ANSWER = {"role": "assistant", "content": "Done"}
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
    tools: bool
    needs_descriptions: bool
    #: None if the template does not render tool calls.
    calls: ToolCallStyle | None
    parallel_calls: bool
    #: Whether it renders the text of a turn that has calls.
    text_with_calls: bool
    #: The same, once a later turn has answered.
    text_with_answered_calls: bool
    #: Where it wants an earlier turn's reasoning, and whether that turn may have text and calls too.
    #: None is in the content, as a `thinking` part.
    reasoning_field: str | None
    reasoning_with_text: bool


@dataclass(frozen=True)
class RoleRules:
    """The orders of roles that a template renders whole."""

    system: bool
    several_systems: bool
    late_system: bool
    repeated_roles: bool
    assistant_first: bool
    no_user: bool
    #: Mistral Nemo's writes the system prompt only into a `user` turn that ends the conversation.
    system_without_last_user: bool
    #: Mistral's count neither calls nor results when they require `user` and `assistant` to alternate.
    user_after_result: bool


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

    def renders_beside_call(expected: str, *later: Message, **fields: Any) -> bool:
        user, turn, result = _history(style or ToolCallStyle(False, False, False), 1)
        return renders(expected, [user, turn | fields, result, *later])

    field = next(
        (name for name in _REASONING_FIELDS if renders_beside_call("probe_thought", **{name: "probe_thought"})), None
    )
    both = {"content": "probe_text", field or "reasoning_content": "probe_thought"}
    as_part = [{"type": "thinking", "thinking": "probe_thought", "probe_key": ""}]
    # A template that knows no parts may print the whole list.
    takes_part = renders_beside_call("probe_thought", content=as_part) and not renders_beside_call(
        "probe_key", content=as_part
    )
    return TemplateCapabilities(
        tools=renders("probe_tool", [_USER]),
        needs_descriptions=not renders("probe_tool", [_USER], _BARE_TOOL),
        calls=style,
        parallel_calls=style is not None and renders("probe_value_1", _history(style, 2)),
        text_with_calls=all(
            renders_beside_call(part, content="probe_text") for part in ("probe_text", "probe_value_0")
        ),
        text_with_answered_calls=renders_beside_call("probe_text", _ANSWER, _USER, content="probe_text"),
        reasoning_field=field or (None if takes_part else "reasoning_content"),
        reasoning_with_text=field is None or all(renders_beside_call(text, **both) for text in both.values()),
    )


@lru_cache(maxsize=64)
def detect_role_rules(template: ChatTemplate, has_tools: bool) -> RoleRules:
    def rendered(messages: Sequence[Message]) -> str:
        adapted = [*map(with_parts, messages)] if needs_content_parts(template) else messages
        return _rendered(template, adapted, [_TOOL] if has_tools else no_tools(template))

    def renders(*roles: str) -> bool:
        messages = [{"role": role, "content": f"probe_{number}_text"} for number, role in enumerate(roles)]
        text = rendered(messages)
        return all(message["content"] in text for message in messages)

    def renders_call(before: Sequence[Message], after: Sequence[Message]) -> bool:
        style = detect_capabilities(template).calls
        return style is None or "probe_value_0" in rendered([*before, *_history(style, 1)[1:], *after])

    return RoleRules(
        system=renders("system", "user"),
        several_systems=renders("system", "system", "user"),
        late_system=renders("system", "user", "assistant", "system", "user") and renders("user", "system"),
        repeated_roles=renders("user", "user", "assistant", "assistant", "user"),
        assistant_first=renders("assistant", "user") and renders_call([], []),
        no_user=renders("system"),
        system_without_last_user=renders("system", "user", "assistant"),
        user_after_result=renders_call([_USER], [_USER]),
    )


@lru_cache(maxsize=64)
def no_tools(template: ChatTemplate) -> list[dict[str, Any]] | None:
    """The value of `tools` for a chat that has none. A template that is meant for tools may fail on None."""
    return [] if not _rendered(template, [_USER], None) and _rendered(template, [_USER], []) else None


def _renders(
    template: ChatTemplate, expected: str, messages: Sequence[Message], tools: list[dict[str, Any]] | None = None
) -> bool:
    return expected in _rendered(template, messages, tools)


def _rendered(template: ChatTemplate, messages: Sequence[Message], tools: list[dict[str, Any]] | None) -> str:
    try:
        return template.render([*messages], {"tools": tools, "add_generation_prompt": True})
    except InvalidRequest:
        return ""


def _history(style: ToolCallStyle, count: int) -> list[Message]:
    calls: list[dict[str, Any]] = []
    for number in range(count):
        value = f"probe_value_{number}"
        arguments = f'{{"key": "{value}"}}' if style.arguments_as_text else {"key": value}
        call_id = f"probe000{number}" if style.short_ids else f"call_of_the_probe_{number}"
        calls.append({"id": call_id, "type": "function", "function": {"name": "probe_tool", "arguments": arguments}})
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "done"} for call in calls]
    return [_USER, {"role": "assistant", "content": None if style.null_content else "", "tool_calls": calls}, *results]
