"""Making and revoking keys."""

from corral.admin.ui.forms import Form
from corral.admin.ui.routes import action, page
from corral.admin.ui.visit import Page, Redirect, Visit
from corral.domain.keys import KEY_ROLES, KeyRequest
from corral.fleet import key_commands
from corral.fleet.key_commands import NewKey


@page("/keys", "change")
async def listing(visit: Visit) -> Page:
    await visit.fleet.feed.current()
    return _page(visit, Form.of(role="inference"), None)


@action("/keys")
async def create(visit: Visit, form: Form) -> Page:
    form.require("name", "Name the key after its holder, such as billing-app.")
    fields = form.filled("name", "role", "expires_in_secs") | {"models": form.lines("models")}
    request = form.convert({"name": "key", "role": "inference"}, fields, KeyRequest)
    if form.is_sound:
        with form.catching():
            made = await visit.fleet.run(key_commands.create, request, visit.caller.name)
            return _page(visit, Form.of(role="inference"), made)
    return _page(visit, form, None)


@action("/keys/{id:str}/revoke")
async def revoke(visit: Visit, _form: Form) -> Redirect:
    key = await visit.fleet.run(key_commands.revoke, visit.id_of("key"), visit.site.access, visit.caller.name)
    return Redirect("/ui/keys", f"The key {key.name} was revoked.")


def _page(visit: Visit, form: Form, made: NewKey | None) -> Page:
    access = visit.site.access
    context = {
        "keys": sorted(visit.fleet.feed.snapshot.keys.values(), key=lambda key: -key.created_at),
        "access": access,
        "form": form,
        "roles": KEY_ROLES,
        "made": made,
        "warning": made and key_commands.creation_warning(made.key, access),
    }
    return Page("keys.html", context, form.status, live="/ui/keys")


ROUTES = [listing, create, revoke]
