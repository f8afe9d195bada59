"""Continuous batching: first come, first served, within a token budget and a pool of pages."""

from collections import deque
from collections.abc import Mapping, Sequence

from corral_worker.cache.pages import PagePool
from corral_worker.scheduler.request import Chunk, Request, Update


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
        while budget and (len(chunks) < len(self.running) or self._admit()):
            request = self.running[len(chunks)]
            if not self.pool.grow(request.pages, request.length):
                self._preempt_youngest()
                continue
            tokens = request.next_tokens(budget)
            samples = request.computed + len(tokens) == request.length
            chunks.append(Chunk(request, tokens, request.computed, request.pages.copy(), samples))
            budget -= len(tokens)
        return chunks

    def commit(self, chunks: Sequence[Chunk], sampled: Mapping[Request, int | None]) -> list[Update]:
        """Record a step that has run. `None` in place of a token fails that request."""
        updates = []
        running = set(self.running)
        for chunk in chunks:
            request = chunk.request
            if request not in running:  # aborted meanwhile
                continue
            request.computed += len(chunk.tokens)
            if chunk.samples:
                token = sampled[request]
                finish = "error" if token is None else request.append(token)
                if finish:
                    self.remove(request)
                updates.append(Update(request, token, finish))
        return updates

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self.max_running:
            return False
        # Pages for the whole prompt at once, so that no prefill is begun that cannot end.
        if not self.pool.grow(self.waiting[0].pages, self.waiting[0].length):
            return False
        self.running.append(self.waiting.popleft())
        return True

    def _preempt_youngest(self) -> None:
        """It keeps its output, and recomputes its keys and values when it is admitted again."""
        request = self.running.pop()
        self.pool.release(request.pages)
        request.computed = 0
        self.waiting.appendleft(request)
