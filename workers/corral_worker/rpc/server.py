"""Listens, and runs each call's handler. It takes the servicers that grpcio's generated code registers."""

import asyncio
import logging
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from google.protobuf.message import DecodeError, Message
from grpc import StatusCode

from corral_worker.rpc.call import Call
from corral_worker.rpc.connection import Connection
from corral_worker.rpc.messages import Status, read_message, timeout_secs
from corral_worker.sockets import configure_connection

log = logging.getLogger(__name__)

_BACKLOG = 1024


class Server:
    def __init__(self, max_message_bytes: int) -> None:
        self._max_message_bytes = max_message_bytes
        self._methods: dict[str, Any] = {}
        self._listeners: list[asyncio.Server] = []
        self._connections: set[Connection] = set()

    def add_generic_rpc_handlers(self, _: object) -> None:
        """Generated code registers its methods both here and below."""

    def add_registered_method_handlers(self, service: str, handlers: Mapping[str, Any]) -> None:
        for name, handler in handlers.items():
            function = handler.unary_unary or handler.unary_stream
            # A method that the servicer does not define is a plain function of its generated base class.
            if asyncio.iscoroutinefunction(function):
                self._methods[f"/{service}/{name}"] = handler

    async def start(self, sockets: Sequence[socket.socket]) -> None:
        loop = asyncio.get_running_loop()
        for listener in sockets:
            configure_connection(listener)  # accepted sockets inherit its options
            self._listeners.append(await loop.create_server(self._connect, sock=listener, backlog=_BACKLOG))

    async def stop(self, grace_secs: float) -> None:
        """Calls get `grace_secs` to end, and then their last bytes as long to leave."""
        for listener in self._listeners:
            listener.close()
        if tasks := [task for connection in self._connections for task in connection.tasks.values()]:
            await asyncio.wait(tasks, timeout=grace_secs)
        for connection in list(self._connections):
            connection.close()
        if closing := [connection.closed for connection in self._connections]:
            await asyncio.wait(closing, timeout=grace_secs)

    def _connect(self) -> Connection:
        connection = Connection(self._handle, self._methods, self._max_message_bytes)
        self._connections.add(connection)
        connection.closed.add_done_callback(lambda _: self._connections.discard(connection))
        return connection

    async def _handle(self, call: Call, body: bytearray) -> None:
        status = Status(StatusCode.DEADLINE_EXCEEDED, "the deadline has passed")
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_secs(call.metadata.get("grpc-timeout", ""))):
                outcome = await self._run(call, body)
                await call.drain()
                status = outcome
        call.finish(status)

    async def _run(self, call: Call, body: bytearray) -> Status:
        method = self._methods[call.metadata[":path"]]
        try:
            request = self._decode(method, call, body)
            body.clear()  # pixels are large, and the call may be long
            if method.unary_stream:
                await method.unary_stream(request, call)
            else:
                call.send(await method.unary_unary(request, call))
        except Status as status:
            return status.with_traceback(None)
        except Exception as error:
            log.exception("a call failed")
            return Status(StatusCode.UNKNOWN, type(error).__name__)
        return Status(StatusCode.OK)

    def _decode(self, method: Any, call: Call, body: bytearray) -> Message:
        data = read_message(body, call.metadata.get("grpc-encoding", "identity"), self._max_message_bytes)
        try:
            request: Message = method.request_deserializer(data)
        except DecodeError as error:
            raise Status(StatusCode.INTERNAL, f"cannot read the request: {error}") from None
        return request
