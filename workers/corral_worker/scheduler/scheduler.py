"""Continuous batching: first come, first served, within a token budget and a pool of pages."""

from bisect import bisect_left
from collections import deque
from collections.abc import Mapping, Sequence

from corral_worker.cache.blocks import Block
from corral_worker.cache.pages import PAGE_SIZE, PagePool
from corral_worker.scheduler.request import Chunk, Request, Sampled, Update


class Scheduler:
    """Moves requests between two queues. Not thread-safe.

    The oldest request may take pages from all others, so there is no deadlock as long as every
    request fits in the pool alone.
    """

    def __init__(self, pool: PagePool, max_running: int, step_tokens: int) -> None:
        self.pool = pool
        self.max_running = max_running
        self.step_tokens = step_tokens
        self.running: list[Request] = []  # oldest first
        self.waiting: deque[Request] = deque()
        self.prompt_tokens = self.cached_tokens = 0  # of all that were ever admitted

    @property
    def idle(self) -> bool:
        return not self.running and not self.waiting

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        """Safe at any time: freed pages are only handed out by the next `schedule`."""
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
            tokens = request.tokens(request.computed, budget)
            samples = request.computed + len(tokens) == request.length
            chunks.append(Chunk(request, tokens, request.computed, request.pages.copy(), samples))
            budget -= len(tokens)
        return chunks

    def commit(self, chunks: Sequence[Chunk], sampled: Mapping[Request, Sampled | None]) -> list[Update]:
        """Record a step that has run. `None` in place of a token fails that request."""
        updates = []
        running = set(self.running)
        for chunk in chunks:
            request = chunk.request
            if request not in running:  # aborted meanwhile
                continue
            request.computed += len(chunk.tokens)
            token = sampled[request] if chunk.samples else None
            finish = request.append(token.token) if token else "error" if chunk.samples else None
            if finish != "error":
                self._store_filled_pages(request, chunk.start)
            if finish:
                self.remove(request)
            if chunk.samples:
                updates.append(Update(request, token, finish))
        return updates

    def uncached_tokens(self, request: Request) -> int:
        """By bisection, since it is asked of the whole queue at once, and a prefix is evicted from its end."""
        return (
            request.length
            - bisect_left(request.blocks(), True, key=lambda block: not self.pool.find([block])) * PAGE_SIZE
        )

    def _admit(self, planned: Sequence[Chunk]) -> bool:
        if not self.waiting or len(self.running) >= self.max_running:
            return False
        request = self.waiting[0]
        blocks = request.blocks()
        pages = self.pool.find(blocks)
        found = len(pages)
        # What this step computes, as for the first of several choices, is in the cache by the next.
        if found < len(blocks) and any(_computes(chunk, found, blocks[found]) for chunk in planned):
            return False
        self.pool.share(pages)
        # Pages for the whole prompt at once, so that no prefill is begun that cannot end.
        if not self.pool.grow(pages, request.length):
            self.pool.release(pages)
            return False
        request.pages, request.computed = pages, found * PAGE_SIZE
        if not request.was_admitted:
            request.was_admitted, request.cached_tokens = True, request.computed
            self.prompt_tokens += len(request.prompt)
            self.cached_tokens += request.computed
        self.running.append(self.waiting.popleft())
        return True

    def _store_filled_pages(self, request: Request, start: int) -> None:
        for number in range(start // PAGE_SIZE, request.computed // PAGE_SIZE):
            blocks = request.blocks()
            self.pool.store(blocks[number], blocks[number - 1] if number else None, request.pages[number])

    def _preempt_youngest(self) -> None:
        """It keeps its output, and when it is admitted again recomputes the pages that were evicted meanwhile."""
        request = self.running.pop()
        self.pool.release(request.pages)
        request.computed = 0
        self.waiting.appendleft(request)


def _computes(chunk: Chunk, number: int, block: Block) -> bool:
    return chunk.start < (number + 1) * PAGE_SIZE and chunk.request.blocks()[number : number + 1] == [block]
