"""Serves HTTP engines that have no prefill, and a steady pace. Arguments: engines, seconds between tokens."""

import asyncio
import sys

import uvloop

from benchmarks.routing.engines.model import Load
from benchmarks.routing.engines.pacing import paced
from benchmarks.routing.engines.vllm import Chat, Connection, Engine
from benchmarks.routing.trace import CHARS_PER_TOKEN


class PacedEngine(Engine):
    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._streams: set[asyncio.Task[None]] = set()

    def generate(self, chat: Chat, connection: Connection) -> None:
        if chat.stream:
            stream = asyncio.create_task(self._stream(chat.max_tokens, connection))
            self._streams.add(stream)
            stream.add_done_callback(self._streams.discard)
        else:
            characters = sum(len(message.content) for message in chat.messages)
            connection.send_completion(characters // CHARS_PER_TOKEN, chat.max_tokens)

    def load(self) -> Load:
        return Load(running=len(self._streams), waiting=0, kv_usage=0)

    async def _stream(self, tokens: int, connection: Connection) -> None:
        connection.begin_stream()
        async for index in paced(tokens, self._interval):
            if not connection.is_open:
                return
            connection.send_tokens(index, index + 1, tokens)


async def main(count: int, interval: float) -> None:
    print("engines:", *[await PacedEngine(interval).listen() for _ in range(count)])
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1]), float(sys.argv[2])))
