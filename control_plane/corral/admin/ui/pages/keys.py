"""Creating and revoking keys."""

from contextlib import suppress

import msgspec

from corral.admin.ui import key_form
from corral.admin.ui.context import Page, PageContext, Redirect
from corral.admin.ui.forms import Form
from corral.admin.ui.routes import action, page
from corral.domain.keys import KEY_ROLES, KeyRequest, hash_secret
from corral.fleet import key_commands
from corral.fleet.key_commands import NewKey
from corral.store import quotas
from corral.store.calls import StoreUnavailable


@page("/keys", "change")
async def listing(ctx: PageContext) -> Page:
    await ctx.fleet.feed.current()
    return await _page(ctx, _empty_form(), None)


@action("/keys")
async def create(ctx: PageContext, form: Form) -> Page:
    form.require("name", "Name the key after its holder, such as billing-app.")
    fields = form.filled("name", "role", "expires_in_secs") | {
        "models": form.names("models", known=ctx.fleet.feed.snapshot.models)
    }
    fields |= msgspec.to_builtins(key_form.read(form))
    request = form.convert({"name": "key", "role": "inference"}, fields, KeyRequest, limits=key_form.first_limit(form))
    if form.is_valid:
        with form.capture():
            created = await ctx.fleet.run(key_commands.create, request, ctx.caller.name)
            return await _page(ctx, _empty_form(), created)
    return await _page(ctx, form, None)


@action("/keys/{id:str}/revoke")
async def revoke(ctx: PageContext, _form: Form) -> Redirect:
    key = await ctx.fleet.run(key_commands.revoke, ctx.id_of("key"), ctx.site.access, ctx.caller.name)
    return Redirect("/ui/keys", f"The key {key.name} was revoked.")


def _empty_form() -> Form:
    return Form.of(role="inference", priority="standard")


async def _page(ctx: PageContext, form: Form, created: NewKey | None) -> Page:
    access = ctx.site.access
    keys, remaining = sorted(ctx.fleet.feed.snapshot.keys.values(), key=lambda key: -key.created_at), {}
    with suppress(StoreUnavailable):  # a new key's secret must be shown all the same
        remaining = await ctx.fleet.database.read(quotas.remaining, keys)
    values = {
        **key_form.TEMPLATE_VALUES,
        "keys": keys,
        "remaining": remaining,
        "access": access,
        "own_hash": ctx.caller.role and ctx.secret and hash_secret(ctx.secret),
        "form": form,
        "roles": KEY_ROLES,
        "created": created,
        "warning": created and key_commands.creation_warning(created.key, access),
    }
    return Page("keys.html", values, form.status, live="/ui/keys")
