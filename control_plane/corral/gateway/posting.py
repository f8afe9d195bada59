"""Sending a client's request to one HTTP worker."""

from collections.abc import Mapping
from typing import Any

from corral.engines.base import EngineError, KeyRefused
from corral.engines.http import MAX_ANSWER_BYTES, HttpEngine
from corral.engines.http_client import Response
from corral.gateway.exchange import Headers
from corral.gateway.framing import cached_tokens
from corral.gateway.inference import Attempt
from corral.gateway.request import GENERATING
from corral.routing.leg import Leg

_PER_HOP = {
    "connection",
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
_NOT_SENT = _PER_HOP | _CLIENT_SECRETS | {"accept-encoding", "content-encoding", "expect", "host", "origin"}
_OUR_OWN = {"date", "server", "x-request-id", "x-smg-routed-worker-id"}
_NOT_RETURNED = {name.encode() for name in _PER_HOP | _OUR_OWN | {"set-cookie"}}


class WorkerResponse(EngineError):
    """A worker's error response, which the client gets as it is unless another worker does better."""

    def __init__(self, status: int, said: str, content: bytes, headers: Headers) -> None:
        super().__init__(f"it answered {status}: {said}", status=status)
        self.content = content
        self.headers = headers


async def post(attempt: Attempt, leg: Leg, added: Mapping[str, Any]) -> Response:
    """The caller must release the response."""
    request, engine = attempt.request, _engine(leg)
    if engine.rank_field and leg.rank.index is not None and request.path in GENERATING and not request.names_rank:
        added = {engine.rank_field: leg.rank.index, **added}
    body = request.body_for(leg.model.engine_name, added)
    headers = {name: value for name, value in request.headers.items() if name not in _NOT_SENT}
    if not request.model_span:
        # The body is known to be JSON, whatever a plain `curl -d` called it.
        headers["content-type"] = "application/json"
    leg.mark_sent()
    headers |= leg.context
    return await engine.send(
        "POST", f"{request.path}?{request.query}" if request.query else request.path, body, headers
    )


async def ask(attempt: Attempt, leg: Leg, added: Mapping[str, Any]) -> bytes:
    response = await post(attempt, leg, added)
    try:
        return await read_whole(attempt, leg, response)
    finally:
        response.release()


async def read_whole(attempt: Attempt, leg: Leg, response: Response) -> bytes:
    content = await response.read(MAX_ANSWER_BYTES)
    if response.status == 401:
        raise KeyRefused
    if response.status >= 400:
        said = leg.engine.quote(content[:2000].decode(errors="replace"))
        raise WorkerResponse(response.status, said, content, returned_headers(attempt, response))
    leg.mark_answered()
    if leg.expected:
        note_cached(leg, content)
    return content


def note_cached(leg: Leg, answered: bytes) -> None:
    if (tokens := cached_tokens(answered)) is not None:
        leg.note_cached(tokens)


def returned_headers(attempt: Attempt, response: Response) -> Headers:
    kept = [header for header in response.headers if header[0] not in _NOT_RETURNED]
    kept.append(attempt.routed_header)
    return kept


def _engine(leg: Leg) -> HttpEngine:
    assert isinstance(leg.engine, HttpEngine)
    return leg.engine
