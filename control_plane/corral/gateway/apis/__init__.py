"""The inference APIs by path. A POST to any other plain path under /v1 is passed through to an HTTP worker."""

import re
from collections.abc import Mapping

from corral.gateway.apis.base import Api, EngineRoute, EngineTokenizerRoute
from corral.gateway.apis.chat import ChatApi
from corral.gateway.apis.completions import CompletionsApi
from corral.gateway.apis.embeddings import EmbeddingsApi
from corral.gateway.apis.generate import GenerateApi
from corral.gateway.apis.messages.api import CountTokensApi, MessagesApi
from corral.gateway.apis.responses.api import CompactApi, ResponsesApi
from corral.gateway.apis.tokenize import DetokenizeApi, TokenizeApi
from corral.gateway.exchange import OPENAI_ERRORS, ErrorFormat
from corral.gateway.model_list import MODELS_PATH, is_from_anthropic_client

APIS: dict[str, type[Api]] = {
    "/v1/chat/completions": ChatApi,
    "/v1/completions": CompletionsApi,
    "/v1/responses": ResponsesApi,
    "/v1/messages": MessagesApi,
    "/generate": GenerateApi,
    "/v1/messages/count_tokens": CountTokensApi,
    "/v1/embeddings": EmbeddingsApi,
    "/v1/tokenize": TokenizeApi,
    "/v1/detokenize": DetokenizeApi,
    "/v1/responses/compact": CompactApi,
    **dict.fromkeys(("/rerank", "/v2/rerank", "/score", "/pooling"), EngineRoute),
    "/tokenize": EngineTokenizerRoute,
}

_INPUT_TOKENS_PATH = "/v1/responses/input_tokens"
# Plain names only, so that no path can lead out of /v1.
_PLAIN_PATH = re.compile(r"/v1(?:/[\w-]+)+", re.ASCII)
# These manage an engine, which an inference key must not.
_MANAGEMENT = re.compile(r"lora|/models\b|/tokenizers\b")


def find_api(method: str, path: str) -> type[Api] | None:
    if path in APIS:
        return APIS[path]
    if method == "POST" and path == _INPUT_TOKENS_PATH:
        return EngineTokenizerRoute
    return Api if method == "POST" and _PLAIN_PATH.fullmatch(path) and not _MANAGEMENT.search(path) else None


def error_format(path: str, headers: Mapping[str, str] | None = None) -> ErrorFormat:
    """A path below an API's has that API's format."""
    if path.startswith(MODELS_PATH) and is_from_anthropic_client(headers or {}):
        return MessagesApi.error_format
    return next((api.error_format for prefix, api in APIS.items() if path.startswith(prefix)), OPENAI_ERRORS)
