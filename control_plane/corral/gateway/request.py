"""A client's request: its bytes, and the few fields that routing needs, found without decoding the rest."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, ParamSpec, TypeVar
from zlib import crc32

import msgspec

from corral.domain.decoding import invalid_field, invalid_json
from corral.domain.errors import InvalidRequest
from corral.gateway.exchange import Exchange
from corral.gateway.json_size import UNCOUNTED, JsonSize, count_characters, measure
from corral.gateway.threads import run_by_size

P = ParamSpec("P")
T = TypeVar("T")

# Counting more would stall other requests. A larger batch's stream counts as whole after fewer choices.
_MAX_COUNTED_BYTES = 1 << 20
_BATCH = re.compile(rb'\[\s*+["\[]')
_MAX_MODEL_BYTES = 64 << 10
_MAX_OPTIONS_BYTES = 4096
_STREAMS_WITH_USAGE = ("/v1/chat/completions", "/v1/completions")
_ASKING_FOR_USAGE = b',"stream_options":{"include_usage":true}}'
# A search holds the GIL, so a long body is searched this much at a time.
_SEARCH_BYTES = 1 << 20
_BOUNDARY = re.compile(r'multipart/form-data\s*;.*\bboundary="?([^";]{1,256})', re.IGNORECASE)
_MODEL_NAME = re.compile(rb'; *+(?i:name)="?model["\r;]')
_HEADERS = rb"(?:[^\r\n]{1,500}\r\n){0,4}"
# More than the headers of one part and a model's name.
_MAX_PART_BYTES = 8192
_MODEL_PART = rb'\r\n%b(?i:content-disposition): *form-data; *name="?model"?\r\n%b\r\n([^\r\n]*)\r\n' % (
    _HEADERS,
    _HEADERS,
)

# Scanning a body is this many times as fast as tokenizing it, and below this size is done on the event loop.
_SCAN_SPEEDUP, _INLINE_SCAN_BYTES = 64, 256 << 10
# Below this, preparing a prompt takes less time than handing it to a thread.
_INLINE_BODY_BYTES = 4096
# Deep nesting is slow to write out.
_INLINE_BRACKETS = 128
# Checking one object of a schema takes as long as tokenizing this many bytes.
_SCHEMA_OBJECT_BYTES = 256
_SCHEMA_FIELDS = (b'schema"', b'"tool_choice"', b'"json_object"')
# Past this, size alone makes a request one of the slow ones.
_SEARCHED_BODY_BYTES = 256 << 10

_NOTHING = msgspec.Raw()
_FILE_START = re.compile(rb';base64,|"data": ?"')
_IMAGE_TOKENS, _MAX_IMAGES = 256, 256
_MAX_TYPE_BYTES = 64
_IMAGE_PARTS = ("image", "image_url", "input_image")
_IMAGE_TYPE = re.compile(rb'"type"\s*+:\s*+"(?:image(?:_url)?|input_image)"')
# JSON may spell any letter of a field's name as an escape.
_ESCAPED_LETTER = re.compile(rb"\\u00(?:5[fF]|6[1-9a-fA-F]|7[0-9aA])")


def _start(value: msgspec.Raw) -> bytes:
    """The first bytes of a value, enough for a boolean or a count."""
    return bytes(memoryview(value)[:20]) if value else b""


class _Named(msgspec.Struct, gc=False):
    model: str | None


class _SamplingParams(msgspec.Struct, gc=False):
    n: msgspec.Raw = _NOTHING


class _Envelope(msgspec.Struct, gc=False):
    """Raw, since a client may put millions of values in any field."""

    model: msgspec.Raw = _NOTHING
    n: msgspec.Raw = _NOTHING
    prompt: msgspec.Raw = _NOTHING
    text: msgspec.Raw = _NOTHING
    input_ids: msgspec.Raw = _NOTHING
    messages: msgspec.Raw = _NOTHING
    input: msgspec.Raw = _NOTHING
    system: msgspec.Raw = _NOTHING
    instructions: msgspec.Raw = _NOTHING
    tools: msgspec.Raw = _NOTHING
    stream: msgspec.Raw = _NOTHING
    stream_options: msgspec.Raw = _NOTHING
    max_tokens: msgspec.Raw = _NOTHING
    max_completion_tokens: msgspec.Raw = _NOTHING
    max_output_tokens: msgspec.Raw = _NOTHING
    sampling_params: msgspec.Raw = _NOTHING
    data_parallel_rank: msgspec.Raw = _NOTHING

    def model_name(self) -> str | None:
        if len(self.model) > _MAX_MODEL_BYTES:
            raise InvalidRequest(f"model is longer than {_MAX_MODEL_BYTES} bytes", code="invalid_value", param="model")
        return decode_body(b'{"model":%b}' % bytes(self.model or b"null"), _Named).model

    def prompt_text(self) -> bytes | memoryview:
        """In the order that a chat template writes it."""
        main = self.messages or self.prompt or self.input or self.text or self.input_ids
        if self.tools or self.system or self.instructions:
            return b"".join(map(memoryview, (self.tools, self.system, self.instructions, main)))
        return memoryview(main)

    def count_choices(self) -> int:
        prompt = self.prompt or self.input_ids or self.text
        # A list of numbers is one prompt; a list of texts, or of such lists, is several.
        is_batch = len(prompt) < _MAX_COUNTED_BYTES and _BATCH.match(memoryview(prompt)) is not None
        prompts = len(decode_body(bytes(prompt), list[msgspec.Raw])) if is_batch else 1
        has_params = self.sampling_params and _start(self.sampling_params).startswith(b"{")
        n = _start(msgspec.json.decode(self.sampling_params, type=_SamplingParams).n if has_params else self.n)
        return prompts * (int(n) if n.removeprefix(b"-").isdigit() else 1)


class _Part(msgspec.Struct, gc=False):
    """A message, or a part of one."""

    type: msgspec.Raw = _NOTHING
    content: msgspec.Raw = _NOTHING
    image_url: msgspec.Raw = _NOTHING
    source: msgspec.Raw = _NOTHING
    output: msgspec.Raw = _NOTHING

    def is_image(self) -> bool:
        return 0 < len(self.type) < _MAX_TYPE_BYTES and msgspec.json.decode(self.type) in _IMAGE_PARTS


@dataclass(slots=True)
class ClientRequest:
    path: str
    query: str
    headers: Mapping[str, str]
    body: bytes
    model: str | None
    choices: int = 1
    #: Whether the client has picked a data-parallel rank itself.
    names_rank: bool = False
    streams: bool = False
    #: The JSON of the fields that make up the prompt, without the files of its images.
    prompt: bytes | memoryview = b""
    #: For a multipart body, where the model's name stands.
    model_span: tuple[int, int] | None = None
    #: It may be true for a request that has none.
    may_have_images: bool = False
    size: JsonSize = UNCOUNTED
    #: 0 if it sets none.
    max_tokens: int = 0
    #: Its JSON, if the client sent the field.
    stream_options: bytes = b""

    @classmethod
    def parse(cls, path: str, query: str, headers: Mapping[str, str], body: bytes) -> "ClientRequest":
        size, envelope = measure(body), decode_body(body, _Envelope)
        max_tokens = _start(envelope.max_completion_tokens or envelope.max_tokens or envelope.max_output_tokens)
        request = cls(
            path,
            query,
            headers,
            body,
            envelope.model_name(),
            envelope.count_choices(),
            _start(envelope.data_parallel_rank) not in (b"", b"null"),
            _start(envelope.stream) == b"true",
            envelope.prompt_text(),
            size=size,
            max_tokens=int(max_tokens) if max_tokens.isdigit() else 0,
            stream_options=bytes(memoryview(envelope.stream_options)[:_MAX_OPTIONS_BYTES]),
        )
        request.check_size(is_decoded=False)
        if may_have_images(body):
            request.may_have_images, request.prompt = True, _without_files(request.prompt)
        return request

    @classmethod
    def parse_any(cls, path: str, query: str, headers: Mapping[str, str], body: bytes) -> "ClientRequest":
        """Takes a form too, as the audio routes do."""
        boundary = _BOUNDARY.match(headers.get("content-type", ""))
        if not boundary:
            return cls.parse(path, query, headers, body or b"{}")
        names = list(islice(_model_names(body), 2))
        # With two, an engine might use the model that the key was not checked against.
        if len(names) == 1:
            pattern = re.compile(re.escape(f"--{boundary[1]}".encode()) + _MODEL_PART)
            if part := pattern.search(body, max(names[0] - _MAX_PART_BYTES, 0), names[0] + _MAX_PART_BYTES):
                return cls(path, query, headers, body, part[1].decode(errors="replace"), model_span=part.span(1))
        return cls(path, query, headers, body, None)

    async def compute(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Runs work that grows with the request's size: inline if it is small, and else in a thread."""
        self.check_size(is_decoded=True)
        body = self.body
        size = len(body)
        if size <= _SEARCHED_BODY_BYTES and _may_have_schema(body):
            size += _SCHEMA_OBJECT_BYTES * (body.count(b"{") + body.count(b"true") + body.count(b"false"))
        elif size <= _INLINE_BODY_BYTES and body.count(b"[") + body.count(b"{") <= _INLINE_BRACKETS:
            return work(*args, **kwargs)
        return await run_by_size(size, partial(work, *args, **kwargs))

    async def scan(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """As `compute`, for work that only passes over the body once."""
        if len(self.body) <= _INLINE_SCAN_BYTES:
            return work(*args, **kwargs)
        return await run_by_size(len(self.body) // _SCAN_SPEEDUP, partial(work, *args, **kwargs))

    def check_size(self, *, is_decoded: bool) -> None:
        if self.size is not UNCOUNTED and (excess := self.size.excess(is_decoded=is_decoded)):
            if 2 * len(self.prompt) > len(self.body):
                raise InvalidRequest(f"The prompt is too long: its JSON has {excess}", code="context_length_exceeded")
            raise InvalidRequest(f"The body has {excess}", code="invalid_json")

    def has_more_text(self, characters: int) -> bool:
        """Counts the characters of the body's strings, images aside, without decoding them."""
        envelope = decode_body(self.body, _Envelope) if self.may_have_images else _Envelope()
        images = _images(envelope.messages or envelope.input)
        limit = characters + sum(len(image) for image in map(bytes, images) if _is_narrow(image))
        return len(self.body) > limit and count_characters(self.body) > limit

    def asking_for_usage(self) -> "ClientRequest | None":
        """For a stream whose client has not asked for its usage. Invalid options are left for the engine to refuse."""
        if not (self.streams and self.path in _STREAMS_WITH_USAGE):
            return None
        if not self.stream_options:  # the usual case, which leaves the client's bytes as they are
            return replace(self, body=b"".join((memoryview(self.body)[: self.body.rindex(b"}")], _ASKING_FOR_USAGE)))
        try:
            options = msgspec.json.decode(self.stream_options, type=dict[str, Any] | None) or {}
        except (msgspec.DecodeError, RecursionError):
            return None
        if options.get("include_usage") not in (None, False):
            return None
        # Without `include_usage` the second has no effect, and with it every chunk would have the usage.
        options = {name: value for name, value in options.items() if name != "continuous_usage_stats"}
        return replace(
            self, body=self.body_for(self.model or "", {"stream_options": options | {"include_usage": True}})
        )

    def body_for(self, model: str, added: Mapping[str, Any]) -> bytes:
        """The body under another model name, with every other value as the client wrote it. UNSET removes a field."""
        if self.model_span:
            return self.body[: self.model_span[0]] + model.encode() + self.body[self.model_span[1] :]
        changes = {**added, "model": model} if self.model not in (None, model) else added
        if not changes:
            return self.body
        fields: dict[str, Any] = decode_body(self.body, dict[str, msgspec.Raw])
        return msgspec.json.encode({k: v for k, v in {**fields, **changes}.items() if v is not msgspec.UNSET})


async def parse_request(exchange: Exchange, body: bytes, *, takes_forms: bool) -> ClientRequest:
    parse = ClientRequest.parse_any if takes_forms else ClientRequest.parse
    work = partial(parse, exchange.path, exchange.query, exchange.headers, body)
    return work() if len(body) <= _INLINE_SCAN_BYTES else await run_by_size(len(body) // _SCAN_SPEEDUP, work)


def _may_have_schema(body: bytes) -> bool:
    return any(field in body for field in _SCHEMA_FIELDS) or (b"\\" in body and bool(_ESCAPED_LETTER.search(body)))


def may_have_images(body: bytes) -> bool:
    """A quick scan of a conversation, in any API's form. It misses no image, but may report one that is not there."""
    return bool((b'"image' in body and _IMAGE_TYPE.search(body)) or (b"\\" in body and _ESCAPED_LETTER.search(body)))


def _images(parts: msgspec.Raw, levels: int = 3) -> Iterator[msgspec.Raw]:
    """The levels are messages, their parts, and those of a tool's result."""
    if levels and _start(parts).startswith(b"["):
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            for part in msgspec.json.decode(parts, type=list[_Part]):
                inner = part.content or part.output
                yield from [part.image_url or part.source] if part.is_image() else _images(inner, levels - 1)


def _is_narrow(text: bytes) -> bool:
    """Whether this JSON takes a byte for each character once it is decoded, as a real image's does."""
    return text.isascii() and text.count(b"\\u") == text.count(b"\\u00")


def _without_files(prompt: bytes | memoryview) -> bytes:
    """Replaces each image's file by a checksum, repeated to about the length of an image's tokens."""
    parts: list[bytes] = []
    text, at = bytes(prompt), 0
    while len(parts) < 2 * _MAX_IMAGES and (mark := _FILE_START.search(text, at, at + 4 * _SEARCH_BYTES)):
        end = text.find(b'"', mark.end())
        parts += [text[at : mark.end()], crc32(memoryview(text)[mark.end() : end]).to_bytes(4) * _IMAGE_TOKENS]
        at = end
    return b"".join([*parts, text[at:]])


def _model_names(form: bytes) -> Iterator[int]:
    """Where a part may be named `model`. Each search ends at a semicolon, which no match has inside it."""
    start = 0
    while start >= 0:
        end = form.find(b";", start + _SEARCH_BYTES)
        yield from (found.end() for found in _MODEL_NAME.finditer(form, start, len(form) if end < 0 else end + 1))
        start = end


def decode_body(body: bytes, into: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=into)
    except msgspec.ValidationError as error:
        raise invalid_field(error) from None
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise invalid_json(body, error) from None
