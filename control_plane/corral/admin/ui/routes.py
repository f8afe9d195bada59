"""Making routes of views. Each passes through here, so none can miss the access check or the CSRF check."""

from collections.abc import Awaitable, Callable
from typing import Any

from litestar import Response, get, post
from litestar.handlers import HTTPRouteHandler

from corral.admin.inputs import AnyRequest
from corral.admin.ui import live, responses
from corral.admin.ui.forms import Form
from corral.admin.ui.visit import Page, Redirect, Visit
from corral.domain.access import Need

Answer = Page | Redirect | Response[Any]
Action = Callable[[Visit, Form], Awaitable[Answer]]


def page(path: str, need: Need = "view") -> Callable[[live.View], HTTPRouteHandler]:
    """A page. Asked for as an event stream, it is sent again whenever it changes."""

    def route(view: live.View) -> HTTPRouteHandler:
        async def handle(request: AnyRequest) -> Response[Any]:
            visit = request.state.visit = Visit(request)
            await visit.admit(need)
            if live.is_wanted(request):
                return live.stream(visit, need, view)
            return await responses.respond(visit, await view(visit))

        return get(path)(handle)

    return route


def action(path: str, need: Need = "change", **options: Any) -> Callable[[Action], HTTPRouteHandler]:
    """What a form is posted to."""

    def route(act: Action) -> HTTPRouteHandler:
        async def handle(request: AnyRequest) -> Response[Any]:
            visit = request.state.visit = Visit(request)
            await visit.admit(need)
            form = await Form.read(request)
            visit.check_csrf(form["csrf"])
            answer = await act(visit, form)
            return answer if isinstance(answer, Response) else await responses.respond(visit, answer)

        return post(path, status_code=200, **options)(handle)

    return route
