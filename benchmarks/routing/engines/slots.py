"""Serves HTTP engines that each run a few requests at once, and queue the rest in order of arrival.

Arguments: engines, slots, seconds for each token of a prompt or an answer, and whether they report their load.
"""

import asyncio
import sys
from collections import deque

import uvloop

from benchmarks.routing.engines.model import Load
from benchmarks.routing.engines.vllm import Chat, Connection, Engine
from benchmarks.routing.trace import CHARS_PER_TOKEN

#: A prompt's token takes this share of the time of an answer's.
PREFILL_SHARE = 0.1


class SlotEngine(Engine):
    def __init__(self, slots: int, token_secs: float, *, reports: bool) -> None:
        self._slots, self._token_secs, self._reports = slots, token_secs, reports
        self._waiting: deque[tuple[Chat, Connection]] = deque()
        self._running = 0

    def generate(self, chat: Chat, connection: Connection) -> None:
        if chat.stream:
            connection.begin_stream()
        self._waiting.append((chat, connection))
        self._start_next()

    def load(self) -> Load | None:
        return Load(self._running, len(self._waiting), kv_usage=0) if self._reports else None

    def _start_next(self) -> None:
        if self._waiting and self._running < self._slots:
            self._running += 1
            chat, connection = self._waiting.popleft()
            prompt_tokens = sum(len(message.content) for message in chat.messages) // CHARS_PER_TOKEN
            prefill_secs, loop = prompt_tokens * PREFILL_SHARE * self._token_secs, asyncio.get_running_loop()
            if chat.stream:
                loop.call_later(prefill_secs, connection.send_tokens, 0, 1, chat.max_tokens)
            secs = prefill_secs + chat.max_tokens * self._token_secs
            loop.call_later(secs, self._finish, chat, connection, prompt_tokens)

    def _finish(self, chat: Chat, connection: Connection, prompt_tokens: int) -> None:
        if chat.stream:
            connection.send_tokens(1, chat.max_tokens, chat.max_tokens, prompt_tokens)
        else:
            connection.send_completion(prompt_tokens, chat.max_tokens)
        self._running -= 1
        self._start_next()


async def main(count: int, slots: int, token_secs: float, reports: bool) -> None:
    print("engines:", *[await SlotEngine(slots, token_secs, reports=reports).listen() for _ in range(count)])
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]), sys.argv[4] == "True"))
