"""Editing the fleet file, seeing what it would change, and applying it."""

import asyncio
import hashlib
import os

import msgspec

from corral.admin.fleets import exported
from corral.admin.ui.context import KEEPALIVE_URL, Page, PageContext, Redirect
from corral.admin.ui.forms import Form
from corral.admin.ui.routes import action, page
from corral.domain.declarations import check_slug
from corral.domain.sources import file_source
from corral.fleet import applying
from corral.fleet.applying import Application
from corral.fleetfile import export, reading, tree
from corral.fleetfile.diff import Diff
from corral.fleetfile.ownership import Options


@page("/fleet")
async def show(ctx: PageContext) -> Page:
    document, _ = await exported(ctx.fleet)
    text = await asyncio.to_thread(export.to_yaml, document) if any(document.values()) else ""
    return _page(Form.of(text=text), None)


# Room for the largest file, both as an upload and as text.
@action("/fleet", request_max_body_size=3 * tree.MAX_BYTES)
async def review(ctx: PageContext, form: Form) -> Page | Redirect:
    """Show the diff. Apply it only if it is still the one that the operator reviewed."""
    fleet, diff = ctx.fleet, None
    if "file" in form.files:
        with form.capture("file"):
            form.values["text"] = [tree.decode_text(form.files["file"])]
    if owner := form["owner"].strip():
        with form.capture("owner", name="owner"):
            check_slug(owner)
    if not form.is_valid:
        return _page(form, None)
    with form.capture("text", file="text", text="text", prune="text"):
        desired = await asyncio.to_thread(reading.read_file, form["text"].encode(errors="replace"))
        options = Options(file_source(owner), os.environ, bool(form["prune"]), bool(form["adopt"]))
        application = Application(desired, options, bool(form["allow_outage"]), fleet.hooks_dir)
        diff, _ = await fleet.database.read(applying.preview, await fleet.with_circuits(), application)
        if form["apply"] == _fingerprint(diff):
            _, job = await fleet.apply(application, ctx.caller.name)
            return Redirect(f"/ui/jobs/{job.id}") if job else Redirect("/ui/fleet", "There was nothing to change.")
        if form["apply"]:
            form.problem = "Nothing was applied: the file or the fleet has changed. Review the new difference."
    return _page(form, diff)


def _fingerprint(diff: Diff) -> str:
    changes = [diff.added, diff.changed, diff.removed, diff.models, diff.workflows, diff.notifications]
    return hashlib.sha256(msgspec.json.encode(changes, order="sorted")).hexdigest()


def _page(form: Form, diff: Diff | None) -> Page:
    # No live content, since an update would overwrite the operator's edits.
    values = {"form": form, "diff": diff, "fingerprint": diff and _fingerprint(diff)}
    return Page("fleet.html", values, form.status, live=KEEPALIVE_URL)
