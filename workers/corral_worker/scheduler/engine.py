"""The loop that drives the scheduler and the model."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

from corral_worker.cache.pages import PAGE_SIZE
from corral_worker.scheduler.request import Chunk, Request, Update
from corral_worker.scheduler.scheduler import Scheduler

RunStep = Callable[[Sequence[Chunk]], Mapping[Request, int | None]]
THROUGHPUT_WINDOW_SECS = 5.0


@dataclass(frozen=True)
class Load:
    running: int
    waiting: int
    preempted: int  # among the waiting
    waiting_tokens: int
    used_tokens: int  # in whole pages
    tokens_per_sec: float


class Engine:
    """One thread steps it; any thread may call `add`, `abort` and `load`.

    The lock is never held while the model runs, so those three return at once.
    """

    def __init__(self, scheduler: Scheduler, run_step: RunStep) -> None:
        self._scheduler = scheduler
        self._run_step = run_step
        self._lock = threading.Condition()
        self._recent_steps: deque[tuple[float, int]] = deque()  # when, and tokens generated

    def add(self, request: Request) -> None:
        with self._lock:
            self._scheduler.add(request)
            self._lock.notify()

    def abort(self, request: Request) -> None:
        with self._lock:
            self._scheduler.remove(request)

    def load(self) -> Load:
        with self._lock:
            self._forget_old_steps()
            waiting = self._scheduler.waiting
            return Load(
                running=len(self._scheduler.running),
                waiting=len(waiting),
                preempted=sum(bool(request.output) for request in waiting),
                waiting_tokens=sum(request.length for request in waiting),
                used_tokens=self._scheduler.pool.used * PAGE_SIZE,
                tokens_per_sec=sum(tokens for _, tokens in self._recent_steps) / THROUGHPUT_WINDOW_SECS,
            )

    def step(self) -> list[Update]:
        """Wait until there is work, and do one step of it."""
        with self._lock:
            self._lock.wait_for(lambda: not self._scheduler.idle)
            chunks = self._scheduler.schedule()
        sampled = self._run_step(chunks)
        with self._lock:
            updates = self._scheduler.commit(chunks, sampled)
            self._recent_steps.append((time.monotonic(), len(updates)))
            self._forget_old_steps()
        return updates

    def run(self, publish: Callable[[list[Update]], object]) -> NoReturn:
        while True:
            if updates := self.step():
                publish(updates)

    def _forget_old_steps(self) -> None:
        horizon = time.monotonic() - THROUGHPUT_WINDOW_SECS
        while self._recent_steps and self._recent_steps[0][0] < horizon:
            self._recent_steps.popleft()
