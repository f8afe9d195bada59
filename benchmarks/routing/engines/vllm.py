"""Enough of vLLM's HTTP server for a router, on a bare protocol."""

import asyncio
import re
from abc import ABC, abstractmethod
from functools import cache
from typing import cast

import httptools
import msgspec

from benchmarks.routing.chats import MODEL, answer
from benchmarks.routing.engines.model import Load
from benchmarks.routing.trace import BLOCK_TOKENS

_LISTED = {"id": MODEL, "object": "model", "owned_by": "vllm", "root": "/weights", "max_model_len": 131072}
_PAGES = {
    "/health": b"",
    "/version": b'{"version":"0.11.0"}',
    "/v1/models": msgspec.json.encode({"object": "list", "data": [_LISTED]}),
}
_GAUGES = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
_ENVELOPE = {"id": "chatcmpl-5f1c0e7a9b3d4c62a8e0d17b6f24c953", "created": 1760000000, "model": MODEL}
_STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


class Message(msgspec.Struct):
    content: str


class Chat(msgspec.Struct):
    messages: list[Message]
    max_tokens: int
    stream: bool = False


class Engine(ABC):
    @abstractmethod
    def generate(self, chat: Chat, connection: "Connection") -> None: ...

    @abstractmethod
    def load(self) -> Load | None:
        """None for an engine that has no metrics."""

    async def listen(self) -> str:
        server = await asyncio.get_running_loop().create_server(lambda: Connection(self), "127.0.0.1", 0, backlog=4096)
        return f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"


class Connection(asyncio.Protocol):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._parser = httptools.HttpRequestParser(self)
        self._url = b""
        self._body: list[bytes] = []
        #: Whether the request that has just arrived is one of Corral's checks.
        self.is_check = False

    @property
    def is_open(self) -> bool:
        return not self._transport.is_closing()

    def send_completion(self, prompt_tokens: int, tokens: int) -> None:
        message = {"role": "assistant", "content": answer(0, tokens)}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": "length"}
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": tokens, "total_tokens": prompt_tokens + tokens}
        self._send(msgspec.json.encode(_ENVELOPE | {"object": "chat.completion", "choices": [choice], "usage": usage}))

    def begin_stream(self) -> None:
        """vLLM sends the head at once, so it tells nothing about the prefill."""
        self._transport.write(_STREAM_HEAD)

    def send_tokens(self, start: int, end: int, total: int, prompt_tokens: int = 0) -> None:
        """With `prompt_tokens`, the stream ends with its usage."""
        if self.is_open:
            self._transport.write(_events(start, end, end == total, prompt_tokens))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_message_begin(self) -> None:
        self.is_check = False

    def on_header(self, name: bytes, value: bytes) -> None:
        self.is_check |= name.lower() == b"x-corral-check"

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_body(self, body: bytes) -> None:
        self._body.append(body)

    def on_message_complete(self) -> None:
        # Under /shardN, one engine stands for many.
        path, body = re.sub(r"^/shard\d+", "", self._url.decode()), b"".join(self._body)
        self._url, self._body = b"", []
        if path == "/v1/chat/completions":
            self._engine.generate(msgspec.json.decode(body, type=Chat), self)
        elif path == "/metrics" and (load := self._engine.load()):
            self._send(_metrics(load), kind=b"text/plain; version=0.0.4")
        elif path in _PAGES:
            self._send(_PAGES[path])
        else:
            self._send(b'{"detail":"Not Found"}', b"404 Not Found")

    def _send(self, body: bytes, status: bytes = b"200 OK", kind: bytes = b"application/json") -> None:
        head = b"HTTP/1.1 %b\r\ncontent-type: %b\r\ncontent-length: %d\r\n\r\n" % (status, kind, len(body))
        if self.is_open:
            self._transport.write(head + body)


def _metrics(load: Load) -> bytes:
    lines = [
        f'# TYPE vllm:{name} gauge\nvllm:{name}{{engine="0",model_name="{MODEL}"}} {float(value)}\n'
        for name, value in zip(_GAUGES, load[:3], strict=True)
    ]
    cache = f'block_size="{BLOCK_TOKENS}",engine="0",num_gpu_blocks="{load.cache_blocks}"'
    return "".join([*lines, f"# TYPE vllm:cache_config_info gauge\nvllm:cache_config_info{{{cache}}} 1.0\n"]).encode()


@cache
def _events(start: int, end: int, is_last: bool, prompt_tokens: int) -> bytes:
    role = _event({"role": "assistant", "content": ""}, None) if start == 0 else b""
    text = _event({"content": answer(start, end)}, "length" if is_last else None)
    if prompt_tokens:
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": end}
        text += _chunk(b"data: %b\n\n" % msgspec.json.encode(_ENVELOPE | {"choices": [], "usage": usage}))
    return role + text + (_chunk(b"data: [DONE]\n\n") + _chunk(b"") if is_last else b"")


def _event(delta: dict[str, str], finish_reason: str | None) -> bytes:
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
    event = _ENVELOPE | {"object": "chat.completion.chunk", "choices": [choice]}
    return _chunk(b"data: %b\n\n" % msgspec.json.encode(event))


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)
