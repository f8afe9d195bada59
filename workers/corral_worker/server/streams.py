"""Carries the engine's tokens to the calls that wait for them. Runs on the event loop only."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import grpc

from corral_worker.errors import InvalidRequest, QueueFull
from corral_worker.scheduler.engine import Engine
from corral_worker.scheduler.request import Request, Update
from corral_worker.server.responses import Stream


@dataclass(frozen=True)
class _Call:
    stream: Stream
    engine: Engine
    unfinished: set[Request]


class Streams:
    """The calls that have requests in the engine, by id."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._live: dict[str, _Call] = {}
        self._requests = 0
        self._open = 0  # also counts calls whose requests have finished but that are still writing
        self._all_closed = asyncio.Event()

    @contextlib.contextmanager
    def open(self, engine: Engine, requests: Sequence[Request]) -> Iterator[Stream]:
        """Submit a call's choices. However the block ends, they are out of the engine afterwards."""
        call_id = requests[0].id
        if call_id in self._live:
            raise InvalidRequest(f"request_id {call_id[:200]} is already in use")
        if len(requests) > self._capacity:
            raise InvalidRequest(f"n is {len(requests)}, but this worker holds only {self._capacity} requests")
        if self._requests + len(requests) > self._capacity:
            raise QueueFull(f"the queue is full: {self._requests} of {self._capacity} requests are running or waiting")
        call = self._live[call_id] = _Call(Stream(requests), engine, set(requests))
        self._requests += len(requests)
        self._open += 1
        self._all_closed.clear()
        try:
            engine.add(*requests)
            yield call.stream
        finally:
            if self._live.get(call_id) is call:
                self.abort(call_id)
            self._open -= 1
            if not self._open:
                self._all_closed.set()

    def deliver(self, updates: list[Update]) -> None:
        for update in updates:
            request = update.request
            call = self._live.get(request.id)
            if call is None or request not in call.unfinished:  # its id may since have passed to another call
                continue
            if update.sampled is None:
                self.abort(request.id, *_explain_failure(request))
                continue
            call.stream.push(request.index, update.sampled, update.finish)
            if update.finish:
                call.unfinished.remove(request)
                self._requests -= 1
                if not call.unfinished:
                    del self._live[request.id]

    def abort(self, call_id: str, code: grpc.StatusCode = grpc.StatusCode.ABORTED, message: str = "aborted") -> bool:
        call = self._live.pop(call_id, None)
        if call is None:
            return False
        self._requests -= len(call.unfinished)
        call.engine.abort(*call.unfinished)
        call.stream.fail(code, message)
        return True

    def abort_all(self, code: grpc.StatusCode, message: str) -> None:
        for call_id in list(self._live):
            self.abort(call_id, code, message)

    async def wait_closed(self) -> None:
        if self._open:
            await self._all_closed.wait()


def _explain_failure(request: Request) -> tuple[grpc.StatusCode, str]:
    if request.guide and request.guide.error:
        return grpc.StatusCode.INVALID_ARGUMENT, f"the constraint cannot be followed: {request.guide.error}"
    if request.guide and len(request.output) < request.min_new_tokens:
        return grpc.StatusCode.INVALID_ARGUMENT, "the constraint allows only stop tokens, before min_new_tokens"
    return grpc.StatusCode.INTERNAL, "the model's logits are not finite"
