"""What the gRPC engines share: channels, status codes and the tokenizer download."""

import asyncio
import hashlib
from abc import abstractmethod
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import grpc
import msgspec
from grpc import StatusCode

from corral.domain.workers import Endpoint
from corral.engines.base import Engine, EngineError, Finish, Generation, KeyRefused, Tokens, TransportError

_MAX_MESSAGE_BYTES = 256 << 20
_MAX_ARCHIVE_BYTES = 128 << 20
_ABORT_TIMEOUT_SECS = 2
_SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")

_CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", _MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", _MAX_MESSAGE_BYTES),
    # Otherwise a new channel inherits the reconnect back-off of an old one to the same address.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    # gRPC takes this as its connect timeout.
    ("grpc.min_reconnect_backoff_ms", 5_000),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.keepalive_time_ms", 30_000),
]
_STATUSES = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.OUT_OF_RANGE: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.INTERNAL: 500,
    StatusCode.UNIMPLEMENTED: 501,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}


class GrpcEngine(Engine):
    """An engine that takes and gives token ids."""

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self.metadata = (("authorization", f"Bearer {endpoint.api_key}"),) if endpoint.api_key else ()
        self.channel = self._connect()
        self._aborts: set[asyncio.Task[None]] = set()

    @abstractmethod
    def generate(self, generation: Generation) -> AsyncGenerator[Tokens | Finish]:
        """Tokens, then one Finish. Closing the generator early stops the engine's work."""

    @abstractmethod
    async def fetch_tokenizer(self) -> bytes:
        """A ZIP archive of the tokenizer's files."""

    async def close(self) -> None:
        await asyncio.gather(*self._aborts)
        await self.channel.close()

    def abort_in_background(self, call: Awaitable[object]) -> None:
        async def abort() -> None:
            with suppress(grpc.aio.AioRpcError, TimeoutError):
                await asyncio.wait_for(call, _ABORT_TIMEOUT_SECS)

        task = asyncio.create_task(abort())
        self._aborts.add(task)
        task.add_done_callback(self._aborts.discard)

    @contextmanager
    def rpc_errors(self, *, for_client: bool = False) -> Iterator[None]:
        try:
            yield
        except grpc.aio.AioRpcError as error:
            details = self.quote(error.details() or error.code().name)
            connected = self.channel.get_state() is grpc.ChannelConnectivity.READY
            if error.code() is StatusCode.UNAVAILABLE and not connected:
                raise TransportError(_explain(details)) from None
            if for_client and error.code() is StatusCode.UNAUTHENTICATED:
                raise KeyRefused from None
            status = _STATUSES.get(error.code(), 502)
            raise EngineError(details, status=status, code="bad_request" if status == 400 else None) from None

    def _connect(self) -> grpc.aio.Channel:
        address = self.endpoint.address
        target = f"dns:///{address.authority}"
        if address.scheme == "grpcs":
            return grpc.aio.secure_channel(target, grpc.ssl_channel_credentials(), _CHANNEL_OPTIONS)
        return grpc.aio.insecure_channel(target, _CHANNEL_OPTIONS)


async def collect_archive(chunks: AsyncIterable[Any]) -> bytes:
    archive, checksum = bytearray(), ""
    async for chunk in chunks:
        archive += chunk.data
        checksum = chunk.sha256 or checksum
        if len(archive) > _MAX_ARCHIVE_BYTES:
            raise EngineError(f"the tokenizer archive is larger than {_MAX_ARCHIVE_BYTES >> 20} MiB")
    if hashlib.sha256(archive).hexdigest() != checksum.lower():
        raise EngineError("the tokenizer archive does not match its checksum")
    return bytes(archive)


def parse_sampling_defaults(text: str) -> dict[str, float]:
    try:
        given = msgspec.json.decode(text or "{}", type=dict[str, Any])
    except msgspec.DecodeError:
        return {}
    return {name: given[name] for name in _SAMPLING_DEFAULTS if isinstance(given.get(name), int | float)}


def _explain(details: str) -> str:
    if "connection refused" in details.lower():
        return "cannot connect: connection refused"
    cause = details.removeprefix("failed to connect to all addresses; last error: ")
    return f"the gRPC connection failed: {cause}"
