"""Waking a runner. A wake-up is only a hint: it may be lost, late or repeated, since SQL decides who runs."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Protocol

log = logging.getLogger(__name__)

# Timers are rounded to the millisecond, and a job woken too early would have to wait for the sweeper.
_TIMER_MARGIN_SECS = 0.002
# Jobs that start together go through their steps together, and so share commits.
_GATHER_SECS = 0.05


class Dispatcher(Protocol):
    def dispatch(self, job_id: str, delay_secs: float) -> None:
        """Have some runner try the job after that long. Must not block."""


class LocalDispatcher:
    """Wakes the runner in this process."""

    def __init__(self, slots: int) -> None:
        self._slots = asyncio.Semaphore(slots)
        self._queue: asyncio.Queue[str] = asyncio.Queue()
        self._queued: set[str] = set()

    def dispatch(self, job_id: str, delay_secs: float) -> None:
        if delay_secs > 0:
            asyncio.get_running_loop().call_later(delay_secs + _TIMER_MARGIN_SECS, self._enqueue, job_id)
        else:
            self._enqueue(job_id)

    async def serve(self, run: Callable[[str], Awaitable[None]]) -> None:
        """Call `run` for each dispatched job, until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                job_id = await self._queue.get()
                await self._slots.acquire()
                self._queued.discard(job_id)
                tasks.create_task(self._run_in_slot(run, job_id))
                if self._queue.empty():
                    await asyncio.sleep(_GATHER_SECS)

    def _enqueue(self, job_id: str) -> None:
        if job_id not in self._queued:
            self._queued.add(job_id)
            self._queue.put_nowait(job_id)

    async def _run_in_slot(self, run: Callable[[str], Awaitable[None]], job_id: str) -> None:
        try:
            await run(job_id)
        except Exception:
            log.exception("Job %s could not be run", job_id)
        finally:
            self._slots.release()
