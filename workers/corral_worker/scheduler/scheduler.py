"""Continuous batching: first come, first served, within a token budget and a pool of pages."""

from bisect import bisect_left
from collections import deque
from collections.abc import Mapping, Sequence

from corral_worker.cache.blocks import Block
from corral_worker.cache.pages import PAGE_SIZE, PagePool
from corral_worker.scheduler.request import Chunk, FinishReason, Outcome, Request, Saved, Spill, Update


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
        self._spills: list[Spill] = []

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
            if saved := request.saved:
                samples = saved.tokens == request.length
                chunks.append(Chunk(request, [], request.computed, request.pages.copy(), samples, saved))
                continue
            tokens = request.tokens(request.computed, budget)
            samples = request.computed + len(tokens) == request.length
            chunks.append(Chunk(request, tokens, request.computed, request.pages.copy(), samples))
            budget -= len(tokens)
        return chunks

    def take_spills(self) -> list[Spill]:
        """Those of the step just planned, to be copied before it runs."""
        spills, self._spills = self._spills, []
        return spills

    def commit(self, chunks: Sequence[Chunk], outcomes: Mapping[Request, Outcome]) -> list[Update]:
        """Record a step that has run."""
        updates = []
        running = set(self.running)
        for chunk in chunks:
            request = chunk.request
            if request not in running:  # aborted meanwhile
                continue
            request.computed = chunk.restores.tokens if chunk.restores else chunk.start + len(chunk.tokens)
            request.computed_prompt_tokens += max(min(len(request.prompt) - chunk.start, len(chunk.tokens)), 0)
            request.saved = None
            finish = _advance(request, outcomes[request]) if chunk.samples else None
            if finish != "error":
                self._store_filled_pages(request, chunk.start)
            if finish:
                self.remove(request)
            if chunk.samples:
                updates.append(Update(request, outcomes[request], finish))
        return updates

    def uncached_tokens(self, request: Request) -> int:
        """By bisection, since it is asked of the whole queue at once, and a prefix is evicted from its end."""
        if request.is_imported:
            return 0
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
            request.was_admitted = True
            if not request.is_imported:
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
        """It keeps its output, and when it is admitted again recomputes the pages that were evicted meanwhile.

        An imported one cannot, so it takes a copy along. No new request is admitted until it is back.
        """
        request = self.running.pop()
        if request.is_imported:
            request.saved = Saved(request.computed)
            self._spills.append(Spill(request.saved, request.pages.copy()))
        self.pool.release(request.pages)
        request.computed = 0
        self.waiting.appendleft(request)


def _advance(request: Request, outcome: Outcome) -> FinishReason | None:
    if outcome is None:
        return "error"
    return "length" if isinstance(outcome, Saved) else request.append(outcome.token)


def _computes(chunk: Chunk, number: int, block: Block) -> bool:
    return chunk.start < (number + 1) * PAGE_SIZE and chunk.request.blocks()[number : number + 1] == [block]
