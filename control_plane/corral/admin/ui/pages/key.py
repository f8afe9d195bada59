"""One key: its priority, weight and limits."""

from corral.admin.ui import key_form
from corral.admin.ui.context import Page, PageContext, Redirect
from corral.admin.ui.forms import Form
from corral.admin.ui.routes import action, page
from corral.fleet import key_commands
from corral.store import quotas


@page("/keys/{id:str}", "change")
async def show(ctx: PageContext) -> Page:
    return await _page(ctx, None)


@action("/keys/{id:str}")
async def edit(ctx: PageContext, form: Form) -> Page | Redirect:
    key_id, patch = ctx.id_of("key"), key_form.read_edits(form)
    if form.is_valid:
        with form.capture():
            key = await ctx.fleet.run(key_commands.update, key_id, patch, ctx.caller.name)
            return Redirect(ctx.path, f"The key {key.name} was saved.")
    return await _page(ctx, form)


async def _page(ctx: PageContext, form: Form | None) -> Page:
    key = await ctx.fleet.database.read(key_commands.require, ctx.id_of("key"))
    form = form or key_form.of(key)
    values = {"key": key, "remaining": await ctx.fleet.database.read(quotas.remaining, [key]), "form": form}
    return Page("key.html", values | key_form.TEMPLATE_VALUES, form.status, live=ctx.path)
