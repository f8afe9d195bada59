"""Editing the fleet file, seeing what it would change, and applying it."""

import asyncio
import hashlib
import os

import msgspec

from corral.admin.fleets import exported
from corral.admin.ui.forms import Form
from corral.admin.ui.routes import action, page
from corral.admin.ui.visit import PULSE, Page, Redirect, Visit
from corral.domain.specs import FILE_SOURCE
from corral.fleet import applying
from corral.fleet.applying import Application
from corral.fleetfile import export, reading, tree
from corral.fleetfile.diff import Diff


@page("/fleet")
async def show(visit: Visit) -> Page:
    document = await exported(visit.fleet)
    text = await asyncio.to_thread(export.to_yaml, document) if any(document.values()) else ""
    return _page(Form.of(text=text), None)


# Room for the largest file, both as an upload and as text.
@action("/fleet", request_max_body_size=3 * tree.MAX_BYTES)
async def review(visit: Visit, form: Form) -> Page | Redirect:
    """Applies only the very difference that the operator has seen."""
    fleet, diff = visit.fleet, None
    if "file" in form.files:
        with form.catching("file"):
            form.values["text"] = [tree.decode_text(form.files["file"])]
    if not form.is_sound:
        return _page(form, None)
    with form.catching("text", file="text", text="text", prune="text"):
        desired = await asyncio.to_thread(reading.read_file, form["text"].encode(errors="replace"))
        application = Application(
            desired, FILE_SOURCE, os.environ, bool(form["prune"]), allow_outage=bool(form["allow_outage"])
        )
        diff = (await fleet.database.read(applying.preview, await fleet.feed.current(), application)).diff
        if form["apply"] == _fingerprint(diff):
            _, job = await fleet.apply(application, visit.caller.name)
            return Redirect(f"/ui/jobs/{job.id}") if job else Redirect("/ui/fleet", "There was nothing to change.")
        if form["apply"]:
            form.problem = "Nothing was applied: the file or the fleet has changed. This is the difference now."
    return _page(form, diff)


def _fingerprint(diff: Diff) -> str:
    return hashlib.sha256(
        msgspec.json.encode([diff.added, diff.changed, diff.removed, diff.models], order="sorted")
    ).hexdigest()


def _page(form: Form, diff: Diff | None) -> Page:
    # What is being edited is the operator's, so nothing on this page follows the fleet.
    context = {"form": form, "diff": diff, "fingerprint": diff and _fingerprint(diff)}
    return Page("fleet.html", context, form.status, live=PULSE)


ROUTES = [show, review]
