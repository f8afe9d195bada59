"""The Generate and Encode calls that a worker has accepted, and its record of them. Runs on the event loop only."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

import grpc

from corral_protos.worker_admin_pb2 import Record
from corral_worker.errors import InvalidRequest, QueueFull
from corral_worker.server.trail import Trail

T = TypeVar("T")

MOST_RECORDS = 4096
_LONGEST_RECORDED_ID = 200
_LONGEST_MESSAGE = 1000  # gRPC limits the size of a status


class CallFailed(Exception):
    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message[:_LONGEST_MESSAGE])
        self.code = code


def failure_of(error: BaseException) -> CallFailed:
    if isinstance(error, CallFailed):
        return error
    if isinstance(error, InvalidRequest):
        return CallFailed(grpc.StatusCode.INVALID_ARGUMENT, str(error))
    if isinstance(error, QueueFull):
        return CallFailed(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
    if isinstance(error, asyncio.CancelledError | grpc.aio.BaseError):  # the latter from a write to a closed call
        return CallFailed(grpc.StatusCode.CANCELLED, "cancelled")
    return CallFailed(grpc.StatusCode.INTERNAL, f"{type(error).__name__}: {error}")


class Call:
    """It holds its id, and a place in the queue for each unfinished choice, until it ends."""

    def __init__(self, record: Record, trail: Trail, places: int, on_end: Callable[[], object]) -> None:
        self.record = record
        self.trail = trail
        self.places = places
        self._on_end = on_end
        self._failure: CallFailed | None = None
        self._on_failure: list[Callable[[CallFailed], object]] = []

    def complete(self) -> None:
        self._end("completed")

    def fail(self, failure: CallFailed) -> None:
        """Frees all that it holds before returning. Does nothing once it has ended."""
        if self._end(failure.code.name.lower()):
            self._failure = failure
            for callback in self._on_failure.copy():
                callback(failure)

    @contextlib.contextmanager
    def on_failure(self, callback: Callable[[CallFailed], object]) -> Iterator[None]:
        if self._failure:
            raise self._failure
        self._on_failure.append(callback)
        try:
            yield
        finally:
            self._on_failure.remove(callback)

    async def wait(self, *work: Awaitable[T]) -> list[T]:
        """Await all of it together. If a part or the call fails, the rest is cancelled."""
        if not work:
            return []
        tasks = [asyncio.ensure_future(part) for part in work]
        together = asyncio.gather(*tasks)
        try:
            with self.on_failure(lambda _: together.cancel()):
                return await together
        except asyncio.CancelledError:
            if self._failure and not _is_being_cancelled():
                raise self._failure from None
            raise
        finally:
            for task in tasks:
                task.cancel()
            together.add_done_callback(lambda done: done.exception())  # or asyncio logs one that nobody awaited

    def _end(self, outcome: str) -> bool:
        if self.record.outcome != "running":
            return False
        self.record.outcome = outcome
        self._on_end()
        return True


class Calls:
    def __init__(self, role: str, capacity: int) -> None:
        self._role = role
        self._capacity = capacity
        self._live: dict[str, Call] = {}
        self._records: deque[Record] = deque(maxlen=MOST_RECORDS)
        self._open = 0  # also counts calls that have ended but are still writing
        self._all_closed = asyncio.Event()

    @property
    def places(self) -> int:
        return sum(call.places for call in self._live.values())

    def records(self, id_prefix: str) -> list[Record]:
        return [record for record in self._records if record.request_id.startswith(id_prefix)]

    @contextlib.contextmanager
    def open(self, call_id: str, places: int, trail: Trail) -> Iterator[Call]:
        """The call ends with the block, if not before."""
        record = Record(request_id=call_id[:_LONGEST_RECORDED_ID], role=self._role, outcome="running")
        self._records.append(record)
        try:
            self._check(call_id, places)
        except Exception as error:
            record.outcome = failure_of(error).code.name.lower()
            trail.end(record)
            raise
        call = self._live[call_id] = Call(record, trail, places, lambda: self._live.pop(call_id))
        self._open += 1
        self._all_closed.clear()
        try:
            yield call
            call.complete()
        except BaseException as error:
            call.fail(failure_of(error))
            raise
        finally:
            self._open -= 1
            if not self._open:
                self._all_closed.set()
            trail.end(record)

    def abort(self, call_id: str) -> bool:
        if call := self._live.get(call_id):
            call.fail(CallFailed(grpc.StatusCode.ABORTED, "aborted"))
        return call is not None

    def abort_all(self, code: grpc.StatusCode, message: str) -> None:
        for call in list(self._live.values()):
            call.fail(CallFailed(code, message))

    async def wait_closed(self) -> None:
        if self._open:
            await self._all_closed.wait()

    def _check(self, call_id: str, places: int) -> None:
        if not call_id:
            raise InvalidRequest("request_id is empty")
        if call_id in self._live:
            raise InvalidRequest(f"request_id {call_id[:_LONGEST_RECORDED_ID]} is already in use")
        if places > self._capacity:
            raise InvalidRequest(f"n is {places}, but this worker holds only {self._capacity} requests")
        if (taken := self.places) + places > self._capacity:
            raise QueueFull(f"the queue is full: {taken} of {self._capacity} requests are running or waiting")


def _is_being_cancelled() -> bool:
    task = asyncio.current_task()
    return bool(task and task.cancelling())
