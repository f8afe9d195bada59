"""Pass-through to an HTTP worker: it gets the client's bytes, and the client gets its bytes."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp

from corral.engines.base import EngineError, KeyRefused, TransportError
from corral.engines.http import MAX_ANSWER_BYTES, HttpEngine, read_body
from corral.gateway.attempt import Attempt
from corral.gateway.exchange import Headers
from corral.gateway.framing import EventFramer, reported_tokens

# The routes whose streams say when they are whole, and whose bodies may name a rank.
_GENERATING = ("/v1/chat/completions", "/v1/completions", "/generate", "/v1/responses")
_PER_HOP = {
    "connection",
    "content-encoding",
    "content-length",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
}
_CLIENT_SECRETS = {"api-key", "authorization", "cookie", "x-api-key"}
_NOT_SENT = _PER_HOP | _CLIENT_SECRETS | {"accept-encoding", "expect", "host", "origin"}
_NOT_RETURNED = {name.encode() for name in _PER_HOP | {"date", "server", "set-cookie", "x-smg-routed-worker-id"}}


class WorkerResponse(EngineError):
    """A worker's error response, which the client gets as it is unless another worker does better."""

    def __init__(self, status: int, said: str, content: bytes, headers: Headers) -> None:
        super().__init__(f"it answered {status}: {said}", status=status)
        self.content = content
        self.headers = headers


async def relay(attempt: Attempt, engine: HttpEngine) -> None:
    async with _posted(attempt, engine) as response:
        if response.status == 200 and response.content_type == "text/event-stream":
            await _relay_stream(attempt, engine, response)
            return
        content = await _read_whole(attempt, engine, response)
    attempt.tally.add_whole(reported_tokens(content))
    await attempt.reply.respond(response.status, content, _returned_headers(attempt, response))


async def fetch(attempt: Attempt, engine: HttpEngine) -> bytes:
    """The worker's answer, for Corral's own use."""
    async with _posted(attempt, engine) as response:
        return await _read_whole(attempt, engine, response)


@asynccontextmanager
async def _posted(attempt: Attempt, engine: HttpEngine) -> AsyncIterator[aiohttp.ClientResponse]:
    request, reservation = attempt.request, attempt.reservation
    rank = None if request.names_rank or request.path not in _GENERATING else reservation.rank.index
    added = {engine.rank_field: rank} if engine.rank_field and rank is not None else {}
    body = request.body_for(reservation.model.engine_name, added)
    headers = {name: value for name, value in request.headers.items() if name not in _NOT_SENT}
    if not request.model_span:
        # The body is known to be JSON, whatever a plain `curl -d` called it.
        headers["content-type"] = "application/json"
    reservation.mark_sent()
    response = await engine.post(request.path + (f"?{request.query}" if request.query else ""), body, headers)
    try:
        yield response
    finally:
        # Unless the response was read to its end, this closes the connection, and the engine stops its work.
        response.release()


async def _read_whole(attempt: Attempt, engine: HttpEngine, response: aiohttp.ClientResponse) -> bytes:
    with engine.transport_errors():
        content = await read_body(response, MAX_ANSWER_BYTES)
    if response.status == 401:
        raise KeyRefused
    if response.status >= 400:
        said = engine.quote(content[:2000].decode(errors="replace"))
        raise WorkerResponse(response.status, said, content, _returned_headers(attempt, response))
    attempt.reservation.mark_answered()
    return content


async def _relay_stream(attempt: Attempt, engine: HttpEngine, response: aiohttp.ClientResponse) -> None:
    request, reply, reservation = attempt.request, attempt.reply, attempt.reservation
    framer = EventFramer(max(request.choices, 1) if request.path in _GENERATING else 0)
    try:
        with engine.transport_errors():
            async for chunk in response.content.iter_any():
                if events := framer.push(chunk):
                    reservation.mark_answered()
                    attempt.tally.reach(framer.tokens)
                    if framer.saw_done:  # clients may leave now, without waiting for the body's end
                        reservation.mark_succeeded()
                    if not reply.begun:
                        await reply.begin(200, _returned_headers(attempt, response))
                    await reply.write(events)
    except TransportError:
        if not framer.saw_done:
            raise
    rest = framer.flush()
    if not framer.is_complete:
        raise TransportError("it closed the stream before its end")
    if not reply.begun:
        await reply.begin(200, _returned_headers(attempt, response))
    await reply.end(rest)


def _returned_headers(attempt: Attempt, response: aiohttp.ClientResponse) -> Headers:
    kept = [(name.lower(), value) for name, value in response.raw_headers if name.lower() not in _NOT_RETURNED]
    return [*kept, attempt.routed_header]
