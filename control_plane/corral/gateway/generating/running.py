"""Running a task's choices on an engine, and writing the answer."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from corral.engines.generation import Generation, Tokens
from corral.engines.grpc import GrpcEngine
from corral.gateway.attempt import Attempt
from corral.gateway.exchange import STREAM_HEADERS
from corral.gateway.generating.choice import Choice, Delta, joined
from corral.gateway.generating.prompts import PromptReader
from corral.gateway.generating.task import Task
from corral.routing.legs import Legs
from corral.routing.tasks import run_all


class Writer(Protocol):
    """An endpoint's form of an answer."""

    id: str

    def opening(self, choices: Sequence[Choice]) -> bytes: ...

    def chunk(self, choice: Choice, delta: Delta) -> bytes: ...

    def closing(self, choices: Sequence[Choice]) -> bytes: ...

    def whole(self, choices: Sequence[Choice], answers: Sequence[Delta]) -> Any: ...


Prepare = Callable[[bytes, PromptReader], tuple[Task, Writer]]


async def generate(attempt: Attempt, engine: GrpcEngine, prepare: Prepare) -> None:
    task, writer = await attempt.compute(prepare, attempt.request.body, await attempt.prompt_reader())
    engine.check_able(task.sampling)
    prompts = [prompt for prompt in task.prompts for _ in range(task.n)]
    choices = [Choice(task, index, prompt) for index, prompt in enumerate(prompts)]
    run = _Run(attempt, Legs(attempt.plan, len(choices), attempt.images.desk.transport), task, writer, choices)
    answers = await run_all([run.generate(choice) for choice in choices])
    if task.stream:
        await attempt.reply.end(writer.closing(choices))
        return

    def whole() -> Any:
        return writer.whole(choices, [joined(deltas) for deltas in answers])

    await attempt.respond_json(whole() if task.sampling.logprobs is None else await asyncio.to_thread(whole))


@dataclass
class _Run:
    """Each choice is a request of its own to the engine, so that each can be stopped alone."""

    attempt: Attempt
    legs: Legs
    task: Task
    writer: Writer
    choices: Sequence[Choice]
    _tokens: int = 0
    _beginning: asyncio.Lock = field(default_factory=asyncio.Lock)
    _has_begun: bool = False

    async def generate(self, choice: Choice) -> list[Delta]:
        """The deltas, unless they were streamed."""
        deltas = []
        async with aclosing(self.legs.generate(self._generation(choice))) as events:
            async for event in events:
                if isinstance(event, Tokens) and not (event.ids or event.prompt_logprobs):
                    continue
                self._tokens -= choice.tokens
                delta = choice.read(event)
                self._tokens += choice.tokens
                self.attempt.reservation.mark_answered()
                self.attempt.images.leave()
                self.attempt.tally.reach(self._tokens)
                if self.task.stream:
                    await self._write(self.writer.chunk(choice, delta))
                else:
                    deltas.append(delta)
                if choice.finish_reason:
                    break
        return deltas

    def _generation(self, choice: Choice) -> Generation:
        sampling, reservation, limit = self.task.sampling, self.attempt.reservation, choice.prompt.max_tokens
        if sampling.seed is not None:
            sampling = replace(sampling, seed=sampling.seed + choice.index % self.task.n)
        # Of one width, since SGLang aborts every id that starts with the one it is given.
        request_id = self.writer.id if len(self.choices) == 1 else f"{self.writer.id}-{choice.index:03}"
        # Not every engine can be asked for no tokens, so one is made and dropped.
        max_tokens = 1 if limit == 0 else limit
        return Generation(
            request_id,
            choice.prompt.ids,
            sampling,
            max_tokens,
            vocab_size=reservation.model.vocab_size,
            images=choice.prompt.images,
            unexpanded_ids=choice.prompt.unexpanded_ids,
        )

    async def _write(self, data: bytes) -> None:
        if not self._has_begun:
            async with self._beginning:
                if not self._has_begun:
                    await self.attempt.reply.begin(200, [*STREAM_HEADERS, self.attempt.routed_header])
                    await self.attempt.reply.write(self.writer.opening(self.choices))
                    self._has_begun = True
        if data:
            await self.attempt.reply.write(data)
