"""Continuous batching: first come, first served, within a token budget and a pool of pages."""

from bisect import bisect_left
from collections import deque
from collections.abc import Mapping, Sequence

from corral_worker.engine.page_pool import Block, PagePool
from corral_worker.engine.request import Chunk, EngineOutput, FinishReason, HostKV, Request, StepResult, SwapOut
from corral_worker.kernels import PAGE_SIZE


class Scheduler:
    """Moves requests between `waiting` and `running`. It handles no tensors, and is not thread-safe.

    The oldest request may preempt all others, so there is no deadlock as long as each request fits in the pool alone.
    """

    def __init__(self, pool: PagePool, max_running: int, step_tokens: int) -> None:
        self.pool = pool
        self.max_running = max_running
        self.step_tokens = step_tokens
        self.running: list[Request] = []  # oldest first
        self.waiting: deque[Request] = deque()
        self.prompt_tokens = self.cached_tokens = 0  # totals over all admitted requests
        self._swap_outs: list[SwapOut] = []

    @property
    def idle(self) -> bool:
        return not self.running and not self.waiting

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        """Safe during a step: the freed pages are not reused before the next `schedule`."""
        if request in self.running:
            self.running.remove(request)
        elif request in self.waiting:
            self.waiting.remove(request)
        self.pool.release(request.pages)

    def schedule(self) -> list[Chunk]:
        """Plan a step. Only the youngest request can be mid-prompt, so a long prompt stalls no decode."""
        chunks: list[Chunk] = []
        budget = self.step_tokens
        while budget and (len(chunks) < len(self.running) or self._admit(chunks)):
            request = self.running[len(chunks)]
            if not self.pool.grow(request.pages, request.length):
                self._preempt_youngest()
                continue
            if host_kv := request.host_kv:
                samples = host_kv.tokens == request.length
                chunks.append(Chunk(request, [], request.computed, request.pages.copy(), samples, host_kv))
                continue
            tokens = request.tokens(request.computed, budget)
            samples = request.computed + len(tokens) == request.length
            chunks.append(Chunk(request, tokens, request.computed, request.pages.copy(), samples))
            budget -= len(tokens)
        return chunks

    def take_swap_outs(self) -> list[SwapOut]:
        """The copies to make before running the step that was just scheduled."""
        swap_outs, self._swap_outs = self._swap_outs, []
        return swap_outs

    def commit(self, chunks: Sequence[Chunk], results: Mapping[Request, StepResult]) -> list[EngineOutput]:
        """Record a step that has run."""
        outputs = []
        running = set(self.running)
        for chunk in chunks:
            request = chunk.request
            if request not in running:  # aborted meanwhile
                continue
            request.computed = chunk.swap_in.tokens if chunk.swap_in else chunk.start + len(chunk.tokens)
            request.computed_prompt_tokens += max(min(len(request.prompt) - chunk.start, len(chunk.tokens)), 0)
            request.host_kv = None
            finish = _advance(request, results[request]) if chunk.samples else None
            if finish != "error":
                self._store_filled_pages(request, chunk.start)
            if finish:
                self.remove(request)
            if chunk.samples:
                outputs.append(EngineOutput(request, results[request], finish))
        return outputs

    def uncached_tokens(self, request: Request) -> int:
        """Bisects, since it runs for the whole queue. That is valid because a prefix is evicted from its end."""
        if request.remote_prefill:
            return 0
        cached_pages = bisect_left(request.blocks(), True, key=lambda block: not self.pool.match_prefix([block]))
        return request.length - cached_pages * PAGE_SIZE

    def _admit(self, planned: Sequence[Chunk]) -> bool:
        if not self.waiting or len(self.running) >= self.max_running:
            return False
        request = self.waiting[0]
        blocks = request.blocks()
        pages = self.pool.match_prefix(blocks)
        found = len(pages)
        # If this step computes the request's next block, as with n > 1, wait a step and find it in the cache.
        if found < len(blocks) and any(_computes(chunk, found, blocks[found]) for chunk in planned):
            return False
        self.pool.share(pages)
        # Allocate for the whole prompt now, so that a chunked prefill cannot run out of pages midway.
        if not self.pool.grow(pages, request.length):
            self.pool.release(pages)
            return False
        request.pages, request.computed = pages, found * PAGE_SIZE
        if not request.was_admitted:
            request.was_admitted = True
            if not request.remote_prefill:
                request.cached_tokens = request.computed
            self.prompt_tokens += len(request.prompt)
            self.cached_tokens += request.computed
        self.running.append(self.waiting.popleft())
        return True

    def _store_filled_pages(self, request: Request, start: int) -> None:
        blocks = request.blocks()
        for number in range(start // PAGE_SIZE, min(request.computed // PAGE_SIZE, len(blocks))):
            self.pool.store(blocks[number], blocks[number - 1] if number else None, request.pages[number])

    def _preempt_youngest(self) -> None:
        """Move it to the head of the queue. On readmission it recomputes whatever was evicted meanwhile.

        A `remote_prefill` request cannot be recomputed, so it is swapped out to host memory.
        """
        request = self.running.pop()
        if request.remote_prefill:
            request.host_kv = HostKV(request.computed)
            self._swap_outs.append(SwapOut(request.host_kv, request.pages.copy()))
        self.pool.release(request.pages)
        request.computed = 0
        self.waiting.appendleft(request)


def _advance(request: Request, result: StepResult) -> FinishReason | None:
    if result is None:
        return "error"
    return "length" if isinstance(result, HostKV) else request.append(result.token)


def _computes(chunk: Chunk, number: int, block: Block) -> bool:
    return chunk.start < (number + 1) * PAGE_SIZE and chunk.request.blocks()[number : number + 1] == [block]
