"""The Litestar application."""

import logging
from functools import partial
from http import HTTPStatus
from importlib.metadata import version
from typing import Any

from litestar import Litestar, Response, Router
from litestar.di import Provide
from litestar.exceptions import HTTPException, NotFoundException, ValidationException
from litestar.openapi import OpenAPIConfig
from litestar.openapi.plugins import JsonRenderPlugin
from litestar.openapi.spec import Components, SecurityScheme, Server

from corral.admin import (
    deployments,
    engines,
    events,
    fleets,
    health,
    jobs,
    keys,
    models,
    notifications,
    requests,
    routers,
    routes,
    secret_key,
    usage,
    workers,
    workflows,
)
from corral.admin.inputs import AnyRequest, query_names, refuse_unknown_query
from corral.admin.openapi import OtherRoutes, complete
from corral.domain.access import Access
from corral.domain.errors import CorralError, InvalidRequest, NotFound
from corral.engines.http import HttpPool
from corral.fleet.service import Fleet

log = logging.getLogger(__name__)

_MAX_BODY_BYTES = 1 << 20
_API = (
    *(workers, deployments, fleets, jobs, workflows, models, routes, routers, events, notifications),
    *(keys, usage, requests, engines, secret_key),
)


def create_admin(
    fleet: Fleet,
    access: Access,
    http: HttpPool,
    root_path: str,
    *,
    health_only: bool,
    other_routes: OtherRoutes | None = None,
) -> Litestar:
    api = () if health_only else _API
    return Litestar(
        route_handlers=[module.routes for module in (*api, health)],
        dependencies={
            "fleet": Provide(lambda: fleet, sync_to_thread=False),
            "access": Provide(lambda: access, sync_to_thread=False),
            "http": Provide(lambda: http, sync_to_thread=False),
        },
        before_request=refuse_unknown_query,
        after_request=partial(_prefix_locations, root_path) if root_path else None,
        exception_handlers={Exception: _error_response},
        request_max_body_size=_MAX_BODY_BYTES,
        logging_config=None,
        openapi_config=OpenAPIConfig(
            title="Corral",
            version=version("corral"),
            servers=[Server(url=root_path or "/")],
            use_handler_docstrings=True,
            components=Components(security_schemes={"key": SecurityScheme(type="http", scheme="bearer")}),
            security=[{"key": []}, {}],
            openapi_router=Router("/schema", route_handlers=[], include_in_schema=False, before_request=_only_json),
            render_plugins=[_SchemaRenderer(other_routes)],
        ),
    )


async def _prefix_locations(root_path: str, response: Response[Any]) -> Response[Any]:
    """Handlers give Corral's own paths, and a client needs the proxy's."""
    if location := response.headers.get("Location"):
        response.headers["Location"] = root_path + location
    if location := getattr(response.content, "location", None):
        response.content.location = root_path + location
    return response


async def _only_json(request: AnyRequest) -> None:
    # Litestar would answer any other path here with a page of HTML.
    if request.url.path not in ("/schema", "/schema/openapi.json"):
        raise NotFoundException


class _SchemaRenderer(JsonRenderPlugin):
    def __init__(self, other_routes: OtherRoutes | None) -> None:
        super().__init__()
        self._other_routes = other_routes

    def render(self, request: AnyRequest, openapi_schema: dict[str, Any]) -> bytes:
        return super().render(request, complete(openapi_schema, self._other_routes))


def _error_response(request: AnyRequest, exception: Exception) -> Response[Any]:
    error = as_corral_error(request, exception)
    headers = exception.headers if isinstance(exception, HTTPException) else None
    return Response(error.body(), status_code=error.status, headers=headers, media_type="application/json")


def as_corral_error(request: AnyRequest, exception: Exception) -> CorralError:
    match exception:
        case CorralError():
            return exception
        case ValidationException(extra=[{"key": str(name), "message": str(problem)}, *_]):
            name = query_names(request).get(name, name)
            return InvalidRequest(f"Bad {name}: {problem}", code="invalid_value", param=name)
        case HTTPException(status_code=404):
            return NotFound(f"No such route: {request.url.path}. /schema lists them", code="unknown_url")
        case HTTPException(status_code=status) if status < 500:
            return InvalidRequest(exception.detail, code=HTTPStatus(status).name.lower(), status=status)
    log.error("%s failed", request.url.path, exc_info=exception)
    return CorralError("Internal error; the server's log has the details")
