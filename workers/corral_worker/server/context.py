"""The state of each Generate or Encode call, and admission to the worker's queue."""

import asyncio
import contextlib
import logging
import re
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import TypeVar

from grpc import StatusCode
from smg_grpc_proto.generated.tokenspeed_encoder_pb2 import EncodeRequest
from smg_grpc_proto.generated.tokenspeed_scheduler_pb2 import GenerateRequest

from corral_common.logs import fields
from corral_protos.worker_admin_pb2 import Record
from corral_worker.errors import InvalidRequest, QueueFull
from corral_worker.multimodal.tensors import ShmFiles
from corral_worker.server.metrics import Metrics

log = logging.getLogger("corral_worker.requests")

T = TypeVar("T")

MAX_RECORDS = 4096
MAX_RECORDED_ID_CHARS = 200
MAX_CLIENT_ID_CHARS = 128
MAX_MESSAGE_CHARS = 1000  # gRPC limits the size of a status
_TRACEPARENT = re.compile(r"[\da-f]{2}-([\da-f]{32})-")


class RequestError(Exception):
    """Ends a call with this gRPC status. `failed_peers` are the bootstrap addresses of senders that did not deliver."""

    def __init__(self, code: StatusCode, message: str, failed_peers: Sequence[str] = ()) -> None:
        super().__init__(message[:MAX_MESSAGE_CHARS])
        self.code = code
        self.failed_peers = failed_peers


def as_request_error(error: BaseException) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, InvalidRequest):
        return RequestError(StatusCode.INVALID_ARGUMENT, str(error))
    if isinstance(error, QueueFull):
        return RequestError(StatusCode.RESOURCE_EXHAUSTED, str(error))
    if isinstance(error, MemoryError):
        return RequestError(StatusCode.RESOURCE_EXHAUSTED, "the worker is out of memory")
    if isinstance(error, asyncio.CancelledError):
        return RequestError(StatusCode.CANCELLED, "cancelled")
    return RequestError(StatusCode.INTERNAL, f"{type(error).__name__}: {error}")


class RequestContext:
    """One call's ids, timings, counts and outcome. It keeps nothing of the prompt or the output."""

    def __init__(
        self,
        message: GenerateRequest | EncodeRequest,
        role: str,
        headers: Mapping[str, str],
        metrics: Metrics | None,
    ) -> None:
        traceparent = _TRACEPARENT.match(headers.get("traceparent", ""))
        self.id = message.request_id
        #: The router's id for the client's request. Its encode, prefill and decode calls share it.
        self.client_request_id = headers.get("x-request-id", "")[:MAX_CLIENT_ID_CHARS] or None
        self.record = Record(request_id=self.id[:MAX_RECORDED_ID_CHARS], role=role, outcome="running")
        self.shm_files = ShmFiles(message.mm_inputs)
        self.unfinished = 0  # choices; each counts against the queue's capacity
        self._trace_id = traceparent[1] if traceparent else None
        self._metrics = metrics
        self._started_at = time.monotonic()
        self._first_token_secs: float | None = None
        self._last_token_at: dict[int, float] = {}  # by choice
        self._output_tokens = 0
        self._failure: RequestError | None = None
        self._on_failure: list[Callable[[RequestError], object]] = []

    @property
    def is_running(self) -> bool:
        return self.record.outcome == "running"

    def complete(self) -> None:
        if self.is_running:
            self.record.outcome, self.unfinished = "completed", 0

    def fail(self, failure: RequestError) -> None:
        """Runs the `on_failure` callbacks, which free its pages and rooms. Does nothing once the call has ended."""
        if self.is_running:
            self.record.outcome, self.unfinished, self._failure = failure.code.name.lower(), 0, failure
            for callback in self._on_failure.copy():
                callback(failure)

    @contextlib.contextmanager
    def on_failure(self, callback: Callable[[RequestError], object]) -> Iterator[None]:
        """Run `callback` if the call fails during the block. Raises if it has failed already."""
        if self._failure:
            raise self._failure
        self._on_failure.append(callback)
        try:
            yield
        finally:
            self._on_failure.remove(callback)

    async def gather(self, *work: Awaitable[T]) -> list[T]:
        """Like `asyncio.gather`, but cancels all of the work if a part fails, or if the call does, as by Abort."""
        if not work:
            return []
        tasks = [asyncio.ensure_future(part) for part in work]
        together = asyncio.gather(*tasks)
        try:
            with self.on_failure(lambda _: together.cancel()):
                return await together
        except asyncio.CancelledError:
            current = asyncio.current_task()
            if self._failure and not (current and current.cancelling()):
                raise self._failure from None
            raise
        finally:
            for task in tasks:
                task.cancel()
            together.add_done_callback(lambda done: done.exception())  # or asyncio logs it as never retrieved

    def record_token(self, choice: int) -> None:
        self._output_tokens += 1
        if self._first_token_secs is None:
            self._first_token_secs = time.monotonic() - self._started_at
            if self._metrics:
                self._metrics.time_to_first_token.observe(self._first_token_secs)
        if self._metrics:
            now, last = time.monotonic(), self._last_token_at.get(choice)
            self._last_token_at[choice] = now
            self._metrics.output_tokens.inc()
            if last is not None:
                self._metrics.token_gap.observe(now - last)

    def record_end(self) -> None:
        record, secs = self.record, time.monotonic() - self._started_at
        if self._metrics:
            self._metrics.record_request(record, secs)
        summary = fields(
            request_id=self.client_request_id,
            trace_id=self._trace_id,
            call_id=record.request_id,
            role=record.role,
            outcome=record.outcome,
            duration_ms=round(secs * 1000, 1),
            first_token_ms=self._first_token_secs and round(self._first_token_secs * 1000, 1),
            prompt_tokens=record.prompt_tokens,
            cached_tokens=record.cached_tokens,
            output_tokens=self._output_tokens,
        )
        log.info("request", extra=summary)


