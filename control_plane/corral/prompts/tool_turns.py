"""Adapting tools, and earlier calls, results and thoughts, to what a chat template renders."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby, takewhile, zip_longest
from typing import Any

from corral.prompts.capabilities import (
    TemplateCapabilities,
    ToolCallStyle,
    detect_capabilities,
)
from corral.prompts.content import images_in, joined, with_parts
from corral.prompts.parsers.base import load_json
from corral.prompts.parsers.tool_formats import TOOL_FORMATS, ToolFormat
from corral.prompts.roles import merged
from corral.prompts.template import ChatTemplate, Message


def with_accepted_tools(
    messages: list[Message], tools: list[dict[str, Any]], template: ChatTemplate, tool_format: ToolFormat | None
) -> list[Message]:
    """The messages, with tools, calls and results in a form that the template renders."""
    capabilities, tool_format = detect_capabilities(template), tool_format or TOOL_FORMATS["qwen"]
    if capabilities.calls is None:
        if any("tool_calls" in message or message["role"] == "tool" for message in messages):
            messages = merged([_with_calls_as_text(message, tool_format.example) for message in messages])
    else:
        messages = list(_with_named_results(_with_results_in_order(messages)))
        messages = messages if capabilities.parallel_calls else list(_one_call_per_turn(messages))
    if not tools or capabilities.tools:
        return messages
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    how = f"To call one, write its name and arguments like this:\n{tool_format.example}"
    offer = {"role": "system", "content": f"You can call these tools:\n{listed}\n\n{how}"}
    return [*merged([messages[0], offer]), *messages[1:]] if messages[0]["role"] == "system" else [offer, *messages]


def _with_named_results(messages: list[Message]) -> Iterator[Message]:
    """Some templates need a result's tool. One that follows no call, as in a history that was cut, becomes text."""
    calls: list[dict[str, Any]] = []
    for message in messages:
        if message["role"] != "tool":
            calls = message.get("tool_calls", [])
            yield message
        elif calls:
            call = next((call for call in calls if call["id"] == message.get("tool_call_id")), calls[0])
            yield {"name": call["function"]["name"], "tool_call_id": call["id"]} | message
        else:
            yield _with_calls_as_text(message, "")


def _with_results_in_order(messages: list[Message]) -> list[Message]:
    """Many templates write no ids, so the model pairs results with calls by position. Images must keep their order."""
    ordered: list[Message] = []
    for is_result, group in groupby(messages, key=lambda message: message["role"] == "tool"):
        run = list(group)
        if is_result and ordered and not images_in(run):
            run = _in_call_order(run, ordered[-1])
        ordered += run
    return ordered


def _in_call_order(results: list[Message], turn: Message) -> list[Message]:
    places = {str(call["id"]): place for place, call in enumerate(turn.get("tool_calls", ()))}
    return sorted(results, key=lambda result: places.get(str(result.get("tool_call_id")), len(places)))


def with_text_apart(messages: list[Message], capabilities: TemplateCapabilities) -> list[Message]:
    """Where a template would drop the text of a turn that has calls, the text gets a turn of its own."""
    answers = (at for at, one in enumerate(messages) if one["role"] == "assistant" and "tool_calls" not in one)
    last_answer = 0 if capabilities.text_with_answered_calls else max(answers, default=0)
    end = last_answer if capabilities.text_with_calls else len(messages)
    return [turn for message in messages[:end] for turn in _text_then_calls(message)] + messages[end:]


def _text_then_calls(message: Message) -> list[Message]:
    if not ("tool_calls" in message and message["content"]):
        return [message]
    return [{"role": "assistant", "content": message["content"]}, message | {"content": ""}]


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
        for call, result in zip_longest(message["tool_calls"], _in_call_order(results, message)):
            yield from filter(None, [call and message | {"tool_calls": [call]}, result])
            message = {"role": "assistant", "content": ""}


def in_style(message: Message, capabilities: TemplateCapabilities) -> Message:
    if isinstance(thought := message.get("reasoning_content"), str) and thought:
        if "tool_calls" in message and isinstance(message["content"], str) and not capabilities.reasoning_with_text:
            thought, message = f"{thought}\n\n{message['content']}".strip(), message | {"content": ""}
        message = message | {capabilities.reasoning_field or "reasoning_content": thought}
    return _with_styled_calls(message, capabilities.calls) if capabilities.calls else message


def with_thinking_part(message: Message) -> Message:
    if not (isinstance(thought := message.get("reasoning_content"), str) and thought):
        return message
    parts = with_parts(message)["content"] if message["content"] else []
    return message | {"content": [{"type": "thinking", "thinking": thought}, *parts]}


def _with_styled_calls(message: Message, style: ToolCallStyle) -> Message:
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
    """A model may once have written broken arguments, and the template needs an object."""
    with suppress(ValueError):
        if isinstance(arguments := load_json(function["arguments"].strip() or "{}"), dict):
            return function | {"arguments": arguments}
    return function | {"arguments": {"invalid_arguments": function["arguments"]}}


def _with_calls_as_text(message: Message, example: str) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": joined(["<tool_response>\n", message["content"], "\n</tool_response>"])}
    functions = [call["function"] for call in message.get("tool_calls", ())]
    example = example.replace("argument=value", "**ARGUMENTS")
    before, _, after = example.partition("ARGUMENTS")
    calls = [before.replace("NAME", function["name"]) + function["arguments"] + after for function in functions]
    kept = {name: message[name] for name in ("role", "reasoning_content") if name in message}
    return kept | {"content": joined(filter(None, [message["content"], *calls]), "\n")}
