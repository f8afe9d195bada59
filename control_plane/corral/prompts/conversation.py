"""Rendering a conversation, adapted to its chat template's capabilities."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from corral.domain.errors import InvalidRequest
from corral.prompts.capabilities import (
    detect_capabilities,
    detect_role_rules,
    needs_content_parts,
    no_tools,
    renders_images,
)
from corral.prompts.content import images_in, joined, with_parts, with_text
from corral.prompts.parsers.tool_formats import ToolFormat
from corral.prompts.plain_schemas import with_plain_schema
from corral.prompts.roles import with_accepted_roles, with_alternation
from corral.prompts.template import ChatTemplate, Message
from corral.prompts.tool_turns import in_style, with_accepted_tools, with_text_apart, with_thinking_part

_END_MARK = "<corral: the response continues here>"


@dataclass(frozen=True)
class Conversation:
    #: Each has a `content` that is a string unless it has an image, and tool calls whose arguments are strings.
    messages: Sequence[Message]
    tools: Sequence[dict[str, Any]] = ()
    variables: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continues_last_message: bool = False
    #: What a template should write for an image. None if there are none.
    image_text: str | None = None


def render(
    conversation: Conversation,
    template: ChatTemplate,
    tool_format: ToolFormat | None,
    max_chars: int = sys.maxsize,
) -> str:
    """Raises TooLong past `max_chars` characters."""
    try:
        return _render(conversation, template, tool_format, max_chars)
    except InvalidRequest as error:
        # No probe can foresee every schema and image that a template fails on.
        if error.code == "template_error" and (simpler := _simplified(conversation)) != conversation:
            with suppress(InvalidRequest):
                return _render(simpler, template, tool_format, max_chars)
        raise


def _simplified(conversation: Conversation) -> Conversation:
    messages = [
        message | {"role": "user"} if message["role"] == "system" and images_in([message]) else message
        for message in conversation.messages
    ]
    return replace(conversation, messages=messages, tools=[*map(with_plain_schema, conversation.tools)])


def _render(conversation: Conversation, template: ChatTemplate, tool_format: ToolFormat | None, max_chars: int) -> str:
    messages, tools = list(conversation.messages), list(conversation.tools)
    if conversation.continues_last_message and "tool_calls" in messages[-1]:
        raise InvalidRequest("A message that has tool calls cannot be continued", param="messages")
    if tools or any("tool_calls" in message or message["role"] == "tool" for message in messages):
        messages = with_accepted_tools(messages, tools, template, tool_format)
    rules = detect_role_rules(template, bool(tools))
    messages = with_accepted_roles(messages, rules)
    if has_history := any("tool_calls" in message or "reasoning_content" in message for message in messages):
        capabilities = detect_capabilities(template)
        messages = with_alternation(with_text_apart(messages, capabilities), rules)
        messages = [in_style(message, capabilities) for message in messages]
    if tools and detect_capabilities(template).needs_descriptions:
        tools = [tool | {"function": {"description": ""} | tool["function"]} for tool in tools]
    if conversation.continues_last_message:
        messages[-1] = messages[-1] | {"content": joined([messages[-1]["content"] or "", _END_MARK])}
    if conversation.image_text:
        # Images are matched with their placeholders by order.
        if list(map(id, images_in(messages))) != list(map(id, images_in(conversation.messages))):
            raise InvalidRequest("Tool results with images must be in the order of their calls", param="messages")
        if not renders_images(template, conversation.image_text):
            messages = [with_text(message, conversation.image_text) for message in messages]
    if has_history and capabilities.reasoning_field is None:
        messages = [with_thinking_part(message) for message in messages]
    if needs_content_parts(template):
        messages = [with_parts(message) for message in messages]
    variables = conversation.variables | {
        "tools": tools or no_tools(template),
        "add_generation_prompt": conversation.add_generation_prompt and not conversation.continues_last_message,
    }
    text = template.render(messages, variables, max_chars)
    if not conversation.continues_last_message:
        return text
    text, mark, _ = text.rpartition(_END_MARK)
    if not mark:
        raise InvalidRequest("The chat template omits the last message, so it cannot be continued", param="messages")
    return text
