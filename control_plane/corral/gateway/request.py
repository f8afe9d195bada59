"""The little of a request that routing needs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar
from zlib import crc32

import msgspec

from corral.domain.decoding import invalid_field, invalid_json

T = TypeVar("T")

#: The routes whose streams say when they are whole, and whose bodies may name a rank or a hand-off.
GENERATING = ("/v1/chat/completions", "/v1/completions", "/generate", "/v1/responses")
# Counting more would stall other requests. A larger batch's stream counts as whole after fewer choices.
_MOST_COUNTED_BYTES = 1 << 20
_BATCH = re.compile(rb'\[\s*["\[]')
_BOUNDARY = re.compile(r'multipart/form-data\s*;.*\bboundary="?([^";]+)', re.IGNORECASE)
_MODEL_NAME = re.compile(rb'; *(?i:name)="?model["\r;]')
_HEADERS = rb"(?:[^\r\n]{1,500}\r\n){0,4}"
_MODEL_PART = rb'\r\n%b(?i:content-disposition): *form-data; *name="?model"?\r\n%b\r\n([^\r\n]*)\r\n' % (
    _HEADERS,
    _HEADERS,
)


_NOTHING = msgspec.Raw()
_FILE_START = re.compile(rb';base64,|"data": ?"')
_IMAGE_TOKENS, _MOST_IMAGES = 256, 256


class _Envelope(msgspec.Struct, gc=False):
    model: str | None = None
    n: Any = None
    prompt: msgspec.Raw = _NOTHING
    text: msgspec.Raw = _NOTHING
    input_ids: msgspec.Raw = _NOTHING
    messages: msgspec.Raw = _NOTHING
    input: msgspec.Raw = _NOTHING
    system: msgspec.Raw = _NOTHING
    instructions: msgspec.Raw = _NOTHING
    tools: msgspec.Raw = _NOTHING
    stream: Any = None
    sampling_params: Any = None
    data_parallel_rank: Any = None

    def prompt_text(self) -> bytes | memoryview:
        """In the order that a chat template writes it."""
        main = self.messages or self.prompt or self.input or self.text or self.input_ids
        if self.tools or self.system or self.instructions:
            return b"".join(map(memoryview, (self.tools, self.system, self.instructions, main)))
        return memoryview(main)

    def count_choices(self) -> int:
        prompt = self.prompt or self.input_ids or self.text
        # A list of numbers is one prompt; a list of texts, or of such lists, is several.
        is_batch = len(prompt) < _MOST_COUNTED_BYTES and _BATCH.match(memoryview(prompt)) is not None
        prompts = len(decode_body(bytes(prompt), list[msgspec.Raw])) if is_batch else 1
        n = self.sampling_params.get("n") if isinstance(self.sampling_params, dict) else self.n
        return prompts * (n if isinstance(n, int) else 1)


@dataclass(slots=True)
class InferenceRequest:
    path: str
    query: str
    headers: Mapping[str, str]
    body: bytes
    model: str | None
    choices: int = 1
    #: Whether the client has picked a data-parallel rank itself.
    names_rank: bool = False
    streams: bool = False
    #: The JSON of the fields that make up the prompt.
    prompt: bytes | memoryview = b""
    #: For a multipart body, where the model's name stands.
    model_span: tuple[int, int] | None = None

    @classmethod
    def parse(cls, path: str, query: str, headers: Mapping[str, str], body: bytes) -> "InferenceRequest":
        envelope = decode_body(body, _Envelope)
        return cls(
            path,
            query,
            headers,
            body,
            envelope.model,
            envelope.count_choices(),
            envelope.data_parallel_rank is not None,
            envelope.stream is True,
            envelope.prompt_text(),
        )

    @classmethod
    def parse_any(cls, path: str, query: str, headers: Mapping[str, str], body: bytes) -> "InferenceRequest":
        """Takes a form too, as the audio routes do."""
        boundary = _BOUNDARY.match(headers.get("content-type", ""))
        if not boundary:
            return cls.parse(path, query, headers, body or b"{}")
        parts = list(re.finditer(re.escape(f"--{boundary[1]}".encode()) + _MODEL_PART, body))
        # Of two, an engine might heed the one that the key's limits were not checked against.
        if len(parts) != 1 or len(_MODEL_NAME.findall(body)) != 1:
            return cls(path, query, headers, body, None)
        return cls(path, query, headers, body, parts[0][1].decode(errors="replace"), model_span=parts[0].span(1))

    def prompt_text(self, *, has_images: bool) -> bytes | memoryview:
        """An image's file is far longer than its tokens, so something of a likely length stands for it."""
        if not has_images:
            return self.prompt
        parts: list[bytes] = []
        text, at = bytes(self.prompt), 0
        while len(parts) < 2 * _MOST_IMAGES and (mark := _FILE_START.search(text, at)):
            end = text.find(b'"', mark.end())
            parts += [text[at : mark.end()], crc32(text[mark.end() : end]).to_bytes(4) * _IMAGE_TOKENS]
            at = end
        return b"".join([*parts, text[at:]])

    def body_for(self, model: str, added: Mapping[str, Any]) -> bytes:
        """The body under another model name, with every other value as the client wrote it. UNSET removes a field."""
        if self.model_span:
            return self.body[: self.model_span[0]] + model.encode() + self.body[self.model_span[1] :]
        changes = {**added, "model": model} if self.model not in (None, model) else added
        if not changes:
            return self.body
        fields: dict[str, Any] = decode_body(self.body, dict[str, msgspec.Raw])
        return msgspec.json.encode({k: v for k, v in {**fields, **changes}.items() if v is not msgspec.UNSET})


def decode_body(body: bytes, into: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=into)
    except msgspec.ValidationError as error:
        raise invalid_field(error) from None
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise invalid_json(body, error) from None
