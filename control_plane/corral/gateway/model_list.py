"""/v1/models. Anthropic's clients get Anthropic's fields beside OpenAI's, and pages."""

from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import parse_qsl

from corral.domain.errors import InvalidRequest
from corral.gateway.exchange import Exchange
from corral.routing.table import RoutingTable

MODELS_PATH = "/v1/models"
_MAX_PAGE = 1000


def is_from_anthropic_client(headers: Mapping[str, str]) -> bool:
    return "anthropic-version" in headers


async def serve_models(exchange: Exchange, table: RoutingTable) -> None:
    allowed, is_anthropic = exchange.context.caller.models, is_from_anthropic_client(exchange.headers)
    names = table.served_names(allowed)

    def card(name: str) -> dict[str, Any]:
        entries = filter(None, map(table.entries.get, table.models_behind(name, allowed) or [table.resolve(name)]))
        length = min(filter(None, (entry.context_length for entry in entries)), default=None)
        fields = {"id": name, "object": "model", "created": 0, "owned_by": "self_hosted", "max_model_len": length}
        return fields | _anthropic_fields(name, length) if is_anthropic else fields

    if exchange.path == MODELS_PATH:
        names, paging = _page(names, dict(parse_qsl(exchange.query))) if is_anthropic else (names, {})
        await exchange.respond_json(200, {"object": "list", "data": list(map(card, names)), **paging})
    elif (name := exchange.path.removeprefix(f"{MODELS_PATH}/")) in names:
        await exchange.respond_json(200, card(name))
    else:
        raise table.refuse_model(name, allowed)


def _anthropic_fields(name: str, context_length: int | None) -> dict[str, Any]:
    return {
        "type": "model",
        "display_name": name,
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "max_input_tokens": context_length,
        "max_tokens": context_length,
    }


def _page(names: list[str], query: Mapping[str, str]) -> tuple[list[str], dict[str, Any]]:
    limit = _limit(query["limit"]) if "limit" in query else len(names)
    start = _position(names, query, "after_id") + 1 if "after_id" in query else 0
    end = _position(names, query, "before_id") if "before_id" in query else len(names)
    between = names[start:end]
    page = between[-limit:] if "before_id" in query else between[:limit]
    first, last = (page[0], page[-1]) if page else (None, None)
    return page, {"has_more": len(between) > limit, "first_id": first, "last_id": last}


def _limit(given: str) -> int:
    if not (given.isdecimal() and len(given) < 10 and 1 <= int(given) <= _MAX_PAGE):
        raise InvalidRequest(f"limit must be a whole number from 1 to {_MAX_PAGE}", code="invalid_value", param="limit")
    return int(given)


def _position(names: Sequence[str], query: Mapping[str, str], param: str) -> int:
    if query[param] not in names:
        raise InvalidRequest(f"{param} is not the id of a listed model", code="invalid_value", param=param)
    return names.index(query[param])
