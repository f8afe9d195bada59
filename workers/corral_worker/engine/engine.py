"""The engine's loop: schedule a batch, run the model, commit the results."""

import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from corral_worker.engine.page_pool import CacheEvent
from corral_worker.engine.plan import Plan
from corral_worker.engine.request import EngineOutput, KvCopy, Request, StepResult
from corral_worker.engine.scheduler import Scheduler
from corral_worker.errors import describe
from corral_worker.kernels import PAGE_SIZE

log = logging.getLogger(__name__)

THROUGHPUT_WINDOW_SECS = 5.0
#: If this many requests in a row find no memory for one token, shedding load does not help.
MAX_SHED_IN_A_ROW = 3


class Step(Protocol):
    """A forward pass that the device has been given."""

    plan: Plan

    def sample(self) -> None:
        """Give the device the sampling too. The step before must have been committed."""

    def results(self) -> Sequence[StepResult]:
        """Wait for the device. There is a result for each of `plan.sampled`."""


class Runner(Protocol):
    """Raises `MemoryError` if a step or a copy does not fit. Running such a step again is safe."""

    def start(self, plan: Plan) -> Step: ...

    def copy(self, copy: KvCopy) -> Future[None]: ...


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

    def __init__(self, scheduler: Scheduler, runner: Runner, *, overlaps: bool = False) -> None:
        """With `overlaps`, each step is started before the last one's tokens are read, so a GPU never waits."""
        self._scheduler = scheduler
        self._runner = runner
        self._overlaps = overlaps
        self._in_flight: Step | None = None
        self._ended_copies: list[tuple[KvCopy, Future[None]]] = []
        self._shed_in_a_row = 0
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
            self._lock.notify()  # a waiting request may fit now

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
        """Wait until there is work, and do one step of it. After an exception the engine is unusable."""
        outputs, plan = self._wait_for_work()
        step: Step | None = None
        shortage = None
        try:
            step = self._runner.start(plan) if plan else None
        except MemoryError as error:
            shortage = describe(error)
        # Penalties and grammars need the earlier step's tokens, but the forward pass did not.
        outputs += self._commit_in_flight()
        try:
            if step:
                step.sample()
        except MemoryError as error:
            shortage = describe(error)
        if plan and shortage:
            return outputs + self._shed(plan, shortage)
        self._in_flight = step
        return outputs if self._overlaps else outputs + self._commit_in_flight()

    def _wait_for_work(self) -> tuple[list[EngineOutput], Plan | None]:
        with self._lock:
            while True:
                had_copies = bool(self._ended_copies)
                outputs, plan = self._finish_copies(), self._scheduler.schedule()
                for copy in self._scheduler.take_copies():
                    self._runner.copy(copy).add_done_callback(partial(self._on_copy_end, copy))
                if plan or had_copies or self._in_flight:
                    return outputs, plan
                if not self._ended_copies:
                    self._lock.wait()

    def _on_copy_end(self, copy: KvCopy, future: Future[None]) -> None:
        with self._lock:
            self._ended_copies.append((copy, future))
            self._lock.notify()

    def _finish_copies(self) -> list[EngineOutput]:
        ended, self._ended_copies = self._ended_copies, []
        outputs = []
        for copy, future in ended:
            if (error := future.exception()) and not isinstance(error, MemoryError):
                raise error
            outputs += self._scheduler.finish_copy(copy, had_memory=error is None)
        return outputs

    def _commit_in_flight(self) -> list[EngineOutput]:
        step, self._in_flight = self._in_flight, None
        if step is None:
            return []
        results = step.results()
        self._shed_in_a_row = 0
        with self._lock:
            outputs = self._scheduler.commit(step.plan, results)
            self._recent_steps.append((time.monotonic(), len(outputs)))
            self._forget_old_steps()
        return outputs

    def _shed(self, plan: Plan, shortage: str) -> list[EngineOutput]:
        with self._lock:
            failed = self._scheduler.shed(plan)
        self._shed_in_a_row += len(failed)
        if self._shed_in_a_row >= MAX_SHED_IN_A_ROW:
            raise MemoryError(f"there is no memory for a step of one token ({shortage})")
        log.warning("out of memory, so steps are cut to %d tokens for now: %s", self._scheduler.budget, shortage)
        return failed

    def _forget_old_steps(self) -> None:
        horizon = time.monotonic() - THROUGHPUT_WINDOW_SECS
        while self._recent_steps and self._recent_steps[0][0] < horizon:
            self._recent_steps.popleft()
