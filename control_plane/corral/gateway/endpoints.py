"""The routes that go to a worker, and how each is served."""

import re
from collections.abc import Awaitable, Callable
from functools import partial

from corral.engines.base import Unsupported
from corral.engines.grpc import GrpcEngine
from corral.engines.http import HttpEngine
from corral.gateway import tokenizing
from corral.gateway.anthropic import endpoints as anthropic
from corral.gateway.generating import chat, completions, native
from corral.gateway.generating.answer import Begin, begin
from corral.gateway.generating.embeddings import embed
from corral.gateway.generating.running import generate
from corral.gateway.inference import Attempt
from corral.gateway.relay import relay
from corral.gateway.request import GENERATING

Handler = Callable[[Attempt], Awaitable[None]]

# Plain names only, so that no path can lead out of /v1.
_PLAIN_PATH = re.compile(r"/v1(?:/[\w-]+)+", re.ASCII)
# These manage an engine, which an inference key must not.
_MANAGEMENT = re.compile(r"lora|/models\b|/tokenizers\b")


def _by_protocol(
    over_grpc: Callable[[Attempt, GrpcEngine], Awaitable[None]],
    over_http: Callable[[Attempt, HttpEngine], Awaitable[None]] = relay,
) -> Handler:
    def serve(attempt: Attempt) -> Awaitable[None]:
        engine = attempt.plan.answering.engine
        if isinstance(engine, GrpcEngine):
            return over_grpc(attempt, engine)
        assert isinstance(engine, HttpEngine)
        if attempt.inference.reply.begun:
            raise Unsupported("An HTTP worker cannot go on with another's answer")
        attempt.inference.answer = None
        return over_http(attempt, engine)

    return serve


def _unsplit(endpoint: Handler) -> Handler:
    def serve(attempt: Attempt) -> Awaitable[None]:
        if attempt.plan.prefill and attempt.request.path not in GENERATING:
            message = f"{attempt.request.path} needs a regular worker, and this model's are split by role"
            raise Unsupported(message, code="unsupported_route", param="model")
        return endpoint(attempt)

    return serve


async def _refuse(attempt: Attempt, engine: GrpcEngine) -> None:
    message = f"{attempt.request.path} is only passed on to HTTP workers, and this model is served over gRPC"
    raise Unsupported(message, code="unsupported_route", param="model")


def may_pass_through(path: str) -> bool:
    return bool(_PLAIN_PATH.fullmatch(path)) and not _MANAGEMENT.search(path)


#: The routes that generate, and how each reads its request for gRPC workers.
BEGINNINGS: dict[str, Begin] = {
    "/v1/chat/completions": partial(begin, prepare=chat.prepare),
    "/v1/completions": partial(begin, prepare=completions.prepare),
    "/v1/messages": anthropic.begin_message,
    "/generate": partial(begin, prepare=native.prepare),
}
PASS_THROUGH = _unsplit(_by_protocol(_refuse))
ENDPOINTS: dict[str, Handler] = {
    **{path: _by_protocol(partial(generate, begin=beginning)) for path, beginning in BEGINNINGS.items()},
    "/v1/messages": _by_protocol(partial(generate, begin=anthropic.begin_message), anthropic.relay_message),
    "/v1/messages/count_tokens": anthropic.count_tokens,
    "/v1/embeddings": _unsplit(_by_protocol(embed)),
    "/v1/tokenize": tokenizing.tokenize,
    "/v1/detokenize": tokenizing.detokenize,
}
