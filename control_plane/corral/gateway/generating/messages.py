"""A chat request's messages, checked and made plain."""

from typing import Any

import msgspec

from corral.domain.errors import InvalidRequest
from corral.gateway.generating.fields import unsupported
from corral.prompts.template import Message


def plain_message(message: Message, place: str) -> Message:
    role, content = message.get("role"), message.get("content")
    if role not in ("system", "developer", "user", "assistant", "tool"):
        raise InvalidRequest(f"{place}.role must be system, developer, user, assistant or tool", param=f"{place}.role")
    if isinstance(content, list):
        content = "\n".join(_part_text(part, f"{place}.content[{index}]") for index, part in enumerate(content))
    elif content is None and role == "assistant":
        content = ""
    elif not isinstance(content, str):
        raise InvalidRequest(f"{place}.content must be a string or a list of parts", param=f"{place}.content")
    # Templates ask whether a field is there, and clients send back the nulls that they were given.
    plain = {name: value for name, value in message.items() if value is not None and name != "tool_calls"}
    if calls := message.get("tool_calls"):
        if not isinstance(calls, list):
            raise InvalidRequest(f"{place}.tool_calls must be a list", param=f"{place}.tool_calls")
        plain["tool_calls"] = [_plain_call(call, f"{place}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return plain | {"role": "system" if role == "developer" else role, "content": content}


def _part_text(part: Any, place: str) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise unsupported(place, f"A content part of type {kind[:40]!r}")
    raise InvalidRequest(f'{place} must look like {{"type": "text", "text": "..."}}', param=place)


def _plain_call(call: Any, place: str) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name), **rest}}:
            given = rest.get("arguments") or "{}"
            arguments = given if isinstance(given, str) else msgspec.json.encode(given).decode()
            return {"id": call.get("id", ""), "type": "function", "function": {"name": name, "arguments": arguments}}
    raise InvalidRequest(f"{place} must have a function with a name and arguments", param=place)
