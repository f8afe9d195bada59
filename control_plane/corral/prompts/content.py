"""A message's content: a string, or a list of text and image parts if it has an image."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

from corral.prompts.template import Message

Part = dict[str, Any]
Content = str | list[Part]


def joined(pieces: Iterable[Content], separator: str = "") -> Content:
    """Concatenate contents. The separator goes only between texts, since templates delimit images themselves."""
    parts: list[Part] = []
    every = (part for piece in pieces for part in _parts(piece))
    for is_text, group in groupby(every, key=lambda part: part["type"] == "text"):
        run = list(group)
        parts += _parts(separator.join(part["text"] for part in run)) if is_text else run
    return parts if any(part["type"] == "image" for part in parts) else _text(parts, "")


def images_in(messages: Iterable[Message]) -> list[Part]:
    lists = (message["content"] for message in messages if isinstance(message["content"], list))
    return [part for parts in lists for part in parts if part["type"] == "image"]


def with_parts(message: Message) -> Message:
    return message | {"content": _parts(message["content"])} if isinstance(message["content"], str) else message


def with_text(message: Message, image_text: str) -> Message:
    content = message["content"]
    return message | {"content": _text(content, image_text)} if isinstance(content, list) else message


def _parts(content: Content) -> list[Part]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _text(parts: list[Part], image_text: str) -> str:
    return "".join(part.get("text", image_text) for part in parts)
