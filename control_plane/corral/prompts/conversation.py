"""A conversation as its chat template wants it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from corral.domain.errors import InvalidRequest
from corral.prompts.parsing.base import load_json
from corral.prompts.parsing.tool_formats import TOOL_FORMATS, ToolFormat
from corral.prompts.template import ChatTemplate, Message

_END_MARK = "<corral: the answer goes on from here>"


@dataclass(frozen=True)
class Conversation:
    #: Each has a `content` that is a string, and tool calls whose arguments are strings.
    messages: Sequence[Message]
    tools: Sequence[dict[str, Any]] = ()
    variables: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continues_last_message: bool = False


def render(conversation: Conversation, template: ChatTemplate, tool_format: ToolFormat | None) -> str:
    messages, tools = list(conversation.messages), list(conversation.tools)
    example = (tool_format or TOOL_FORMATS["qwen"]).example
    if not template.mentions("tool_calls") and any("tool_calls" in message for message in messages):
        messages = [_with_calls_as_text(message, example) for message in messages]
    if tools and not template.mentions("tools"):
        messages = _with_tools_as_text(messages, tools, example)
    if conversation.continues_last_message:
        messages[-1] = messages[-1] | {"content": messages[-1]["content"] + _END_MARK}
    variables = conversation.variables | {
        "tools": tools or None,
        "add_generation_prompt": conversation.add_generation_prompt and not conversation.continues_last_message,
    }
    try:
        text = template.render([_with_parsed_arguments(message) for message in messages], variables)
    except InvalidRequest:
        if not any("tool_calls" in message for message in messages):
            raise
        text = template.render(messages, variables)  # some templates, such as DeepSeek's, want arguments as text
    if not conversation.continues_last_message:
        return text
    text, mark, _ = text.rpartition(_END_MARK)
    if not mark:
        raise InvalidRequest("The chat template leaves the last message out, so it cannot go on", param="messages")
    return text


def _with_parsed_arguments(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [call | {"function": _parsed(call["function"])} for call in message["tool_calls"]]
    return message | {"tool_calls": calls}


def _parsed(function: dict[str, Any]) -> dict[str, Any]:
    try:
        return function | {"arguments": load_json(function["arguments"].strip() or "{}")}
    except ValueError:
        return function


def _with_tools_as_text(messages: list[Message], tools: list[dict[str, Any]], example: str) -> list[Message]:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    offer = f"You can call these tools:\n{listed}\n\nTo call one, write its name and arguments like this:\n{example}"
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{offer}"}, *rest]
    return [{"role": "system", "content": offer}, *messages]


def _with_calls_as_text(message: Message, example: str) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    functions = [call["function"] for call in message.get("tool_calls", ())]
    example = example.replace("argument=value", "**ARGUMENTS")
    before, _, after = example.partition("ARGUMENTS")
    calls = [before.replace("NAME", function["name"]) + function["arguments"] + after for function in functions]
    return {"role": message["role"], "content": "\n".join(filter(None, [message["content"], *calls]))}
