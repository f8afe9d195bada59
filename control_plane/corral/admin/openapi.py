"""Corral's one error shape, in the OpenAPI document."""

from typing import Any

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


def describe_errors(document: dict[str, Any]) -> dict[str, Any]:
    """Replace Litestar's description of its own errors, which Corral never sends."""
    document["components"]["schemas"]["Error"] = _ERROR
    for path in document["paths"].values():
        for operation in path.values():
            operation["responses"].pop("400", None)
            operation["responses"]["default"] = _RESPONSE
    return document
