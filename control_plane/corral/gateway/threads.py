"""Threads for the work that grows with a request."""

import asyncio
import os
import threading
from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

from corral.prompts.cancelling import CANCELLED

T = TypeVar("T")

_CORES = os.cpu_count() or 1
# A pool for each order of size, so that work never queues behind far larger work. The largest have the fewest
# threads, which bounds their memory.
_SIZES = (32 << 10, 256 << 10, 2 << 20, 16 << 20)
_POOLS = [
    ThreadPoolExecutor(threads, "corral-requests")
    for threads in (min(_CORES + 2, 16), min(_CORES, 16), min(_CORES, 8), 2, 1)
]


async def run_by_size(size: int, work: Callable[[], T]) -> T:
    """`size` is the bytes of text that would take as long to tokenize."""
    return await run_in(_POOLS[bisect_left(_SIZES, size)], work)


async def run_in(pool: Executor, work: Callable[[], T]) -> T:
    """If this is cancelled, work that is queued never starts, and work that runs ends at `stop_if_cancelled`."""
    cancelled, context = threading.Event(), copy_context()
    context.run(CANCELLED.set, cancelled)
    # A cancelled job stays in the pool's queue, where it must not keep the request's body alive.
    held = [work]
    try:
        return await asyncio.get_running_loop().run_in_executor(pool, context.run, lambda: held.pop()())
    finally:
        cancelled.set()
        held.clear()
