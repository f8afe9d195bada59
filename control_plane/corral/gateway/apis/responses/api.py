"""/v1/responses and /v1/responses/{id}"""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from urllib.parse import parse_qs

from corral.dispatch.attempt import Attempt
from corral.domain.engine_errors import Unsupported
from corral.domain.errors import CorralError, InvalidRequest
from corral.gateway.apis.base import Api, Decoded, GeneratingApi
from corral.gateway.apis.chat import ChatApi
from corral.gateway.apis.responses.history import History, read_storing
from corral.gateway.apis.responses.recorder import Recorder
from corral.gateway.apis.responses.request import translate
from corral.gateway.apis.responses.response import ResponsesEncoder
from corral.gateway.apis.responses.tools import unsupported
from corral.gateway.chat_reader import ChatReader
from corral.gateway.exchange import JSON_HEADER, Exchange
from corral.gateway.proxy import Proxy, WorkerResponse
from corral.gateway.request import ClientRequest
from corral.routing.request import RouteRequest
from corral.routing.selector import PreprocessingConfig

RESPONSES_PATH = "/v1/responses"
STORED_RESPONSE_PATH = re.compile(r"/v1/responses/([^/]+)")

_NO_SUCH_ROUTE = (404, 405, 501)
# An engine may be upgraded in place, so it is asked again after this long.
_MISSING_ROUTE_SECS = 60
_OWN_PARAMS = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}


class ResponsesApi(GeneratingApi):
    # It is rendered as a chat. `_naming_own_fields` corrects the name.
    prompt_field = "messages"

    @staticmethod
    def decode(body: bytes) -> Decoded:
        translation, chat = translate(body, keeps_places=True, takes_template_variables=True)
        return ChatApi.decode(chat)[0], partial(ResponsesEncoder, translation)

    async def preprocess(self, route: RouteRequest, config: PreprocessingConfig | None) -> None:
        with _naming_own_fields():
            await super().preprocess(route, config)

    async def serve(self, attempt: Attempt) -> None:
        with _naming_own_fields():
            await super().serve(attempt)

    async def serve_http(self, attempt: Attempt) -> None:
        target = attempt.answering.target
        if time.monotonic() < target.lacks_responses_until:
            await self._serve_as_chat(attempt)
            return
        try:
            await super().serve_http(attempt)
            return
        except WorkerResponse as error:
            # The engines that can be disaggregated all have the route.
            if error.status not in _NO_SUCH_ROUTE or attempt.prefill:
                raise
        await self._serve_as_chat(attempt)
        # Only now is it clear that the 404 was about the route, and not about the model.
        target.lacks_responses_until = time.monotonic() + _MISSING_ROUTE_SECS

    async def _serve_as_chat(self, attempt: Attempt) -> None:
        request, takes_variables = self.request, attempt.answering.engine.takes_template_variables
        translation, body = await request.compute(
            translate, request.body, keeps_places=False, takes_template_variables=takes_variables
        )
        if translation.request.wants_logprobs:
            raise unsupported("top_logprobs", "Over HTTP, a request for logprobs")
        chat = ClientRequest("/v1/chat/completions", "", request.headers, body, request.model)
        await Proxy(attempt, chat).relay(ChatReader(self.exchange, ResponsesEncoder(translation)))


class CompactApi(Api):
    """Only passed through. The Responses API makes it optional, and a server without it answers 404."""

    async def serve_grpc(self, attempt: Attempt) -> None:
        message = "Compaction needs an HTTP engine that serves it, and this model is served over gRPC"
        raise Unsupported(message, code="unsupported_route", param="model", status=404)


async def use_history(api: Api, history: History) -> None:
    """For the routes below the API's too, or an engine would look up another key's response in its own store."""
    asked = await read_storing(api.request)
    if asked.previous_response_id:
        api.request = await history.follow_up(asked.previous_response_id, api.request)
    if isinstance(api, ResponsesApi):
        save = None if asked.store is False else partial(history.save, api.request)
        api.exchange.watcher = Recorder(asked.previous_response_id, save)


async def serve_stored(exchange: Exchange, response_id: str, history: History) -> None:
    if exchange.method == "DELETE":
        await history.delete(response_id)
        await exchange.respond_json(200, {"id": response_id, "object": "response.deleted", "deleted": True})
    elif "true" in parse_qs(exchange.query).get("stream", ()):
        raise InvalidRequest("A stored response cannot be streamed", code="unsupported_parameter", param="stream")
    else:
        await exchange.respond(200, await history.response(response_id), [JSON_HEADER])


@contextmanager
def _naming_own_fields() -> Iterator[None]:
    """An error about the chat names the field that it was made from."""
    try:
        yield
    except CorralError as error:
        error.param = _OWN_PARAMS.get(re.split(r"[.\[]", error.param or "")[0], error.param)
        raise
