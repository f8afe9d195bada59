"""Pass-through to an HTTP worker: it gets the client's bytes, and the client gets its bytes."""

import aiohttp

from corral.engines.base import TransportError
from corral.engines.http import HttpEngine
from corral.gateway.attempt import Attempt
from corral.gateway.framing import EventFramer, reported_tokens
from corral.gateway.posting import posted, read_whole, returned_headers
from corral.gateway.prefilling import Prefilled, prefilled
from corral.gateway.request import GENERATING


async def relay(attempt: Attempt, engine: HttpEngine) -> None:
    async with prefilled(attempt) as prefill, posted(attempt, attempt.reservation, prefill.fields) as response:
        if response.status == 200 and response.content_type == "text/event-stream":
            await _relay_stream(attempt, engine, response, prefill)
            return
        content = await prefill.corrected(await read_whole(attempt, attempt.reservation, response))
    attempt.tally.add_whole(reported_tokens(content))
    await attempt.reply.respond(response.status, content, returned_headers(attempt, response))


async def fetch(attempt: Attempt) -> bytes:
    """The worker's answer, for Corral's own use."""
    async with prefilled(attempt) as prefill, posted(attempt, attempt.reservation, prefill.fields) as response:
        return await read_whole(attempt, attempt.reservation, response)


async def _relay_stream(
    attempt: Attempt, engine: HttpEngine, response: aiohttp.ClientResponse, prefill: Prefilled
) -> None:
    request, reply, reservation = attempt.request, attempt.reply, attempt.reservation
    framer = EventFramer(max(request.choices, 1) if request.path in GENERATING else 0)
    try:
        with engine.transport_errors():
            async for chunk in response.content.iter_any():
                if events := framer.push(chunk):
                    if attempt.plan.prefill:
                        events = await prefill.corrected(events)
                    reservation.mark_answered()
                    attempt.tally.reach(framer.tokens)
                    if framer.saw_done:  # clients may leave now, without waiting for the body's end
                        reservation.mark_succeeded()
                    if not reply.begun:
                        await reply.begin(200, returned_headers(attempt, response))
                    await reply.write(events)
    except TransportError:
        if not framer.saw_done:
            raise
    rest = framer.flush()
    if not framer.is_complete:
        raise TransportError("it closed the stream before its end")
    if not reply.begun:
        await reply.begin(200, returned_headers(attempt, response))
    await reply.end(rest)
