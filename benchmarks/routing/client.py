"""A keep-alive chat client on a bare protocol. While a reply comes it only stores it, to leave the router the CPU."""

import asyncio
import re
import time
from typing import cast

import httptools
import msgspec

from benchmarks.routing.chats import answer, fresh_chat

_HEAD = (
    b"POST /v1/chat/completions HTTP/1.1\r\nhost: 127.0.0.1:%d\r\n%b"
    b"content-type: application/json\r\ncontent-length: %d\r\n\r\n"
)
_TEXT = re.compile(rb'"content": ?"[^"]')
#: Below any server's keep-alive time, so that no request meets a closing connection.
_IDLE_SECS = 2
_REPLY_SECS = 120


class Reply:
    """Times are those of `time.monotonic`."""

    def __init__(self) -> None:
        self.sent_at = time.monotonic()
        self.first_token_at = self.ended_at = 0.0
        self.status = 0
        self.parts: list[bytes] = []
        self.ended = asyncio.Event()

    def __str__(self) -> str:
        return f"status {self.status}, ending in {b''.join(self.parts)[-300:]!r}"

    def is_whole(self, tokens: int) -> bool:
        body = b"".join(self.parts)
        if self.status != 200:
            return False
        if body.startswith(b"{"):
            return bool(msgspec.json.decode(body)["choices"][0]["message"]["content"] == answer(0, tokens))
        data = [line.removeprefix(b"data:").strip() for line in body.splitlines() if line.startswith(b"data:")]
        if data[-1:] != [b"[DONE]"]:
            return False
        choices = [choice for event in data[:-1] for choice in msgspec.json.decode(event).get("choices", ())]
        return "".join(choice["delta"].get("content") or "" for choice in choices) == answer(0, tokens)


class _Connection(asyncio.Protocol):
    def __init__(self, idle: list["_Connection"]) -> None:
        self.reply = Reply()
        self._idle = idle
        self._parser = httptools.HttpResponseParser(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def connection_lost(self, error: Exception | None) -> None:
        self.reply.ended.set()

    def on_body(self, body: bytes) -> None:
        self.reply.parts.append(body)
        if not self.reply.first_token_at and _TEXT.search(body):
            self.reply.first_token_at = time.monotonic()

    def on_message_complete(self) -> None:
        self.reply.status, self.reply.ended_at = self._parser.get_status_code(), time.monotonic()
        self.reply.ended.set()
        if self._parser.should_keep_alive():
            self._idle.append(self)


class Client:
    def __init__(self, port: int, reply_secs: float = _REPLY_SECS, key: str = "") -> None:
        self._authorization = f"authorization: Bearer {key}\r\n".encode() if key else b""
        self._port, self._reply_secs = port, reply_secs
        self._connections: list[_Connection] = []
        self._idle: list[_Connection] = []

    async def send(self, body: bytes) -> Reply:
        """Returns at once, and the reply fills as it comes."""
        reply = Reply()
        connection = await self._connection()
        connection.reply = reply
        connection.transport.write(_HEAD % (self._port, self._authorization, len(body)) + body)
        return reply

    async def ask(self, body: bytes) -> Reply:
        """A reply that was cut short, or never came, has status 0."""
        reply = await self.send(body)
        timer = asyncio.get_running_loop().call_later(self._reply_secs, reply.ended.set)
        await reply.ended.wait()
        timer.cancel()
        return reply

    def close(self) -> None:
        for connection in self._connections:
            connection.transport.abort()

    async def _connection(self) -> _Connection:
        while self._idle:
            connection = self._idle.pop()
            if not connection.transport.is_closing() and time.monotonic() - connection.reply.ended_at < _IDLE_SECS:
                return connection
            connection.transport.close()
        loop = asyncio.get_running_loop()
        _, connection = await loop.create_connection(lambda: _Connection(self._idle), "127.0.0.1", self._port)
        self._connections.append(connection)
        return connection


async def keep_busy(
    port: int, clients: int, requests: int, *, tokens: int = 1, stream: bool = False, key: str = ""
) -> None:
    """Each client sends a new request as soon as its last is answered. Every answer must be whole."""
    client, turns = Client(port, key=key), iter(range(requests))

    async def work() -> None:
        for _ in turns:
            reply = await client.ask(fresh_chat(tokens, stream=stream))
            assert reply.is_whole(tokens), f"A broken answer: {reply}"

    try:
        await asyncio.gather(*(work() for _ in range(clients)))
    finally:
        client.close()
