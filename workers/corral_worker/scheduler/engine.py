"""The loop that drives the scheduler and the model."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

from corral_worker.cache.blocks import CacheEvent
from corral_worker.cache.pages import PAGE_SIZE
from corral_worker.scheduler.request import Chunk, Outcome, Request, Spill, Update
from corral_worker.scheduler.scheduler import Scheduler

RunStep = Callable[[Sequence[Chunk]], Mapping[Request, Outcome]]
THROUGHPUT_WINDOW_SECS = 5.0


@dataclass(frozen=True)
class Load:
    running: int
    waiting: int = 0
    preempted: int = 0  # among the waiting
    waiting_tokens: int = 0  # that are not in the prefix cache
    used_tokens: int = 0  # in whole pages, that requests hold
    cache_hit_rate: float = 0.0  # of all prompt tokens so far
    tokens_per_sec: float = 0.0


class Engine:
    """One thread steps it; any thread may call the other methods.

    The lock is never held while the model runs, so those return at once.
    """

    def __init__(self, scheduler: Scheduler, run_step: RunStep, spill: Callable[[Spill], None] | None = None) -> None:
        """`spill` is needed for imported requests."""
        self._scheduler = scheduler
        self._run_step = run_step
        self._spill = spill
        self._lock = threading.Condition()
        self._recent_steps: deque[tuple[float, int]] = deque()  # when, and tokens generated

    def add(self, *requests: Request) -> None:
        with self._lock:
            for request in requests:
                self._scheduler.add(request)
            self._lock.notify()

    def abort(self, *requests: Request) -> None:
        with self._lock:
            for request in requests:
                self._scheduler.remove(request)

    def flush_cache(self) -> None:
        with self._lock:
            self._scheduler.pool.flush()

    def take_cache_events(self) -> list[CacheEvent]:
        with self._lock:
            return self._scheduler.pool.take_events()

    def load(self) -> Load:
        with self._lock:
            self._forget_old_steps()
            waiting = self._scheduler.waiting
            return Load(
                running=len(self._scheduler.running),
                waiting=len(waiting),
                preempted=sum(request.was_admitted for request in waiting),
                waiting_tokens=sum(map(self._scheduler.uncached_tokens, waiting)),
                cache_hit_rate=self._scheduler.cached_tokens / max(self._scheduler.prompt_tokens, 1),
                used_tokens=self._scheduler.pool.used * PAGE_SIZE,
                tokens_per_sec=sum(tokens for _, tokens in self._recent_steps) / THROUGHPUT_WINDOW_SECS,
            )

    def step(self) -> list[Update]:
        """Wait until there is work, and do one step of it."""
        with self._lock:
            self._lock.wait_for(lambda: not self._scheduler.idle)
            chunks, spills = self._scheduler.schedule(), self._scheduler.take_spills()
        for spill in spills:
            assert self._spill
            self._spill(spill)
        outcomes = self._run_step(chunks)
        with self._lock:
            updates = self._scheduler.commit(chunks, outcomes)
            self._recent_steps.append((time.monotonic(), len(updates)))
            self._forget_old_steps()
        return updates

    def run(self, publish: Callable[[list[Update]], object]) -> NoReturn:
        while True:
            publish(self.step())

    def _forget_old_steps(self) -> None:
        horizon = time.monotonic() - THROUGHPUT_WINDOW_SECS
        while self._recent_steps and self._recent_steps[0][0] < horizon:
            self._recent_steps.popleft()
