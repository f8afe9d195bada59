"""What handlers read from a request. Bodies are decoded strictly, and documented from the same types."""

import uuid
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from litestar import Request, _parsers
from litestar.openapi.spec import OpenAPIMediaType, Operation, RequestBody
from litestar.params import QueryParameter

from corral.domain.decoding import decode, suggestion
from corral.domain.errors import InvalidRequest

T = TypeVar("T")
AnyRequest = Request[Any, Any, Any]


async def body_as(request: AnyRequest, shape: type[T]) -> T:
    return decode(await request.body(), shape)


def takes(
    shape: type, *, required: bool = True, media_types: tuple[str, ...] = ("application/json",)
) -> type[Operation]:
    """An `operation_class` that documents the handler's body."""
    (root,), definitions = msgspec.json.schema_components([shape], ref_template="{name}")
    content = dict.fromkeys(media_types, OpenAPIMediaType(schema=_inlined(root, definitions)))

    @dataclass
    class WithBody(Operation):
        def __post_init__(self) -> None:
            self.request_body = RequestBody(content, required=required)

    return WithBody


def query_names(request: AnyRequest) -> dict[str, str]:
    """The handler's query parameters: from the name of its argument to the name in the URL."""
    return {
        argument: parameter.kwarg_definition.name or argument
        for argument, parameter in request.route_handler.parsed_fn_signature.parameters.items()
        if isinstance(parameter.kwarg_definition, QueryParameter)
    }


async def refuse_unknown_query(request: AnyRequest) -> None:
    """A misspelt filter or option must not pass for an absent one."""
    known = query_names(request).values()
    for name in request.query_params.keys() - known:
        message = f"Unknown query parameter {name[:100]!r}. {suggestion(name, known)}"
        raise InvalidRequest(message, code="unknown_field", param=name[:100])


def forget_parsed_inputs() -> None:
    """Litestar keeps the last 1,024 forms, queries and cookies that it parsed, whatever their size."""
    for parse in vars(_parsers).values():
        if hasattr(parse, "cache_clear"):
            parse.cache_clear()


def actor(request: AnyRequest) -> str:
    return str(request.state.caller.name)


def checked_id(text: str, kind: str) -> str:
    try:
        return str(uuid.UUID(text))
    except ValueError:
        raise InvalidRequest(f"{text[:100]!r} is not a {kind} id, which is a UUID", param=f"{kind}_id") from None


def _inlined(schema: Any, definitions: dict[str, Any]) -> Any:
    match schema:
        case {"$ref": name}:
            return _inlined(definitions[name], definitions)
        case dict():
            return {key: _inlined(value, definitions) for key, value in schema.items()}
        case list():
            return [_inlined(item, definitions) for item in schema]
    return schema
