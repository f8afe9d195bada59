"""Calls between a supervisor and one of its processes, over a socket pair that only those two have."""

import asyncio
import inspect
import pickle
import socket
from collections.abc import Callable, Mapping
from itertools import count
from typing import Any, Literal

from corral.transport.frames import Frames

#: The first five go to a serving process, and the rest to the supervisor.
Call = Literal["start", "stop", "abort", "nudge", "own_metrics", "ready", "failed", "committed", "catch_up", "metrics"]
_REPLY = "reply"


class ChannelClosed(Exception):
    pass


class Channel:
    def __init__(self, handlers: Mapping[Call, Callable[..., Any]]) -> None:
        self.closed = asyncio.Event()
        self._handlers = handlers
        self._frames = Frames(self._receive, self._close)
        self._numbers = count(1)
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def open(self, own_end: socket.socket) -> None:
        await asyncio.get_running_loop().create_unix_connection(lambda: self._frames, sock=own_end)

    def tell(self, call: Call, *arguments: Any) -> None:
        self._frames.send(pickle.dumps((call, 0, arguments)))

    async def ask(self, call: Call, *arguments: Any) -> Any:
        if self.closed.is_set():
            raise ChannelClosed
        number = next(self._numbers)
        reply = self._waiting[number] = asyncio.get_running_loop().create_future()
        self._frames.send(pickle.dumps((call, number, arguments)))
        try:
            return await reply
        finally:
            del self._waiting[number]

    def _receive(self, data: bytes) -> None:
        call, number, arguments = pickle.loads(data)
        if call != _REPLY:
            self._tasks.add(task := asyncio.create_task(self._answer(call, number, arguments)))
            task.add_done_callback(self._tasks.discard)
        elif (reply := self._waiting.get(number)) and not reply.done():
            reply.set_result(arguments)

    async def _answer(self, call: Call, number: int, arguments: tuple[Any, ...]) -> None:
        result = self._handlers[call](*arguments)
        result = await result if inspect.isawaitable(result) else result
        if number:
            self._frames.send(pickle.dumps((_REPLY, number, result)))

    def _close(self) -> None:
        self.closed.set()
        for reply in self._waiting.values():
            if not reply.done():
                reply.set_exception(ChannelClosed())