class RequestTracker:
    """Admits calls while the queue has capacity, finds them for Abort, and keeps their records."""

    def __init__(self, capacity: int) -> None:
        self.records: deque[Record] = deque(maxlen=MAX_RECORDS)
        self._capacity = capacity
        self._open: set[RequestContext] = set()  # includes calls that have ended but are still writing
        self._all_closed = asyncio.Event()

    @property
    def unfinished(self) -> int:
        return sum(ctx.unfinished for ctx in self._open)

    @contextlib.contextmanager
    def admit(self, ctx: RequestContext, choices: int = 1) -> Iterator[None]:
        """The call ends with the block, if not before. It is logged then, also if it was refused."""
        self.records.append(ctx.record)
        try:
            self._check(ctx, choices)
            ctx.unfinished = choices
            self._open.add(ctx)
            self._all_closed.clear()
            yield
            ctx.complete()
        except BaseException as error:
            ctx.fail(as_request_error(error))
            raise
        finally:
            self._open.discard(ctx)
            if not self._open:
                self._all_closed.set()
            ctx.record_end()

    def abort(self, request_id: str) -> bool:
        if ctx := self._find_running(request_id):
            ctx.fail(RequestError(StatusCode.ABORTED, "aborted"))
        return ctx is not None

    def abort_all(self, code: StatusCode, message: str) -> None:
        for ctx in list(self._open):
            ctx.fail(RequestError(code, message))

    async def wait_closed(self) -> None:
        if self._open:
            await self._all_closed.wait()

    def _find_running(self, request_id: str) -> RequestContext | None:
        return next((ctx for ctx in self._open if ctx.id == request_id and ctx.is_running), None)

    def _check(self, ctx: RequestContext, choices: int) -> None:
        if not ctx.id:
            raise InvalidRequest("request_id is empty")
        if self._find_running(ctx.id):
            raise InvalidRequest(f"request_id {ctx.record.request_id} is already in use")
        if choices > self._capacity:
            raise InvalidRequest(f"n is {choices}, but this worker holds only {self._capacity} requests")
        if (taken := self.unfinished) + choices > self._capacity:
            raise QueueFull(f"the queue is full: {taken} of {self._capacity} requests are running or waiting")
