"""The inference routes, as parts of an OpenAPI document. The bodies come from the types that decode them."""

from functools import cache
from typing import Any, NamedTuple

import msgspec

from corral.gateway.apis import APIS, error_format
from corral.gateway.apis.chat import ChatRequest
from corral.gateway.apis.completions import CompletionRequest
from corral.gateway.apis.embeddings import EmbeddingRequest
from corral.gateway.apis.generate import GenerateRequest
from corral.gateway.apis.messages.request import MessagesRequest
from corral.gateway.apis.responses.request import ResponsesRequest
from corral.gateway.apis.tokenize import DetokenizeRequest, TokenizeRequest
from corral.gateway.exchange import OPENAI_ERRORS
from corral.gateway.model_list import MODELS_PATH

Json = dict[str, Any]


class _Route(NamedTuple):
    summary: str
    body: type | None = None
    #: Fields that the route needs, and that its body's type leaves optional.
    required: tuple[str, ...] = ()


_PASSED_THROUGH = _Route("Passed through to an HTTP worker, in its engine's format")
_ROUTES = {
    "/v1/chat/completions": _Route("OpenAI's Chat Completions API", ChatRequest),
    "/v1/completions": _Route("OpenAI's Completions API", CompletionRequest),
    "/v1/responses": _Route("OpenAI's Responses API", ResponsesRequest),
    "/v1/messages": _Route("Anthropic's Messages API", MessagesRequest, ("max_tokens",)),
    "/v1/messages/count_tokens": _Route("Count the tokens of a Messages request", MessagesRequest),
    "/v1/embeddings": _Route("OpenAI's Embeddings API", EmbeddingRequest),
    "/generate": _Route("SGLang's native API", GenerateRequest),
    "/v1/tokenize": _Route("Turn text into token ids", TokenizeRequest),
    "/v1/detokenize": _Route("Turn token ids into text", DetokenizeRequest),
}
_BODY_NOTE = "These are the fields and limits where the router reads the body. An engine may take others over HTTP."
_TEXT, _OBJECT = {"type": "string"}, {"type": "object"}
_ANTHROPIC_ERROR = {
    "type": "object",
    "required": ["type", "error"],
    "properties": {
        "type": {"const": "error"},
        "error": {"type": "object", "required": ["type", "message"], "properties": {"type": _TEXT, "message": _TEXT}},
    },
}
_MODEL = {
    "type": "object",
    "required": ["id", "object", "created", "owned_by", "max_model_len"],
    "properties": {
        "id": _TEXT,
        "object": {"const": "model"},
        "created": {"type": "integer"},
        "owned_by": _TEXT,
        "max_model_len": {"type": ["integer", "null"]},
    },
}
_MODEL_LIST = {
    "type": "object",
    "required": ["object", "data"],
    "properties": {"object": {"const": "list"}, "data": {"type": "array", "items": _MODEL}},
}


@cache
def inference_routes() -> tuple[Json, Json]:
    """The paths, and the schemas that they refer to. The schemas' names have a prefix, to keep them apart."""
    types = [route.body for route in _ROUTES.values() if route.body]
    _, schemas = msgspec.json.schema_components(types, ref_template="#/components/schemas/Inference{name}")
    paths: Json = {path: {"post": _post(path, _ROUTES.get(path, _PASSED_THROUGH), schemas)} for path in APIS}
    paths[MODELS_PATH] = {"get": _operation("list_served_models", "The models that can be served now", _MODEL_LIST)}
    paths[f"{MODELS_PATH}/{{model}}"] = {"get": _operation("get_served_model", "One of them", _MODEL, "model")}
    paths["/v1/responses/{response_id}"] = {
        "get": _operation("get_response", "A stored response", _OBJECT, "response_id"),
        "delete": _operation("delete_response", "Delete a stored response", _OBJECT, "response_id"),
    }
    inlined = {body.__name__ for body in types}
    return paths, {f"Inference{name}": schema for name, schema in schemas.items() if name not in inlined}


def _post(path: str, route: _Route, schemas: Json) -> Json:
    own = schemas[route.body.__name__] if route.body else {}
    model = () if APIS[path].is_model_optional else ("model",)
    body = {
        "type": "object",
        "properties": {"model": _TEXT, **own.get("properties", {})},
        "required": sorted({*model, *own.get("required", ()), *route.required}),
    }
    operation = _operation("post" + path.replace("/", "_"), route.summary, _OBJECT)
    operation["requestBody"] = {"required": True, "description": _BODY_NOTE, **_json(body)}
    if "stream" in body["properties"] and APIS[path].keep_alive:
        operation["responses"]["200"]["content"]["text/event-stream"] = {"schema": _TEXT}
    if error_format(path) is not OPENAI_ERRORS:
        operation["responses"]["default"] = {"description": "An error in Anthropic's format", **_json(_ANTHROPIC_ERROR)}
    return operation


def _operation(name: str, summary: str, response: Json, *path_parameters: str) -> Json:
    return {
        "tags": ["inference"],
        "operationId": name,
        "summary": summary,
        "parameters": [{"name": one, "in": "path", "required": True, "schema": _TEXT} for one in path_parameters],
        "responses": {"200": {"description": "The response", **_json(response)}},
    }


def _json(schema: Json) -> Json:
    return {"content": {"application/json": {"schema": schema}}}
