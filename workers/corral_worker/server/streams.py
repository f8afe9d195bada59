"""Carries the engine's tokens to the calls that wait for them. Runs on the event loop only."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator

import grpc
from smg_grpc_proto.generated import tokenspeed_scheduler_pb2 as pb

from corral_worker.errors import InvalidRequest, QueueFull
from corral_worker.scheduler.engine import Engine
from corral_worker.scheduler.request import Request, Update


class StreamFailed(Exception):
    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


class Stream:
    """One request's output. A slow reader gets larger chunks, and never holds up the engine."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self._tokens: list[int] = []
        self._finish: str | None = None
        self._failure: StreamFailed | None = None
        self._changed = asyncio.Event()

    def push(self, token: int, finish: str | None) -> None:
        self._tokens.append(token)
        self._finish = finish
        self._changed.set()

    def fail(self, code: grpc.StatusCode, message: str) -> None:
        self._failure = StreamFailed(code, message)
        self._changed.set()

    async def responses(self, *, chunked: bool, keep_stop: bool) -> AsyncIterator[pb.GenerateResponse]:
        request_id, prompt_tokens = self.request.id, len(self.request.prompt)
        sent = 0
        while True:
            await self._changed.wait()
            self._changed.clear()
            # Read together: more may arrive while a chunk is being written.
            count, finish, failure = len(self._tokens), self._finish, self._failure
            end = count - 1 if finish == "stop" and not keep_stop else count
            if chunked and end > sent:
                chunk = pb.GenerateStreamChunk(
                    token_ids=self._tokens[sent:end], prompt_tokens=prompt_tokens, completion_tokens=count
                )
                yield pb.GenerateResponse(request_id=request_id, chunk=chunk)
            if failure:
                raise failure
            if finish:
                break
            if chunked:
                sent = end
        # As TokenSpeed's does, a streamed Complete repeats the last delta.
        complete = pb.GenerateComplete(
            output_ids=self._tokens[sent:end],
            finish_reason=finish,
            prompt_tokens=prompt_tokens,
            completion_tokens=count,
            matched_token_id=self._tokens[-1] if finish == "stop" else None,
        )
        yield pb.GenerateResponse(request_id=request_id, complete=complete)


class Streams:
    """The requests that are in the engine, by id."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._live: dict[str, tuple[Stream, Engine]] = {}
        self._open = 0  # also counts calls whose request has finished but that are still writing
        self._all_closed = asyncio.Event()

    @contextlib.contextmanager
    def open(self, engine: Engine, request: Request) -> Iterator[Stream]:
        """Submit a request. However the block ends, the request is out of the engine afterwards."""
        if request.id in self._live:
            raise InvalidRequest(f"request_id {request.id[:200]} is already in use")
        if len(self._live) >= self._capacity:
            raise QueueFull(f"the queue is full: {self._capacity} requests are running or waiting")
        stream = Stream(request)
        self._live[request.id] = stream, engine
        self._open += 1
        self._all_closed.clear()
        try:
            engine.add(request)
            yield stream
        finally:
            if self._find(request):
                self.abort(request.id)
            self._open -= 1
            if not self._open:
                self._all_closed.set()

    def deliver(self, updates: list[Update]) -> None:
        for update in updates:
            if (stream := self._find(update.request)) is None:
                continue
            if update.token is None:
                stream.fail(grpc.StatusCode.INTERNAL, "the model's logits are not finite")
            else:
                stream.push(update.token, update.finish)
            if update.finish:
                del self._live[update.request.id]

    def abort(self, request_id: str, code: grpc.StatusCode = grpc.StatusCode.ABORTED, message: str = "aborted") -> bool:
        if request_id not in self._live:
            return False
        stream, engine = self._live.pop(request_id)
        engine.abort(stream.request)
        stream.fail(code, message)
        return True

    def abort_all(self, code: grpc.StatusCode, message: str) -> None:
        for request_id in list(self._live):
            self.abort(request_id, code, message)

    async def wait_closed(self) -> None:
        if self._open:
            await self._all_closed.wait()

    def _find(self, request: Request) -> Stream | None:
        """Its id may since have passed to another request."""
        entry = self._live.get(request.id)
        return entry[0] if entry and entry[0].request is request else None
