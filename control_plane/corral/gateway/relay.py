"""Pass-through to an HTTP worker: it gets the client's bytes, and the client gets its bytes."""

from typing import NoReturn

from corral.engines.base import EngineError, TransportError
from corral.engines.http import HttpEngine
from corral.engines.http_client import Response
from corral.gateway.exchange import END_OF_STREAM, JSON_HEADER
from corral.gateway.framing import EventFramer, cached_tokens, completion_tokens, prompt_tokens
from corral.gateway.inference import Attempt
from corral.gateway.posting import WorkerResponse, ask, note_cached, post, read_whole, returned_headers
from corral.gateway.prefilling import Prefilled, prefilled
from corral.gateway.request import GENERATING
from corral.routing.leg import JUST_NOW, NOT_WAITING


async def relay(attempt: Attempt, engine: HttpEngine) -> None:
    if attempt.plan.prefill is None:
        await _relay(attempt, None)
        return
    async with prefilled(attempt, attempt.plan.prefill) as prefill:
        await _relay(attempt, prefill)


async def fetch(attempt: Attempt) -> bytes:
    """The worker's answer, for Corral's own use."""
    if attempt.plan.prefill is None:
        return await ask(attempt, attempt.leg, {})
    async with prefilled(attempt, attempt.plan.prefill) as prefill:
        return await ask(attempt, attempt.leg, prefill.fields)


async def _relay(attempt: Attempt, prefill: Prefilled | None) -> None:
    leg, inference = attempt.plan.answering, attempt.inference
    response = await post(attempt, leg, prefill.fields if prefill else {})
    try:
        if response.status == 200 and response.header(b"content-type").lower().startswith(b"text/event-stream"):
            await _relay_stream(attempt, response, prefill)
            return
        content = await read_whole(attempt, leg, response)
        status, headers = response.status, returned_headers(attempt, response)
    finally:
        response.release()
    if prefill:
        content = await prefill.corrected(content)
    attempt.trail.output_tokens = completion_tokens(content)
    _note_usage(attempt, content)
    await inference.reply.respond(status, content, headers)


async def _relay_stream(attempt: Attempt, response: Response, prefill: Prefilled | None) -> None:
    request, reply, leg = attempt.request, attempt.inference.reply, attempt.leg
    framer = EventFramer(max(request.choices, 1) if request.path in GENERATING else 0)
    trail, usage = attempt.trail, b""
    try:
        while chunk := await response.read_some():
            if events := framer.push(chunk):
                if framer.error:
                    await _pass_error_on(attempt, *framer.error, events if framer.saw_done else events + END_OF_STREAM)
                if prefill:
                    events = await prefill.corrected(events)
                if not leg.answered:
                    leg.mark_answered()
                    reply.begin(200, returned_headers(attempt, response))
                if framer.tokens > trail.output_tokens:
                    trail.note_tokens()
                trail.output_tokens = framer.tokens
                if framer.has_usage:
                    usage = events
                    if leg.expected:
                        note_cached(leg, events)
                if framer.saw_done:  # clients may leave now, without waiting for the body's end
                    leg.mark_succeeded()
                    trail.is_whole = True
                leg.waiting_since = NOT_WAITING
                await reply.write(events)
                leg.waiting_since = JUST_NOW
    except TransportError:
        if not framer.saw_done:
            raise
    finally:
        _note_usage(attempt, usage)
    rest, leg.waiting_since = framer.flush(), NOT_WAITING
    if not framer.is_complete:
        raise TransportError("it closed the stream before its end")
    if not reply.begun:
        reply.begin(200, returned_headers(attempt, response))
    await reply.end(rest)


async def _pass_error_on(attempt: Attempt, status: int, error: bytes, last_events: bytes) -> NoReturn:
    """Engines send their status before they begin, so what fails after that is told in the stream."""
    said, reply = attempt.leg.engine.quote(error.decode(errors="replace")), attempt.inference.reply
    if not reply.begun:
        raise WorkerResponse(status, said, error, [JSON_HEADER, attempt.routed_header])
    attempt.leg.waiting_since = NOT_WAITING
    await reply.end(last_events)
    raise EngineError(f"its stream ended with {said}", status=status)


def _note_usage(attempt: Attempt, answered: bytes) -> None:
    if count := prompt_tokens(answered):
        trail = attempt.trail
        trail.prompt_tokens, trail.cached_tokens = count, cached_tokens(answered) or 0
