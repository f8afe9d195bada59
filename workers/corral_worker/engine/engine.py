"""One engine step: schedule a batch, run the model, commit the results."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from corral_worker.engine.page_pool import CacheEvent
from corral_worker.engine.request import Chunk, EngineOutput, Request, StepResult, SwapOut
from corral_worker.engine.scheduler import Scheduler
from corral_worker.kernels import PAGE_SIZE

RunStep = Callable[[Sequence[Chunk]], Mapping[Request, StepResult]]
THROUGHPUT_WINDOW_SECS = 5.0


@dataclass(frozen=True)
class Load:
    running: int
    waiting: int = 0
    preempted: int = 0  # included in `waiting`
    waiting_tokens: int = 0  # of waiting requests, not counting those in the prefix cache
    used_tokens: int = 0  # in the pages that requests hold
    cache_hit_rate: float = 0.0  # of all prompt tokens so far
    tokens_per_sec: float = 0.0


class Engine:
    """One thread calls `step`. Any thread may call the other methods, which never wait for the model."""

    def __init__(
        self, scheduler: Scheduler, run_step: RunStep, swap_out: Callable[[SwapOut], None] | None = None
    ) -> None:
        """`swap_out` is needed only for `remote_prefill` requests."""
        self._scheduler = scheduler
        self._run_step = run_step
        self._swap_out = swap_out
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

    def step(self) -> list[EngineOutput]:
        """Wait until there is work, and do one step of it."""
        with self._lock:
            self._lock.wait_for(lambda: not self._scheduler.idle)
            chunks, swap_outs = self._scheduler.schedule(), self._scheduler.take_swap_outs()
        for swap_out in swap_outs:
            assert self._swap_out
            self._swap_out(swap_out)
        results = self._run_step(chunks)
        with self._lock:
            outputs = self._scheduler.commit(chunks, results)
            self._recent_steps.append((time.monotonic(), len(outputs)))
            self._forget_old_steps()
        return outputs

    def _forget_old_steps(self) -> None:
        horizon = time.monotonic() - THROUGHPUT_WINDOW_SECS
        while self._recent_steps and self._recent_steps[0][0] < horizon:
            self._recent_steps.popleft()
