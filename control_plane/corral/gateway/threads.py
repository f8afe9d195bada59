"""Threads for the work that grows with a request."""

import asyncio
import os
import threading
from bisect import bisect_left
from collections.abc import Callable, Hashable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, NamedTuple, TypeVar

from corral.prompts.cancelling import CANCELLED

T = TypeVar("T")

#: Whose request the current task serves.
CLIENT: ContextVar[Hashable] = ContextVar("client", default=None)


class _Job(NamedTuple):
    size: int
    work: Callable[[], Any]


class _ClientQueue:
    """Many callers may look like one client, so a newcomer or a small job must get past a backlog here too."""

    def __init__(self) -> None:
        self.jobs: dict[Future[Any], _Job] = {}
        self._turn = 0

    def choose(self) -> Future[Any]:
        """The smallest, the newest and the oldest in turn. The last bounds every job's wait."""
        self._turn = (self._turn + 1) % 3
        if self._turn == 1:
            return min(self.jobs, key=lambda future: self.jobs[future].size)
        return next(reversed(self.jobs) if self._turn == 2 else iter(self.jobs))


class FairPool:
    """Threads at which clients take turns."""

    def __init__(self, threads: int) -> None:
        self._threads = ThreadPoolExecutor(threads, "corral-requests")
        self._lock = threading.Lock()
        #: In the order of their turns.
        self._queues: dict[Hashable, _ClientQueue] = {}

    def submit(self, client: Hashable, size: int, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._queues.setdefault(client, _ClientQueue()).jobs[future] = _Job(size, work)
        # Which job this runs is decided once a thread is free.
        self._threads.submit(self._run_next)
        return future

    def _run_next(self) -> None:
        with self._lock:
            queue = self._queues.pop(client := next(iter(self._queues)))
            job = queue.jobs.pop(future := queue.choose())
            if queue.jobs:
                self._queues[client] = queue
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(job.work())
            except BaseException as error:
                future.set_exception(error)
                # The error's traceback holds this frame, and a cycle would keep the request's body alive.
                del future, job, queue


_CORES = os.cpu_count() or 1
# A pool for each order of size, so that work never queues behind far larger work. The largest have the fewest
# threads, which bounds their memory.
_SIZES = (32 << 10, 256 << 10, 2 << 20, 16 << 20)
_POOLS = [FairPool(threads) for threads in (min(_CORES + 2, 16), min(_CORES, 16), min(_CORES, 8), 2, 1)]


async def run_by_size(size: int, work: Callable[[], T]) -> T:
    """`size` is the bytes of text that would take as long to tokenize."""
    return await _run(partial(_POOLS[bisect_left(_SIZES, size)].submit, CLIENT.get(), size), work)


async def run_in(pool: Executor, work: Callable[[], T]) -> T:
    return await _run(pool.submit, work)


async def _run(submit: Callable[[Callable[[], T]], Future[T]], work: Callable[[], T]) -> T:
    """If this is cancelled, work that is queued never starts, and work that runs ends at `stop_if_cancelled`."""
    cancelled, context = threading.Event(), copy_context()
    context.run(CANCELLED.set, cancelled)
    # A cancelled job stays in the pool's queue, where it must not keep the request's body alive.
    held = [work]
    try:
        return await asyncio.wrap_future(submit(lambda: context.run(held.pop())))
    finally:
        cancelled.set()
        held.clear()
