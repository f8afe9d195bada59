"""Continuous batching: first come, first served, within a token budget and a pool of pages."""

from bisect import bisect_left
from collections import deque
from collections.abc import Sequence

from corral_worker.engine.decoders import Decoders
from corral_worker.engine.page_pool import Block, PagePool
from corral_worker.engine.plan import Plan
from corral_worker.engine.request import (
    Chunk,
    EngineOutput,
    FinishReason,
    HostKV,
    KvCopy,
    Request,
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
        self._decoders = Decoders(max_running)
        self._free_rows = list(reversed(range(max_running)))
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
            self._stop_running(request)
        elif request in self.waiting:
            self.waiting.remove(request)
        request.has_ended = True

    def schedule(self) -> Plan | None:
        """Plan a step, which must then be given to `commit` or to `shed`. A long prompt stalls no decode."""
        if not self._add_pages():
            return None
        decodes = self._decoders.take(self.budget)
        chunks: list[Chunk] = []
        budget = self.budget - len(decodes.requests)
        for request in [request for request in self.running if not request.is_decoding]:
            if budget and not request.is_copying and request.scheduled < request.length:
                budget -= self._add_chunk(chunks, request, budget)
        while budget > 0 and (new := self._admit()):
            budget -= self._restore(new) if new.host_kv else self._add_chunk(chunks, new, budget)
        if not (chunks or decodes.requests):
            return None
        self._in_flight += 1
        return Plan(chunks, decodes)

    def commit(self, plan: Plan, results: Sequence[StepResult]) -> list[EngineOutput]:
        """Record a step that has run. There is a result for each of `plan.sampled`."""
        self._in_flight -= 1
        self._good_steps += 1
        if self._good_steps % RECOVERY_STEPS == 0:
            self.budget = min(2 * self.budget, self.step_tokens)
        ends = (plan.decodes.positions + 1).tolist()
        for chunk in plan.chunks:
            end = self._commit_chunk(chunk)
            if chunk.samples:
                ends.append(end)
        outputs = []
        for request, end, result in zip(plan.sampled, ends, results, strict=True):
            if request.has_ended:
                continue
            request.computed = end
            if result is None:
                outputs.append(self._end(request, None, "error"))
            elif isinstance(result, HostKV):
                self._store_filled_pages(request)
                self._copy(request, result)
            else:
                finish = request.append(result.token)
                if end // PAGE_SIZE > request.stored_pages:
                    self._store_filled_pages(request)
                outputs.append(self._end(request, result, finish) if finish else EngineOutput(request, result, None))
        return outputs

    def shed(self, plan: Plan) -> list[EngineOutput]:
        """Take back a step that ran out of memory, and halve the next. A request fails if one token is too much."""
        self._in_flight -= 1
        self._good_steps = 0
        for request in self.running:
            self._decoders.remove(request)
            request.scheduled = request.computed
        was_smallest, self.budget = self.budget == 1, max(plan.tokens // 2, 1)
        request = plan.chunks[0].request if plan.chunks else plan.sampled[0]
        return [self._end(request, None, "out_of_memory")] if was_smallest else []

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

    def _add_pages(self) -> bool:
        """Give each decode the page for its next token. Returns False if that must wait for what is in flight."""
        for request, position in self._decoders.at_new_page():
            while request.is_decoding and not self.pool.grow(request.pages, position + 1):
                if self._in_flight:  # it may free pages, and its requests cannot be preempted
                    return False
                self._preempt_youngest()
            if request.is_decoding:
                self._decoders.set_page(request)
        return True

    def _admit(self) -> Request | None:
        if not self.waiting or len(self.running) >= self.max_running or self.waiting[0].is_copying:
            return None
        request = self.waiting[0]
        blocks = request.blocks()
        pages = self.pool.match_prefix(blocks)
        found = len(pages)
        # If another request is computing this one's next block, as with n > 1, wait and find it in the cache.
        if found < len(blocks) and any(_will_store(other, found, blocks[found]) for other in self.running):
            return None
        self.pool.share(pages)
        # Allocate for the whole prompt now, so that a chunked prefill cannot run out of pages midway.
        # A page stays free for each running request, or the next decode to need one would stop them all.
        if not self.pool.grow(pages, request.length, spare=len(self.running)):
            self.pool.release(pages)
            return None
        request.row, request.pages, request.stored_pages = self._free_rows.pop(), pages, found
        request.computed = request.scheduled = found * PAGE_SIZE
        if not request.was_admitted:
            request.was_admitted = True
            if not request.remote_prefill:
                request.cached_tokens = request.computed
            self.prompt_tokens += len(request.prompt)
            self.cached_tokens += request.computed
        self.running.append(self.waiting.popleft())
        return request

    def _add_chunk(self, chunks: list[Chunk], request: Request, budget: int) -> int:
        """Returns the tokens that it takes."""
        start, tokens = request.scheduled, request.tokens(request.scheduled, budget)
        request.scheduled += len(tokens)
        samples = request.scheduled == request.length
        if samples and not request.prefill_only:
            self._decoders.add(request)
        hidden_state = request.host_kv.hidden_state if request.host_kv else None
        chunks.append(Chunk(request, tokens, start, request.pages, samples, hidden_state))
        return len(tokens)

    def _commit_chunk(self, chunk: Chunk) -> int:
        """Returns where it ends."""
        request, end = chunk.request, chunk.start + len(chunk.tokens)
        request.host_kv = None
        if not chunk.hidden_state:
            request.computed_prompt_tokens += max(min(end, len(request.prompt)) - chunk.start, 0)
        if not (chunk.samples or request.has_ended):
            request.computed = end
            self._store_filled_pages(request)
        return end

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
        request = self.running[-1]
        if request.remote_prefill and not request.host_kv:
            request.host_kv = HostKV(request.computed)
            self._copy(request, request.host_kv)
        self._stop_running(request)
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

    def _stop_running(self, request: Request) -> None:
        self.running.remove(request)
        self._decoders.remove(request)
        self._free_rows.append(request.row)
        self.pool.release(request.pages)
        request.pages, request.computed, request.scheduled = [], 0, 0


def _will_store(request: Request, number: int, block: Block) -> bool:
    return request.stored_pages <= number and request.blocks()[number : number + 1] == [block]
