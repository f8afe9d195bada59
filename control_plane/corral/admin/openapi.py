"""What Litestar cannot know for the OpenAPI document: Corral's one error shape, and the routes served ahead of it."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

#: Gives paths, and the schemas that they refer to.
OtherRoutes = Callable[[], tuple[dict[str, Any], dict[str, Any]]]

_TEXT = {"type": "string"}
_ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {
            "type": "object",
            "required": ["message", "type", "code", "param"],
            "properties": {
                "message": _TEXT,
                "type": _TEXT,
                "code": _TEXT,
                "param": {"type": ["string", "null"]},
            },
        }
    },
}
_RESPONSE = {
    "description": "An error that names its cause",
    "content": {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}},
}


def complete(generated: dict[str, Any], other_routes: OtherRoutes | None) -> dict[str, Any]:
    document, (paths, schemas) = deepcopy((generated, other_routes() if other_routes else ({}, {})))
    document["paths"] |= paths
    document["components"]["schemas"] |= {**schemas, "Error": _ERROR}
    for path in document["paths"].values():
        for operation in path.values():
            # Litestar describes its own errors, which Corral never sends.
            operation["responses"].pop("400", None)
            operation["responses"].setdefault("default", _RESPONSE)
    return document
