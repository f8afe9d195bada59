"""Signing in with a key, and signing out."""

import re
from urllib.parse import unquote

from corral.admin.ui.context import Page, PageContext, Redirect, new_token
from corral.admin.ui.forms import Form
from corral.admin.ui.routes import action, page
from corral.domain.access import unauthorized
from corral.store import sessions


@page("/sign-in", "nothing")
async def show(ctx: PageContext) -> Page | Redirect:
    await ctx.identify()  # open pages read the current menu from here
    return _page(Form()) if ctx.site.access.admin_needs_key else Redirect("/ui")


@action("/sign-in", "nothing")
async def sign_in(ctx: PageContext, form: Form) -> Page | Redirect:
    secret = form["key"].strip()
    with form.capture("key"):
        await ctx.fleet.feed.current()  # the key may have just been created
        caller = ctx.site.access.identify(secret)
        if caller is None:
            raise unauthorized("That key is not valid." if secret else "Paste an admin or viewer key.")
        caller.require("view")
        token = new_token()
        await ctx.fleet.database.write(sessions.start, token, secret, caller.name)
        # Or this browser's other windows would go on showing live pages as the earlier user.
        await ctx.fleet.database.write(sessions.end, ctx.token)
        ctx.token = token
        return Redirect(form["next"] if _is_ui_path(form["next"]) else "/ui")
    return _page(form)


@action("/sign-out", "nothing")
async def sign_out(ctx: PageContext, _form: Form) -> Redirect:
    await ctx.fleet.database.write(sessions.end, ctx.token)
    ctx.token = new_token()
    return Redirect("/ui/sign-in")


def _is_ui_path(target: str) -> bool:
    climbs = ".." in re.split(r"[/\\#]", unquote(target.partition("?")[0]))
    return target.startswith("/ui/") and target.isascii() and target.isprintable() and not climbs


def _page(form: Form) -> Page:
    return Page("sign_in.html", {"form": form}, form.status, live="")
