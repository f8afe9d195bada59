"""Tools whose schemas any chat template can write. Some fail on a list of types, or a default that is no string."""

import json
from typing import Any

_MAX_DEPTH = 16


def with_plain_schema(tool: dict[str, Any]) -> dict[str, Any]:
    function = tool["function"]
    return tool | {"function": function | {"parameters": _plain(function.get("parameters") or {"type": "object"}, 0)}}


def _plain(schema: Any, depth: int) -> dict[str, Any]:
    """The other keywords move to the description, so the model still reads them."""
    rest = dict(schema) if isinstance(schema, dict) else {}
    given = rest.pop("type") if isinstance(rest.get("type"), str) and rest["type"] != "null" else rest.get("type")
    kinds = [kind for kind in (given if isinstance(given, list) else [given]) if isinstance(kind, str)]
    kind = next((kind for kind in kinds if kind != "null"), None)
    plain: dict[str, Any] = {"type": kind} if kind else {}
    if kind == "object" and isinstance(rest.get("properties", {}), dict) and depth < _MAX_DEPTH:
        plain["properties"] = {name: _plain(one, depth + 1) for name, one in rest.pop("properties", {}).items()}
        plain["required"] = rest.pop("required", [])
    if "items" in rest and depth < _MAX_DEPTH:
        plain["items"] = _plain(rest.pop("items"), depth + 1)
    description = str(rest.pop("description", ""))
    return plain | {"description": f"{description} {json.dumps(rest, ensure_ascii=False) if rest else ''}".strip()}
