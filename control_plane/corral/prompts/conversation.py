"""Rendering a conversation, adapted to its chat template's capabilities."""

import hashlib
import json
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, takewhile, zip_longest
from typing import Any

from corral.domain.errors import InvalidRequest
from corral.prompts.capabilities import ToolCallStyle, detect_capabilities, needs_content_parts, renders_images
from corral.prompts.content import images_in, joined, with_parts, with_text
from corral.prompts.parsers.base import load_json
from corral.prompts.parsers.tool_formats import TOOL_FORMATS, ToolFormat
from corral.prompts.template import ChatTemplate, Message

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
    messages, tools = list(conversation.messages), list(conversation.tools)
    if tools or any("tool_calls" in message for message in messages):
        messages = _adapted(messages, tools, template, (tool_format or TOOL_FORMATS["qwen"]).example)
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
    if needs_content_parts(template):
        messages = [with_parts(message) for message in messages]
    variables = conversation.variables | {
        "tools": tools or None,
        "add_generation_prompt": conversation.add_generation_prompt and not conversation.continues_last_message,
    }
    text = template.render(messages, variables, max_chars)
    if not conversation.continues_last_message:
        return text
    text, mark, _ = text.rpartition(_END_MARK)
    if not mark:
        raise InvalidRequest("The chat template omits the last message, so it cannot be continued", param="messages")
    return text


def _adapted(
    messages: list[Message], tools: list[dict[str, Any]], template: ChatTemplate, example: str
) -> list[Message]:
    """The messages, with tools and calls in a form that the template renders."""
    capabilities = detect_capabilities(template)
    if capabilities.calls:
        turns = messages if capabilities.parallel_calls else _one_call_per_turn(messages)
        messages = [_in_style(message, capabilities.calls) for message in turns]
    elif any("tool_calls" in message for message in messages):
        messages = _merged([_with_calls_as_text(message, example) for message in messages])
    if not tools or capabilities.tools:
        return messages
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    offer = f"You can call these tools:\n{listed}\n\nTo call one, write its name and arguments like this:\n{example}"
    if messages[0]["role"] == "system":
        return [*_merged([messages[0], {"role": "system", "content": offer}]), *messages[1:]]
    offered = {"role": "system" if capabilities.system else "user", "content": offer}
    return [*_merged([offered, messages[0]]), *messages[1:]]


def _merged(messages: list[Message]) -> list[Message]:
    """Merge consecutive messages of one role, since many templates require roles to alternate."""
    runs = (list(run) for _, run in groupby(messages, key=lambda message: message["role"]))
    return [run[0] | {"content": joined((message["content"] or "" for message in run), "\n\n")} for run in runs]


def _one_call_per_turn(messages: list[Message]) -> Iterator[Message]:
    """Split parallel calls into one turn each, followed by that call's result."""
    index = 0
    while index < len(messages):
        message, index = messages[index], index + 1
        if len(message.get("tool_calls", ())) < 2:
            yield message
            continue
        following = (messages[at] for at in range(index, len(messages)))
        results = list(takewhile(lambda later: later["role"] == "tool", following))
        index += len(results)
        places = {str(call["id"]): place for place, call in enumerate(message["tool_calls"])}
        results.sort(key=lambda result: places.get(str(result.get("tool_call_id")), len(places)))
        for call, result in zip_longest(message["tool_calls"], results):
            yield from filter(None, [call and message | {"tool_calls": [call]}, result])
            message = {"role": "assistant", "content": ""}


def _in_style(message: Message, style: ToolCallStyle) -> Message:
    def styled_id(call_id: object) -> object:
        is_valid = not style.short_ids or re.fullmatch("[a-zA-Z0-9]{9}", str(call_id))
        return call_id if is_valid else hashlib.sha256(str(call_id).encode()).hexdigest()[:9]

    if "tool_call_id" in message:
        return message | {"tool_call_id": styled_id(message["tool_call_id"])}
    if "tool_calls" not in message:
        return message
    calls = [
        call
        | {
            "id": styled_id(call["id"]),
            "function": call["function"] if style.arguments_as_text else _parsed(call["function"]),
        }
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls, "content": None if style.null_content else message["content"]}


def _parsed(function: dict[str, Any]) -> dict[str, Any]:
    try:
        return function | {"arguments": load_json(function["arguments"].strip() or "{}")}
    except ValueError:
        return function


def _with_calls_as_text(message: Message, example: str) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": joined(["<tool_response>\n", message["content"], "\n</tool_response>"])}
    functions = [call["function"] for call in message.get("tool_calls", ())]
    example = example.replace("argument=value", "**ARGUMENTS")
    before, _, after = example.partition("ARGUMENTS")
    calls = [before.replace("NAME", function["name"]) + function["arguments"] + after for function in functions]
    return {"role": message["role"], "content": joined(filter(None, [message["content"], *calls]), "\n")}
