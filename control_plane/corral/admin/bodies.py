"""Request bodies: decoded by the domain's strict decoder, and described in OpenAPI from the same types."""

import uuid
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from litestar import Request
from litestar.openapi.spec import OpenAPIMediaType, Operation, RequestBody

from corral.domain.decoding import decode
from corral.domain.errors import InvalidRequest

T = TypeVar("T")
AnyRequest = Request[Any, Any, Any]


async def body_as(request: AnyRequest, shape: type[T]) -> T:
    return decode(await request.body(), shape)


def takes(shape: type, *, required: bool = True) -> type[Operation]:
    """An `operation_class` that documents the handler's body."""
    (root,), definitions = msgspec.json.schema_components([shape], ref_template="{name}")
    content = {"application/json": OpenAPIMediaType(schema=_inlined(root, definitions))}

    @dataclass
    class WithBody(Operation):
        def __post_init__(self) -> None:
            self.request_body = RequestBody(content, required=required)

    return WithBody


def actor(request: AnyRequest) -> str:
    return str(request.state.actor)


def checked_id(text: str, kind: str) -> str:
    try:
        return str(uuid.UUID(text))
    except ValueError:
        raise InvalidRequest(
            f"{text[:100]!r} is not a {kind} id, which is a UUID", param=f"{kind}_id"
        ) from None


def _inlined(schema: Any, definitions: dict[str, Any]) -> Any:
    match schema:
        case {"$ref": name}:
            return _inlined(definitions[name], definitions)
        case dict():
            return {key: _inlined(value, definitions) for key, value in schema.items()}
        case list():
            return [_inlined(item, definitions) for item in schema]
    return schema
