"""An engine's queue, prefix cache and decode batch. It has no clock and no I/O: the caller says what time it is."""

import heapq
import itertools
import math
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.routing.trace import BLOCK_TOKENS


@dataclass(eq=False)
class Job:
    blocks: Sequence[int]
    output_tokens: int
    cached_tokens: int
    first_token_at: float


class Output(NamedTuple):
    """At this time, the job has made its tokens from `start` up to `end`."""

    time: float
    job: Job
    start: int
    end: int


class Load(NamedTuple):
    running: int
    waiting: int
    kv_usage: float
    cache_blocks: int = 2000


@dataclass
class EngineModel:
    """Prefills one request at a time, in order of arrival, and meanwhile decodes all that have a first token."""

    prefill_tokens_per_sec: float = 6000
    cache_blocks: int = 2000
    token_secs: float = 0.02
    #: What each further request in the batch adds to a token's time, as a share of `token_secs`.
    slowdown: float = 0
    #: After the first token, one output stands for this many.
    tokens_per_output: int = 50

    def __post_init__(self) -> None:
        self._cache: OrderedDict[int, None] = OrderedDict()
        self._queue: deque[Job] = deque()
        # Decodes are due at a count of steps, not a time, since a step's length changes with the batch.
        self._batch: list[tuple[float, int, Job, int, int]] = []
        self._now = self._steps = 0.0
        self._order = itertools.count()

    def submit(self, now: float, blocks: Sequence[int], prompt_tokens: int, output_tokens: int) -> Job:
        """A block's id must stand for the whole prefix that it ends."""
        # All earlier prefills end before this one starts, so it would find then what it finds now.
        hits = sum(1 for _ in itertools.takewhile(self._cache.__contains__, blocks))
        cached = min(hits * BLOCK_TOKENS, prompt_tokens - 1)
        self._remember(blocks)
        start = max(now, self._queue[-1].first_token_at) if self._queue else now
        job = Job(blocks, output_tokens, cached, start + (prompt_tokens - cached) / self.prefill_tokens_per_sec)
        self._queue.append(job)
        return job

    def next_output_at(self) -> float:
        """Infinite when idle."""
        return min(self._prefill_end(), self._decode_due())

    def advance(self, now: float) -> list[Output]:
        """What has come due. Each output has its exact time, however late this is called."""
        outputs = []
        while (time := self.next_output_at()) <= now:
            self._steps += (time - self._now) / self._step_secs()
            self._now = time
            if time == self._prefill_end():
                job, start, end = self._queue.popleft(), 0, 1
            else:
                _, _, job, start, end = heapq.heappop(self._batch)
            outputs.append(Output(time, job, start, end))
            if more := min(self.tokens_per_output, job.output_tokens - end):
                heapq.heappush(self._batch, (self._steps + more, next(self._order), job, end, end + more))
        return outputs

    def load(self) -> Load:
        """As of the last `advance`. As in vLLM, a block that is only cached counts as free."""
        running = [entry[2] for entry in self._batch] + list(itertools.islice(self._queue, 1))
        held = {block for job in running for block in job.blocks}
        return Load(
            len(running), max(len(self._queue) - 1, 0), min(len(held) / self.cache_blocks, 1), self.cache_blocks
        )

    def _remember(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # as in vLLM, a prompt's end is evicted before its start
            self._cache[block] = None
            self._cache.move_to_end(block)
        while len(self._cache) > self.cache_blocks:
            self._cache.popitem(last=False)

    def _step_secs(self) -> float:
        return self.token_secs * (1 + self.slowdown * max(len(self._batch) - 1, 0))

    def _prefill_end(self) -> float:
        return self._queue[0].first_token_at if self._queue else math.inf

    def _decode_due(self) -> float:
        return self._now + (self._batch[0][0] - self._steps) * self._step_secs() if self._batch else math.inf
