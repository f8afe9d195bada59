"""Pass-through to an HTTP worker: it gets the client's bytes, and the client gets its bytes."""

import aiohttp

from corral.domain.usage import Tally
from corral.engines.base import EngineError, KeyRefused, TransportError
from corral.engines.http import HttpEngine, read_body
from corral.gateway.exchange import Exchange, Headers
from corral.gateway.framing import EventFramer, reported_tokens
from corral.gateway.request import InferenceRequest, routed_header
from corral.routing.target import Reservation

_MAX_RESPONSE_BYTES = 256 << 20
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


async def relay(
    exchange: Exchange, request: InferenceRequest, reservation: Reservation, engine: HttpEngine, tally: Tally
) -> None:
    body = request.body_for(reservation.model.engine_name)
    headers = {name: value for name, value in exchange.headers.items() if name not in _NOT_SENT}
    # The body is known to be JSON, whatever a plain `curl -d` called it.
    headers["content-type"] = "application/json"
    reservation.mark_sent()
    response = await engine.post(exchange.path + (f"?{exchange.query}" if exchange.query else ""), body, headers)
    try:
        returned = [(name.lower(), value) for name, value in response.raw_headers if name.lower() not in _NOT_RETURNED]
        returned.append(routed_header(reservation))
        if response.status == 200 and response.content_type == "text/event-stream":
            await _relay_stream(exchange, EventFramer(request.choices), reservation, engine, response, returned, tally)
            return
        with engine.transport_errors():
            content = await read_body(response, _MAX_RESPONSE_BYTES)
    finally:
        # Unless the response was read to its end, this closes the connection, and the engine stops its work.
        response.release()
    if response.status == 401:
        raise KeyRefused
    if response.status >= 400:
        raise WorkerResponse(response.status, engine.quote(content[:2000].decode(errors="replace")), content, returned)
    reservation.mark_answered()
    tally.add_whole(reported_tokens(content))
    await exchange.respond(response.status, content, returned)


async def _relay_stream(
    exchange: Exchange,
    framer: EventFramer,
    reservation: Reservation,
    engine: HttpEngine,
    response: aiohttp.ClientResponse,
    headers: Headers,
    tally: Tally,
) -> None:
    try:
        with engine.transport_errors():
            async for chunk in response.content.iter_any():
                if events := framer.push(chunk):
                    reservation.mark_answered()
                    tally.reach(framer.tokens)
                    if framer.saw_done:  # clients may leave now, without waiting for the body's end
                        reservation.mark_succeeded()
                    if not exchange.begun:
                        await exchange.begin(200, headers)
                    await exchange.write(events)
    except TransportError:
        if not framer.saw_done:
            raise
    rest = framer.flush()
    if not framer.is_complete:
        raise TransportError("it closed the stream before its end")
    if not exchange.begun:
        await exchange.begin(200, headers)
    await exchange.end(rest)
