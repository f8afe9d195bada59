"""A chat request's messages, checked and normalized for chat templates."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import msgspec

from corral.domain.errors import InvalidRequest
from corral.gateway.generation.request import unsupported
from corral.multimodal.base import Detail
from corral.multimodal.fetch import is_data_url, is_web_url
from corral.prompts.content import Content, joined
from corral.prompts.template import Message

#: In an image part that was translated from another API, where it stood in the client's own request.
PLACE_FIELD = "corral_place"


@dataclass(frozen=True)
class ImagePart:
    place: str
    url: str
    detail: Detail


def image_parts(messages: Sequence[Message]) -> list[ImagePart]:
    return [
        _image_part(part, f"messages[{number}].content[{index}]")
        for number, message in enumerate(messages)
        if isinstance(content := message.get("content"), list)
        for index, part in enumerate(content)
        if isinstance(part, dict) and part.get("type") == "image_url"
    ]


def plain_message(message: Message, place: str) -> Message:
    role, content = message.get("role"), message.get("content")
    if role not in ("system", "developer", "user", "assistant", "tool"):
        raise InvalidRequest(f"{place}.role must be system, developer, user, assistant or tool", param=f"{place}.role")
    if message.get("images"):
        raise InvalidRequest(
            f"{place}.images is not read: send image_url parts in the content", param=f"{place}.images"
        )
    if message.get("function_call"):
        raise unsupported(f"{place}.function_call", "The field 'function_call'")
    if not content and isinstance(message.get("refusal"), str):
        content = message["refusal"]
    if isinstance(content, list):
        content = joined((_plain_part(part, f"{place}.content[{index}]") for index, part in enumerate(content)), "\n")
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
    if "reasoning_content" not in plain and isinstance(plain.get("reasoning"), str):  # vLLM's name for it
        plain["reasoning_content"] = plain["reasoning"]
    return plain | {"role": "system" if role == "developer" else role, "content": content}


def count_characters(plain: Message) -> int:
    content = plain["content"]
    text = len(content) if isinstance(content, str) else sum(len(part.get("text", "")) for part in content)
    return text + sum(len(call["function"]["arguments"]) for call in plain.get("tool_calls", ()))


def _image_part(part: dict[str, Any], place: str) -> ImagePart:
    place, given = str(part.get(PLACE_FIELD, place))[:100], part.get("image_url")
    fields: dict[str, Any] = given if isinstance(given, dict) else {"url": given, "detail": part.get("detail")}
    url, detail = fields.get("url"), fields.get("detail") or "auto"
    if not isinstance(url, str):
        shape = '{"type": "image_url", "image_url": {"url": "..."}}'
        raise InvalidRequest(f"{place} must look like {shape}", param=place)
    if not (is_data_url(url := url.strip()) or is_web_url(url)):
        message = f"The image in {place} must have an http(s) URL, or a data URL such as data:image/png;base64,..."
        raise InvalidRequest(message, code="invalid_image", param=place)
    if detail not in ("auto", "low", "high"):
        raise InvalidRequest(f"The detail of the image in {place} must be auto, low or high", param=place)
    return ImagePart(place, url, cast(Detail, detail))


def _plain_part(part: Any, place: str) -> Content:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "image_url"}:
            return [{"type": "image"}]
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
