"""Signing in with a key, and signing out."""

from corral.admin.ui.forms import Form
from corral.admin.ui.routes import action, page
from corral.admin.ui.visit import Page, Redirect, Visit, new_token
from corral.domain.access import unauthorized
from corral.store import sessions


@page("/sign-in", "nothing")
async def show(visit: Visit) -> Page | Redirect:
    return _page(Form()) if visit.site.access.admin_needs_key else Redirect("/ui")


@action("/sign-in", "nothing")
async def sign_in(visit: Visit, form: Form) -> Page | Redirect:
    secret = form["key"].strip()
    with form.catching("key"):
        await visit.fleet.feed.current()  # the key may be a moment old
        caller = visit.site.access.identify(secret)
        if caller is None:
            raise unauthorized("That key is not valid." if secret else "Paste an admin or viewer key.")
        caller.require("view")
        token = new_token()
        await visit.fleet.database.write(sessions.start, token, secret, caller.name)
        visit.token = token
        is_own = form["next"].startswith("/ui/") and form["next"].isascii() and form["next"].isprintable()
        return Redirect(form["next"] if is_own else "/ui")
    return _page(form)


@action("/sign-out", "nothing")
async def sign_out(visit: Visit, _form: Form) -> Redirect:
    await visit.fleet.database.write(sessions.end, visit.token)
    visit.token = new_token()
    return Redirect("/ui/sign-in")


def _page(form: Form) -> Page:
    return Page("sign_in.html", {"form": form}, form.status, live="")


ROUTES = [show, sign_in, sign_out]
