"""What stays the same over a conversation's turns, so that a route keeps them on one side of its split."""

from hashlib import blake2b
from typing import Any

import msgspec
from msgspec import Raw, Struct

from corral.gateway.request import ClientRequest

_KEY_HEADER = "x-smg-routing-key"
_NOTHING = Raw()


class _Chat(Struct, gc=False):
    messages: list[Raw] = []
    input: str | list[Raw] = []


class _Message(Struct, gc=False):
    role: str = ""
    content: Raw = _NOTHING


class _Part(Struct, gc=False):
    text: str = ""


def identify(request: ClientRequest) -> bytes:
    """The routing key, else the first user message, else the whole prompt. It may run in a thread."""
    key = request.headers.get(_KEY_HEADER, "").encode()
    return blake2b(key or _first_user_text(request.body) or request.prompt or request.body, digest_size=16).digest()


def _first_user_text(body: bytes) -> bytes | None:
    """Only the text, since clients add marks such as `cache_control` to a message, and drop them in later turns."""
    try:
        chat = msgspec.json.decode(body, type=_Chat)
        if isinstance(chat.input, str):
            return chat.input.encode()
        for raw in chat.messages or chat.input:
            if (message := msgspec.json.decode(raw, type=_Message)).role == "user":
                content: Any = msgspec.json.decode(message.content, type=str | list[_Part])
                text = content if isinstance(content, str) else "".join(part.text for part in content)
                return text.encode() or bytes(message.content)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        pass  # it is no chat
    return None
