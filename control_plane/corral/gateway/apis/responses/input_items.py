"""From a request's input items to chat messages."""

from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import msgspec

from corral.domain.errors import InvalidRequest
from corral.gateway.apis.responses.tools import CUSTOM_ARGUMENT, TOOL_SEARCH, Json, ToolName, Tools, unsupported
from corral.gateway.generation.messages import PLACE_FIELD

#: A text, or an image as a chat has it.
Part = str | Json

_NEEDED_FIELDS = {
    "message": "a role (user, assistant, system or developer) and content",
    "reasoning": "lists for its content and summary",
    "function_call": "a call_id, a name and arguments, as strings",
    "custom_tool_call": "a call_id, a name and an input, as strings",
    "tool_search_call": "a call_id and arguments",
    "function_call_output": "a call_id and an output",
    "custom_tool_call_output": "a call_id and an output",
    "tool_search_output": "a call_id and tools",
    "additional_tools": "tools",
}


@dataclass
class _Turn:
    role: str
    parts: list[Part] = field(default_factory=list)
    thoughts: list[Part] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    call_id: str = ""


def to_messages(instructions: str | None, items: list[Json], tools: Tools, *, keeps_places: bool) -> list[Json]:
    """Adds the tools that items bring to `tools`. With `keeps_places`, each image has its path, for errors."""
    turns = [_Turn("system", [instructions])] if instructions else []
    turns += filter(None, (_turn(item, f"input[{index}]", tools) for index, item in enumerate(items)))
    if not keeps_places:
        for image in (part for turn in turns for part in turn.parts if isinstance(part, dict)):
            del image[PLACE_FIELD]
    # An answer is several items and one message, and many templates take one system message and alternating roles.
    runs = groupby(_with_images_after_results(turns), key=lambda turn: (turn.role, turn.role == "tool" and id(turn)))
    return [_message(list(run)) for _, run in runs]


def _turn(item: Json, place: str, tools: Tools) -> _Turn | None:
    kind = item.get("type") or ("item_reference" if item.keys() <= {"id", "type"} and "id" in item else "message")
    match kind, item:
        case "message", {"role": "user" | "assistant" | "system" | "developer" as role, "content": content}:
            return _Turn("system" if role == "developer" else role, _parts(content, f"{place}.content"))
        case "reasoning", _:
            # One with only `encrypted_content` is another provider's, which no model here can read.
            name = "content" if item.get("content") else "summary"
            thoughts = _parts(item.get(name) or [], f"{place}.{name}")
            return _Turn("assistant", thoughts=thoughts) if thoughts else None
        case "function_call", {"call_id": str(), "name": str(name), "arguments": str(arguments)}:
            return _call(item, name, arguments or "{}")
        case "custom_tool_call", {"call_id": str(), "name": str(name), "input": str(text)}:
            return _call(item, name, _json({CUSTOM_ARGUMENT: text}))
        case "tool_search_call", {"call_id": str(), "arguments": arguments}:
            return _call(item, TOOL_SEARCH, arguments if isinstance(arguments, str) else _json(arguments))
        case "function_call_output" | "custom_tool_call_output", {"call_id": str(call_id), "output": output}:
            return _Turn("tool", _parts(output, f"{place}.output"), call_id=call_id)
        case "tool_search_output", {"call_id": str(call_id), "tools": list(found)}:
            loaded = Tools()
            for target in (tools, loaded):
                target.add(found, f"{place}.tools")
            names = [tool["function"]["name"] for tool in loaded.functions]
            return _Turn("tool", [_json({"tools": names})], call_id=call_id)
        case "additional_tools", {"tools": list(added)}:
            tools.add(added, f"{place}.tools")
            return None
    if needed := _NEEDED_FIELDS.get(str(kind)):
        raise InvalidRequest(f"{place} is a {kind} item, and needs {needed}", param=place)
    raise unsupported(place, f"An item of type {str(kind)[:40]!r}")


def _call(item: Json, name: str, arguments: str) -> _Turn:
    function = {"name": ToolName("function", name, item.get("namespace")).function, "arguments": arguments}
    return _Turn("assistant", calls=[{"id": item["call_id"], "type": "function", "function": function}])


def _parts(content: Any, place: str) -> list[Part]:
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list):
        raise InvalidRequest(f"{place} must be a string or a list of parts", param=place)
    return [_part(part, f"{place}[{index}]") for index, part in enumerate(content)]


def _part(part: Any, place: str) -> Part:
    match part:
        case {"type": "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text"}:
            if isinstance(text := part.get("text"), str):
                return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "input_image", "image_url": str(url)}:
            detail = "high" if part.get("detail") == "original" else part.get("detail") or "auto"
            return {"type": "image_url", "image_url": {"url": url, "detail": detail}, PLACE_FIELD: place}
        case {"type": "input_image", "file_id": str()}:
            raise unsupported(place, "An image given by its file_id")
        case {"type": "input_image"}:
            raise InvalidRequest(f"{place} needs an image_url, as a string", code="invalid_image", param=place)
        case {"type": str(kind)}:
            raise unsupported(place, f"A content part of type {kind[:40]!r}")
    raise InvalidRequest(f'{place} must look like {{"type": "input_text", "text": "..."}}', param=place)


def _with_images_after_results(turns: list[_Turn]) -> list[_Turn]:
    """A chat's tool results are text, so their images follow them in a user's message."""
    moved: list[_Turn] = []
    for is_result, group in groupby(turns, key=lambda turn: turn.role == "tool"):
        moved += (run := list(group))
        if is_result and (images := [part for turn in run for part in turn.parts if not isinstance(part, str)]):
            for turn in run:
                turn.parts = [part for part in turn.parts if isinstance(part, str)]
            moved.append(_Turn("user", list(images)))
    return moved


def _message(run: list[_Turn]) -> Json:
    parts = [part for turn in run for part in turn.parts]
    message: Json = {"role": run[0].role}
    if all(isinstance(part, str) for part in parts):
        message["content"] = _text([turn.parts for turn in run])
    else:
        message["content"] = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    if thought := _text([turn.thoughts for turn in run]):
        message["reasoning_content"] = thought
    if calls := [call for turn in run for call in turn.calls]:
        message["tool_calls"] = calls
    return message | {"tool_call_id": run[0].call_id} if run[0].role == "tool" else message


def _text(turns: list[list[Part]]) -> str:
    return "\n\n".join("\n".join(part for part in parts if isinstance(part, str)) for parts in turns if parts)


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()
