"""Serves engine models over HTTP in compressed time. Arguments: engines, speed-up, and the model as JSON.

On SIGTERM it prints a Tally, which routers therefore never see.
"""

import asyncio
import itertools
import math
import signal
import sys
import time
from typing import Any

import msgspec
import uvloop

from benchmarks.routing.engines.model import EngineModel, Job, Load
from benchmarks.routing.engines.vllm import Chat, Connection, Engine
from benchmarks.routing.trace import BLOCK_TOKENS, CHARS_PER_TOKEN


class Tally(msgspec.Struct):
    prompt_tokens: int = 0
    cached_tokens: int = 0
    #: From each request's arrival to its first token, in simulated seconds.
    waits: list[float] = []
    #: By how many real seconds each first token was sent late.
    delays: list[float] = []
    #: By engine: its clients' requests, and Corral's checks, which count nowhere else.
    requests: list[int] = []
    checks: list[int] = []


class SimulatedEngine(Engine):
    def __init__(self, model: EngineModel, speedup: float, tally: Tally) -> None:
        self._model, self._speedup, self._tally = model, speedup, tally
        self._started = time.monotonic()
        self._connections: dict[Job, Connection] = {}
        #: The prompts' tokens of the jobs that are answered whole.
        self._unstreamed: dict[Job, int] = {}
        self.requests = self.checks = 0
        self._timer: asyncio.TimerHandle | None = None

    def generate(self, chat: Chat, connection: Connection) -> None:
        prompt = "".join(message.content for message in chat.messages)
        now, tokens = self._now(), len(prompt) // CHARS_PER_TOKEN
        job = self._model.submit(now, _block_ids(prompt), tokens, chat.max_tokens)
        self._connections[job] = connection
        if connection.is_check:
            self.checks += 1
        else:
            self.requests += 1
            self._tally.prompt_tokens += tokens
            self._tally.cached_tokens += job.cached_tokens
            self._tally.waits.append(job.first_token_at - now)
        if chat.stream:
            connection.begin_stream()
        else:
            self._unstreamed[job] = tokens
        self._catch_up()

    def load(self) -> Load:
        self._catch_up()
        return self._model.load()

    def _now(self) -> float:
        return (time.monotonic() - self._started) * self._speedup

    def _catch_up(self) -> None:
        for due, job, start, end in self._model.advance(self._now()):
            if job not in self._unstreamed:
                self._connections[job].send_tokens(start, end, job.output_tokens)
            elif end == job.output_tokens:
                self._connections[job].send_completion(self._unstreamed.pop(job), end)
            if start == 0:
                self._tally.delays.append((self._now() - due) / self._speedup)
            if end == job.output_tokens:
                del self._connections[job]
        if self._timer:
            self._timer.cancel()
        if (due := self._model.next_output_at()) < math.inf:
            # uvloop rounds to milliseconds, and would spin through a shorter wait.
            delay = max((due - self._now()) / self._speedup, 0.001)
            self._timer = asyncio.get_running_loop().call_later(delay, self._catch_up)


def _block_ids(prompt: str) -> list[int]:
    size = BLOCK_TOKENS * CHARS_PER_TOKEN
    blocks = (hash(prompt[start : start + size]) for start in range(0, len(prompt), size))
    return list(itertools.accumulate(blocks, lambda prefix, block: hash((prefix, block))))


async def main(count: int, speedup: float, model: dict[str, Any]) -> None:
    tally, ended = Tally(), asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, ended.set)
    engines = [SimulatedEngine(EngineModel(**model), speedup, tally) for _ in range(count)]
    print("engines:", *[await engine.listen() for engine in engines])
    await ended.wait()
    tally.requests, tally.checks = [engine.requests for engine in engines], [engine.checks for engine in engines]
    print("tally:", msgspec.json.encode(tally).decode())


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1]), float(sys.argv[2]), msgspec.json.decode(sys.argv[3])))
