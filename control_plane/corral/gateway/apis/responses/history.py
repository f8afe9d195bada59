"""Stored responses. Each has its whole conversation, so it outlives those before it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar

import msgspec
from msgspec import Raw, Struct

from corral.domain.errors import InvalidRequest, NotFound
from corral.gateway.limits import RequestMemory
from corral.gateway.request import ClientRequest, decode_body
from corral.gateway.threads import run_by_size

T = TypeVar("T")

# Copying JSON is this many times as fast as tokenizing it, and below this size is done on the event loop.
_COPY_SPEEDUP, _INLINE_BYTES = 64, 256 << 10


class ResponseStore(Protocol):
    """Shared by all routers. `key` is the caller's secret, and no other finds what was saved with it."""

    async def save(self, key: str, response_id: str, content: bytes) -> bool:
        """Returns whether it was stored, without waiting long for a database that is down."""

    async def load(self, key: str, response_id: str) -> bytes | None: ...

    async def delete(self, key: str, response_id: str) -> bool: ...


class Storing(Struct):
    store: bool | None = None
    previous_response_id: str | None = None


async def read_storing(request: ClientRequest) -> Storing:
    return await _copy(len(request.body), lambda: decode_body(request.body, Storing))


class _Stored(Struct):
    """The format of stored content."""

    #: A list of items.
    input: Raw
    response: Raw


class _Input(Struct):
    input: str | list[Raw] | None = None

    def items(self) -> list[Raw]:
        if isinstance(self.input, str):
            return [Raw(msgspec.json.encode({"type": "message", "role": "user", "content": self.input}))]
        return self.input or []


class _Output(Struct):
    output: list[Raw]


@dataclass(frozen=True)
class History:
    """One caller's responses, for the length of a request."""

    store: ResponseStore
    #: Empty for all who need no key.
    key: str
    memory: RequestMemory
    max_body_bytes: int

    async def save(self, request: ClientRequest, response_id: str, response: bytes) -> bool:
        def pack() -> bytes:
            items = msgspec.json.encode(decode_body(request.body, _Input).items())
            return msgspec.json.encode(_Stored(Raw(items), Raw(response)))

        try:
            content = await _copy(len(request.body), pack)
        except InvalidRequest:  # an engine took an input of some form of its own
            return False
        return await self.store.save(self.key, response_id, content)

    async def response(self, response_id: str) -> bytes:
        if (content := await self._load(response_id)) is None:
            raise _not_found(response_id, "response_not_found")
        stored = await _copy(len(content), lambda: msgspec.json.decode(content, type=_Stored))
        return bytes(stored.response)

    async def delete(self, response_id: str) -> None:
        if not await self.store.delete(self.key, response_id):
            raise _not_found(response_id, "response_not_found")

    async def follow_up(self, previous_id: str, request: ClientRequest) -> ClientRequest:
        """The request with the whole conversation as its input, which any worker can serve."""
        if (content := await self._load(previous_id)) is None:
            raise _not_found(previous_id, "previous_response_not_found", "previous_response_id")

        def expand() -> ClientRequest:
            stored = msgspec.json.decode(content, type=_Stored)
            items = msgspec.json.decode(stored.input, type=list[Raw])
            items += msgspec.json.decode(stored.response, type=_Output).output
            items += decode_body(request.body, _Input).items()
            body = request.body_for(request.model or "", {"input": items, "previous_response_id": msgspec.UNSET})
            if len(body) > self.max_body_bytes:
                message = f"With the conversation before it, the body is larger than {self.max_body_bytes} bytes"
                raise InvalidRequest(message, code="body_too_large", param="previous_response_id", status=413)
            return ClientRequest.parse(request.path, request.query, request.headers, body)

        return await _copy(len(content) + len(request.body), expand)

    async def _load(self, response_id: str) -> bytes | None:
        if content := await self.store.load(self.key, response_id):
            self.memory.add(len(content))
        return content


async def _copy(size: int, work: Callable[[], T]) -> T:
    return work() if size <= _INLINE_BYTES else await run_by_size(size // _COPY_SPEEDUP, work)


def _not_found(response_id: str, code: str, param: str | None = None) -> NotFound:
    message = f"This key has no response {response_id[:100]!r}. It may have expired, or not have been stored"
    return NotFound(message, code=code, param=param)
