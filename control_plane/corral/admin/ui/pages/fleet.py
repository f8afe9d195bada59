"""Editing the fleet file, seeing what it would change, and applying it."""

import asyncio
import os
import re

from corral.admin.fleets import exported
from corral.admin.ui.context import KEEPALIVE_URL, Page, PageContext, Redirect
from corral.admin.ui.forms import Form
from corral.admin.ui.routes import action, page
from corral.domain import sources
from corral.domain.applies import Apply
from corral.domain.declarations import check_slug
from corral.domain.errors import InvalidRequest, NotFound
from corral.fleet import applying
from corral.fleetfile import export, reading, tree
from corral.fleetfile.diff import Diff
from corral.fleetfile.ownership import Options
from corral.store import applies

_HISTORY_ROWS = 10


@page("/fleet")
async def show(ctx: PageContext) -> Page:
    document, version = await exported(ctx.fleet)
    text = await asyncio.to_thread(export.to_yaml, document) if any(document.values()) else ""
    return await _page(ctx, Form.of(text=text, seen=version), None)


@page("/fleet/history/{number:str}")
async def show_earlier(ctx: PageContext) -> Page:
    """The editor, with the files of an earlier apply."""
    if not re.fullmatch("[0-9]{1,9}", number := ctx.request.path_params["number"]):
        raise NotFound("There is no such apply")
    earlier, content = await ctx.fleet.database.read(applies.require, int(number))
    form = Form.of(text="\n---\n".join(file.text for file in content.files), owner=sources.owner_of(earlier.source))
    return await _page(ctx, form, None, earlier=earlier)


# Room for the largest file, both as an upload and as text.
@action("/fleet", request_max_body_size=3 * tree.MAX_BYTES)
async def review(ctx: PageContext, form: Form) -> Page | Redirect:
    """Show the diff. Apply it only if it is still the one that the operator reviewed."""
    fleet, diff = ctx.fleet, None
    if "file" in form.files:
        with form.capture("file"):
            form.values["text"] = [_read_upload(form.files["file"])]
    if owner := form["owner"].strip():
        with form.capture("owner", name="owner"):
            check_slug(owner)
    if not form.is_valid:
        return await _page(ctx, form, None)
    with form.capture("text", file="text", text="text", prune="text", owner="text", adopt="text"):
        desired = await asyncio.to_thread(reading.read_file, form["text"].encode(errors="replace"))
        options = Options(sources.file_source(owner), os.environ, bool(form["prune"]), bool(form["adopt"]))
        reviewed = form["apply"] if form["outage_reviewed"] == form["allow_outage"] else form["apply"] and "outdated"
        application = fleet.application(desired, options, allow_outage=bool(form["allow_outage"]), reviewed=reviewed)
        if reviewed:
            with form.capture():
                _, job = await fleet.apply(application, ctx.caller.name)
                return Redirect(f"/ui/jobs/{job.id}") if job else Redirect("/ui/fleet", "There was nothing to change.")
        diff, _ = await fleet.database.read(applying.preview, await fleet.with_circuits(), application)
    if form.errors:
        form.problem = None  # the apply has met the same error
    return await _page(ctx, form, diff)


def _read_upload(data: bytes) -> str:
    if not (text := tree.decode_text(data)).strip():
        raise InvalidRequest("That file is empty. Your text was kept")
    return text


async def _page(ctx: PageContext, form: Form, diff: Diff | None, earlier: Apply | None = None) -> Page:
    history, _ = await ctx.fleet.database.read(applies.page, source=None, limit=_HISTORY_ROWS)
    # No live content, since exporting a large fleet is slow.
    values = {"form": form, "diff": diff, "history": history, "earlier": earlier}
    return Page("fleet.html", values, form.status, live=KEEPALIVE_URL)
