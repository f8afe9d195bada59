"""Decorators that turn views into routes. Every route is made here, so none can skip the access or CSRF check."""

from collections.abc import Awaitable, Callable
from typing import Any

from litestar import Response, get, post
from litestar.handlers import HTTPRouteHandler

from corral.admin.inputs import AnyRequest
from corral.admin.ui import live, responses
from corral.admin.ui.context import Page, PageContext, Redirect
from corral.admin.ui.forms import Form
from corral.domain.access import Need

Action = Callable[[PageContext, Form], Awaitable[Page | Redirect | Response[Any]]]
Download = Callable[[PageContext], Awaitable[Response[Any]]]


def page(path: str, need: Need = "view") -> Callable[[live.View], HTTPRouteHandler]:
    """A GET route. Requested as an event stream, it sends the page again whenever that changes."""

    def route(view: live.View) -> HTTPRouteHandler:
        async def handle(request: AnyRequest) -> Response[Any]:
            ctx = request.state.ctx = PageContext(request)
            await ctx.authorize(need)
            if live.is_requested(request):
                return live.event_stream(live.updates(ctx, need, view))
            return await responses.respond(ctx, await view(ctx))

        return get(path)(handle)

    return route


def download(path: str, need: Need = "view") -> Callable[[Download], HTTPRouteHandler]:
    """A GET route for a file."""

    def route(view: Download) -> HTTPRouteHandler:
        async def handle(request: AnyRequest) -> Response[Any]:
            ctx = request.state.ctx = PageContext(request)
            await ctx.authorize(need)
            response = await view(ctx)
            response.set_header("Cache-Control", "no-store")
            return response

        return get(path)(handle)

    return route


def action(path: str, need: Need = "change", **options: Any) -> Callable[[Action], HTTPRouteHandler]:
    """A POST route for a form."""

    def route(act: Action) -> HTTPRouteHandler:
        async def handle(request: AnyRequest) -> Response[Any]:
            ctx = request.state.ctx = PageContext(request)
            await ctx.authorize(need)
            form = await Form.read(request)
            ctx.check_csrf(form["csrf"])
            result = await act(ctx, form)
            return result if isinstance(result, Response) else await responses.respond(ctx, result)

        return post(path, status_code=200, **options)(handle)

    return route
