"""Chatting with a model. The request goes to a router over HTTP, with the caller's own key, like any client's."""

import io
import itertools
from collections.abc import AsyncIterator, Sequence
from typing import Any

import aiohttp
from litestar import Response

from corral.admin.ui import live
from corral.admin.ui.context import Page, PageContext, RouterVerifier
from corral.admin.ui.forms import Form
from corral.admin.ui.routes import action, page
from corral.domain.errors import Unavailable
from corral.domain.images import ImageSettings
from corral.domain.specs import check_api_key
from corral.store import routers

_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=3)
_NOT_SENT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ServerFingerprintMismatch)
# A router's default --max-payload-size. The page's script enforces it.
_MAX_REQUEST_BYTES = 64 << 20


@page("/playground", "change")
async def show(ctx: PageContext) -> Page:
    snapshot = await ctx.fleet.with_circuits()
    served = (model.id for model in snapshot.models.values() if model.workers or model.deployments)
    names = [*served, *snapshot.routes]
    is_ready = {name: not snapshot.unready_reason(name) for name in names}
    chosen = ctx.query.get("model") or max(is_ready, key=is_ready.__getitem__, default=None)
    values = {
        "models": is_ready,
        "asks_for_key": ctx.caller.role is None and ctx.site.access.inference_needs_key,
        "image_limits": ImageSettings(),
        "max_request_bytes": _MAX_REQUEST_BYTES,
        "form": Form.of(model=chosen, max_tokens=256),
    }
    return Page("playground.html", values)


@action("/playground/chat", request_max_body_size=_MAX_REQUEST_BYTES + (1 << 20))
async def chat(ctx: PageContext, form: Form) -> Response[Any]:
    secret = form["api_key"].strip() or ctx.secret
    check_api_key(secret, "The key")
    headers = {"content-type": "application/json"} | ({"authorization": f"Bearer {secret}"} if secret else {})
    body = form["request"].encode(errors="replace")
    return live.event_stream(_relay(ctx, await _router_urls(ctx), body, headers))


async def _router_urls(ctx: PageContext) -> list[str]:
    if ctx.site.router_url:
        return [ctx.site.router_url]
    scheme = "https" if ctx.site.router_verifiers else "http"
    urls = [
        f"{scheme}://{lease.address}" for lease in await ctx.fleet.database.read(routers.leases) if not lease.silent
    ]
    if not urls:
        raise Unavailable("No router is running")
    return urls


async def _relay(ctx: PageContext, urls: list[str], body: bytes, headers: dict[str, str]) -> AsyncIterator[bytes]:
    """An event that names the router and the worker, then the router's own events."""
    verifiers: Sequence[RouterVerifier | bool] = ctx.site.router_verifiers() if ctx.site.router_verifiers else [True]
    async with aiohttp.ClientSession(timeout=_TIMEOUT) as session:
        for url, verifier in itertools.product(urls, verifiers):
            try:
                data = io.BytesIO(body)  # sent in chunks, since images make it large
                async with session.post(
                    f"{url}/v1/chat/completions", data=data, headers=headers, ssl=verifier
                ) as response:
                    yield live.event(router=url, worker=_worker(ctx, response.headers.get("x-smg-routed-worker-id")))
                    if response.content_type != "text/event-stream":
                        yield live.event(status=response.status, body=await response.text(errors="replace"))
                        return
                    async for chunk in response.content.iter_any():
                        yield chunk
                return
            except aiohttp.ClientError as error:
                failure = f"The router at {url} failed: {error}"
                if not isinstance(error, _NOT_SENT):
                    break
        yield live.event(error={"message": failure})


def _worker(ctx: PageContext, url: str | None) -> dict[str, str] | None:
    workers = ctx.fleet.feed.snapshot.workers.values()
    return next(({"id": w.id, "url": w.spec.url} for w in workers if w.endpoint.address.url == url), None)
