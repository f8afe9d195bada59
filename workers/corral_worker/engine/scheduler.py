"""Continuous batching: first come, first served, within a token budget and a pool of pages."""

from bisect import bisect_left
from collections import deque
from collections.abc import Mapping, Sequence

from corral_worker.engine.page_pool import Block, PagePool
from corral_worker.engine.request import (
    PENDING_TOKEN,
    Chunk,
    EngineOutput,
    FinishReason,
    HostKV,
    KvCopy,
    Request,
    SampledToken,
    StepResult,
)
from corral_worker.kernels import PAGE_SIZE

#: After memory ran out, the budget doubles again each time this many steps have succeeded.
RECOVERY_STEPS = 32


class Scheduler:
    """Moves requests between `waiting` and `running`. It handles no tensors, and is not thread-safe.

    A step may be scheduled before the one in flight is committed. The oldest request may preempt all others, so there
    is no deadlock as long as each request fits in the pool alone.
    """

    def __init__(self, pool: PagePool, max_running: int, step_tokens: int) -> None:
        self.pool = pool
        self.max_running = max_running
        self.step_tokens = self.budget = step_tokens
        self.running: list[Request] = []  # oldest first
        self.waiting: deque[Request] = deque()
        self.prompt_tokens = self.cached_tokens = 0  # totals over all admitted requests
        self._in_flight = 0  # steps and copies
        self._good_steps = 0
        self._new_copies: list[KvCopy] = []

    @property
    def idle(self) -> bool:
        return not (self.running or self.waiting or self._in_flight)

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        """Safe during a step: whatever gets the freed pages runs after it."""
        if request in self.running:
            self.running.remove(request)
        elif request in self.waiting:
            self.waiting.remove(request)
        request.has_ended = True
        self._release(request)

    def schedule(self) -> list[Chunk]:
        """Plan a step. Only the youngest request can be mid-prompt, so a long prompt stalls no decode.

        A plan that is not empty must be given to `commit` or to `shed`.
        """
        chunks: list[Chunk] = []
        budget, running, place = self.budget, self.running, 0
        while budget > 0:
            if place == len(running):
                if not self._admit():
                    break
                if running[place].host_kv:
                    budget -= self._restore(running[place])
            request = running[place]
            if chunk := _next_chunk(request, budget):
                if chunk.start >= len(chunk.pages) * PAGE_SIZE and not self.pool.grow(chunk.pages, chunk.start + 1):
                    if self._in_flight:  # it may free pages, and its requests cannot be preempted
                        return []
                    self._preempt_youngest()
                    continue
                chunks.append(chunk)
                budget -= len(chunk.tokens)
            place += 1
        for chunk in chunks:
            chunk.request.scheduled += len(chunk.tokens)
        self._in_flight += bool(chunks)
        return chunks

    def commit(self, chunks: Sequence[Chunk], results: Mapping[Request, StepResult]) -> list[EngineOutput]:
        """Record a step that has run."""
        self._in_flight -= 1
        self._good_steps += 1
        if self._good_steps % RECOVERY_STEPS == 0:
            self.budget = min(2 * self.budget, self.step_tokens)
        outputs = []
        for chunk in chunks:
            if not chunk.request.has_ended and (output := self._commit_chunk(chunk, results.get(chunk.request))):
                outputs.append(output)
        return outputs

    def shed(self, chunks: Sequence[Chunk]) -> list[EngineOutput]:
        """Take back a step that ran out of memory, and halve the next. A request fails if one token is too much."""
        self._in_flight -= 1
        self._good_steps = 0
        for chunk in chunks:
            chunk.request.scheduled = chunk.request.computed
        was_smallest, self.budget = self.budget == 1, max(sum(len(chunk.tokens) for chunk in chunks) // 2, 1)
        return [self._end(chunks[0].request, None, "out_of_memory")] if was_smallest else []

    def take_copies(self) -> list[KvCopy]:
        """The copies to start now. Each must then be given to `finish_copy`."""
        copies, self._new_copies = self._new_copies, []
        return copies

    def finish_copy(self, copy: KvCopy, *, had_memory: bool = True) -> list[EngineOutput]:
        request = copy.request
        self._in_flight -= 1
        self.pool.release(copy.pages)
        request.is_copying = False
        if request.has_ended:
            return []
        if not had_memory:
            return [self._end(request, None, "out_of_memory")]
        if request.prefill_only:
            return [self._end(request, copy.host_kv, "length")]
        if copy.restore_from is not None:
            request.computed = request.scheduled = request.length - 1
            if not copy.host_kv.hidden_state:
                request.host_kv = None
        return []

    def uncached_tokens(self, request: Request) -> int:
        """Bisects, since it runs for the whole queue. That is valid because a prefix is evicted from its end."""
        if request.remote_prefill:
            return 0
        cached_pages = bisect_left(request.blocks(), True, key=lambda block: not self.pool.match_prefix([block]))
        return request.length - cached_pages * PAGE_SIZE

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self.max_running or self.waiting[0].is_copying:
            return False
        request = self.waiting[0]
        blocks = request.blocks()
        pages = self.pool.match_prefix(blocks)
        found = len(pages)
        # If another request is computing this one's next block, as with n > 1, wait and find it in the cache.
        if found < len(blocks) and any(_will_store(other, found, blocks[found]) for other in self.running):
            return False
        self.pool.share(pages)
        # Allocate for the whole prompt now, so that a chunked prefill cannot run out of pages midway.
        if not self.pool.grow(pages, request.length):
            self.pool.release(pages)
            return False
        request.pages, request.stored_pages = pages, found
        request.computed = request.scheduled = found * PAGE_SIZE
        if not request.was_admitted:
            request.was_admitted = True
            if not request.remote_prefill:
                request.cached_tokens = request.computed
            self.prompt_tokens += len(request.prompt)
            self.cached_tokens += request.computed
        self.running.append(self.waiting.popleft())
        return True

    def _commit_chunk(self, chunk: Chunk, result: StepResult) -> EngineOutput | None:
        request = chunk.request
        request.computed = chunk.start + len(chunk.tokens)
        if chunk.hidden_state:
            request.host_kv = None
        elif chunk.start < len(request.prompt):
            request.computed_prompt_tokens += min(request.computed, len(request.prompt)) - chunk.start
        if chunk.samples and result is None:
            return self._end(request, None, "error")
        finish = request.append(result.token) if isinstance(result, SampledToken) else None
        if request.computed // PAGE_SIZE > request.stored_pages:
            self._store_filled_pages(request)
        if isinstance(result, SampledToken):
            return self._end(request, result, finish) if finish else EngineOutput(request, result, None)
        if result:
            self._copy(request, result)
        return None

    def _store_filled_pages(self, request: Request) -> None:
        blocks = request.blocks()
        filled = min(request.computed // PAGE_SIZE, len(blocks))
        for number in range(request.stored_pages, filled):
            self.pool.store(blocks[number], blocks[number - 1] if number else None, request.pages[number])
        request.stored_pages = filled

    def _preempt_youngest(self) -> None:
        """Move it to the head of the queue. On readmission it recomputes whatever was evicted meanwhile.

        A `remote_prefill` request cannot be recomputed, so it is swapped out to host memory.
        """
        request = self.running.pop()
        if request.remote_prefill and not request.host_kv:
            request.host_kv = HostKV(request.computed)
            self._copy(request, request.host_kv)
        self._release(request)
        self.waiting.appendleft(request)

    def _restore(self, request: Request) -> int:
        """Returns the tokens that it copies. They count against the step's budget, as a prefill's would."""
        assert request.host_kv
        self._copy(request, request.host_kv, request.computed)
        return request.host_kv.tokens - request.computed

    def _copy(self, request: Request, host_kv: HostKV, restore_from: int | None = None) -> None:
        self.pool.share(request.pages)
        self._new_copies.append(KvCopy(request, host_kv, request.pages.copy(), restore_from))
        self._in_flight += 1
        request.is_copying = True

    def _end(self, request: Request, result: StepResult, finish: FinishReason) -> EngineOutput:
        self.remove(request)
        return EngineOutput(request, result, finish)

    def _release(self, request: Request) -> None:
        self.pool.release(request.pages)
        request.pages, request.computed, request.scheduled = [], 0, 0


def _next_chunk(request: Request, budget: int) -> Chunk | None:
    if request.is_copying:
        return None
    start, made = request.scheduled, len(request.output)
    unscheduled = len(request.prompt) + made - start
    if not unscheduled:  # the step in flight samples its next token
        is_last = request.prefill_only or made + 1 >= request.max_new_tokens
        return None if is_last else Chunk(request, [PENDING_TOKEN], start, request.pages, True)
    tokens = request.output[-1:] if unscheduled == 1 and made else request.tokens(start, budget)
    hidden_state = request.host_kv.hidden_state if request.host_kv else None
    return Chunk(request, tokens, start, request.pages, len(tokens) == unscheduled, hidden_state)


def _will_store(request: Request, number: int, block: Block) -> bool:
    return request.stored_pages <= number and request.blocks()[number : number + 1] == [block]
