"""Sending a client's request to one HTTP worker."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import aiohttp

from corral.engines.base import EngineError, KeyRefused
from corral.engines.http import MAX_ANSWER_BYTES, HttpEngine, read_body
from corral.gateway.attempt import Attempt
from corral.gateway.exchange import Headers
from corral.gateway.request import GENERATING
from corral.routing.target import Reservation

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


@asynccontextmanager
async def posted(attempt: Attempt, leg: Reservation, added: Mapping[str, Any]) -> AsyncIterator[aiohttp.ClientResponse]:
    request, engine = attempt.request, _engine(leg)
    if engine.rank_field and leg.rank.index is not None and request.path in GENERATING and not request.names_rank:
        added = {engine.rank_field: leg.rank.index, **added}
    body = request.body_for(leg.model.engine_name, added)
    headers = {name: value for name, value in request.headers.items() if name not in _NOT_SENT}
    if not request.model_span:
        # The body is known to be JSON, whatever a plain `curl -d` called it.
        headers["content-type"] = "application/json"
    leg.mark_sent()
    response = await engine.post(request.path + (f"?{request.query}" if request.query else ""), body, headers)
    try:
        yield response
    finally:
        # Unless the response was read to its end, this closes the connection, and the engine stops its work.
        response.release()


async def read_whole(attempt: Attempt, leg: Reservation, response: aiohttp.ClientResponse) -> bytes:
    engine = _engine(leg)
    with engine.transport_errors():
        content = await read_body(response, MAX_ANSWER_BYTES)
    if response.status == 401:
        raise KeyRefused
    if response.status >= 400:
        said = engine.quote(content[:2000].decode(errors="replace"))
        raise WorkerResponse(response.status, said, content, returned_headers(attempt, response))
    leg.mark_answered()
    return content


def returned_headers(attempt: Attempt, response: aiohttp.ClientResponse) -> Headers:
    kept = [(name.lower(), value) for name, value in response.raw_headers if name.lower() not in _NOT_RETURNED]
    return [*kept, attempt.routed_header]


def _engine(leg: Reservation) -> HttpEngine:
    assert isinstance(leg.engine, HttpEngine)
    return leg.engine
