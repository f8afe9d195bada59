"""Running an answer's choices on a plan's workers, and writing what they generate."""

import asyncio
from contextlib import aclosing
from typing import Any

import msgspec

from corral.domain.errors import InvalidRequest
from corral.engines.base import Unsupported
from corral.engines.generation import Finish, Tokens
from corral.engines.grpc import GrpcEngine
from corral.gateway.exchange import JSON_HEADER, STREAM_HEADERS
from corral.gateway.generating.answer import Answer, Begin
from corral.gateway.generating.choice import Choice, count_prompts, joined
from corral.gateway.inference import Attempt
from corral.gateway.threads import run_by_size
from corral.routing.grpc_legs import GrpcLegs
from corral.routing.leg import JUST_NOW, NOT_WAITING
from corral.routing.tasks import run_all

# Writing one logprob takes as long as tokenizing this many bytes.
_LOGPROB_BYTES = 8
# Packing more tokens than this for each of many choices in one go would stall other requests.
_LONG_PROMPT_TOKENS = 4096


async def generate(attempt: Attempt, engine: GrpcEngine, begin: Begin) -> None:
    answer = await _answer_for(attempt, begin)
    engine.check_able(answer.task.sampling)
    answer.tries += 1
    for choice in answer.choices:
        if (ending := choice.resume()) and (data := _read(attempt, answer, choice, ending)):
            await answer.reply.write(data)
    if unfinished := [choice for choice in answer.choices if not choice.finish_reason]:
        legs = GrpcLegs(attempt.plan, len(unfinished), attempt.inference.images.desk.transport)
        try:
            # Each choice is a request of its own to the engine, so that each can be stopped alone.
            await run_all([_run(attempt, answer, legs, choice) for choice in unfinished])
        finally:
            if answer.tokens:
                _note_prompts(attempt, answer)
            if answer.tokens and not all(choice.finish_reason for choice in unfinished):
                attempt.plan.request.prompt = answer.prompt_bytes()
    answer.is_closing, attempt.leg.waiting_since = True, NOT_WAITING
    if answer.task.stream:
        await answer.reply.end(answer.writer.closing(answer.choices))
        return

    def whole() -> Any:
        return msgspec.json.encode(answer.writer.whole(answer.choices, list(map(joined, answer.deltas))))

    if (alternatives := answer.task.sampling.logprobs) is None:
        body = whole()
    else:
        entries = answer.tokens + sum(len(deltas[0].prompt_logprobs) for deltas in answer.deltas)
        body = await run_by_size(entries * (alternatives + 1) * _LOGPROB_BYTES, whole)
    await answer.reply.respond(200, body, [JSON_HEADER, attempt.routed_header])


async def _answer_for(attempt: Attempt, begin: Begin) -> Answer:
    """The one that is under way if this worker can go on with it, and else a new one."""
    inference, reading = attempt.inference, attempt.plan.reading
    answer = inference.answer
    fits = answer and (answer.reading.tokenizer is reading.tokenizer if answer.tokens else answer.reading == reading)
    if answer and fits and answer.can_go_on:
        return answer
    if inference.reply.begun:
        raise Unsupported("A worker with another tokenizer cannot go on with the answer")
    try:
        inference.answer = await begin(inference, reading)
    except InvalidRequest as error:
        if error.code == "context_length_exceeded":  # another worker's may be longer
            raise Unsupported(error.message, code=error.code, param=error.param) from None
        raise
    return inference.answer


async def _run(attempt: Attempt, answer: Answer, legs: GrpcLegs, choice: Choice) -> None:
    leg, trail = attempt.leg, attempt.trail
    if len(choice.prompt.ids) + len(answer.task.sampling.logit_bias) > _LONG_PROMPT_TOKENS:
        for _ in range(choice.index):
            await asyncio.sleep(0)
    async with aclosing(legs.generate(answer.generation(choice))) as events:
        async for event in events:
            if isinstance(event, Tokens):
                if not (event.ids or event.prompt_logprobs):
                    continue
                trail.note_tokens()
            if not leg.answered:
                leg.mark_answered()
                (attempt.plan.prefill or leg).note_cached(event.cached_tokens)
                attempt.inference.images.leave()
            if data := _read(attempt, answer, choice, event):
                leg.waiting_since = NOT_WAITING
                await answer.reply.write(data)
            leg.waiting_since = JUST_NOW
            if choice.finish_reason:
                break


def _read(attempt: Attempt, answer: Answer, choice: Choice, event: Tokens | Finish) -> bytes:
    """What to write, at once: a write that is cut keeps its data, so no token that was read here is lost."""
    before = choice.tokens
    delta = choice.read(event)
    attempt.trail.output_tokens = answer.tokens = answer.tokens + choice.tokens - before
    if not answer.task.stream:
        answer.deltas[choice.index].append(delta)
        return b""
    if answer.reply.begun:
        return answer.writer.chunk(choice, delta)
    answer.reply.begin(200, [*STREAM_HEADERS, attempt.routed_header])
    return answer.writer.opening(answer.choices) + answer.writer.chunk(choice, delta)


def _note_prompts(attempt: Attempt, answer: Answer) -> None:
    attempt.trail.prompt_tokens, attempt.trail.cached_tokens = count_prompts(answer.choices, answer.task.n)
