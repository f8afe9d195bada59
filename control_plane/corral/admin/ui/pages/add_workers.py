"""Adding a worker, or a set of them."""

import re

from msgspec.structs import replace

from corral.admin.ui.context import Page, PageContext, Redirect
from corral.admin.ui.forms import Form
from corral.admin.ui.routes import action, page
from corral.domain.address import parse_address
from corral.domain.errors import InvalidRequest
from corral.domain.specs import ROLES, WorkerRequest
from corral.fleet import commands
from corral.fleetfile import url_sets

# They are added in one transaction, which blocks every other write.
_MAX_URLS = 1000
# A pasted list may be separated by spaces, commas, quotes or YAML's dashes. Nothing inside braces separates.
_URL_SET = re.compile(r"""(?:\{[^{}]*\}|[^\s,;"'])+""")


@page("/workers/add", "change")
async def add_form(ctx: PageContext) -> Page:
    return _page(Form.of(url=ctx.query.get("url")))


@action("/workers/add")
async def add(ctx: PageContext, form: Form) -> Page | Redirect:
    fields = form.filled("worker_type", "pool", "bootstrap_port", "api_key") | {"labels": form.labels()}
    fields |= form.whole_numbers("capacity")
    shared = form.convert({"url": "http://example"}, fields, WorkerRequest)
    with form.capture():
        shared.spec()
    with form.capture("url"):
        urls = _read_urls(form["url"])
    if form.is_valid:
        with form.capture("url"):
            job = await ctx.fleet.run(commands.add_all, [replace(shared, url=url) for url in urls], ctx.caller.name)
            return Redirect(f"/ui/jobs/{job.id}")
    return _page(form)


def _read_urls(text: str) -> list[str]:
    urls: list[str] = []
    try:
        for url_set in _URL_SET.findall(text):
            urls += url_sets.expand(url_set, _MAX_URLS - len(urls)) if url_set not in ("-", "[", "]") else []
    except url_sets.TooManyUrls:
        raise InvalidRequest(f"That is more than {_MAX_URLS:,} workers. Use a fleet file instead") from None
    if not urls:
        raise InvalidRequest("Give the engine's URL, such as http://gpu1:8000")
    seen = set()
    for url in urls:
        if (identity := parse_address(url).identity) in seen:
            raise InvalidRequest(f"{url} is listed twice")
        seen.add(identity)
    return urls


def _page(form: Form) -> Page:
    return Page("add.html", {"form": form, "roles": ROLES}, form.status, live="/ui/workers/add")
