"""Removing a deployment."""

from corral.admin.ui.context import Page, PageContext, Redirect
from corral.admin.ui.deployment_page import name_in, require_as_shown, version_of
from corral.admin.ui.forms import Form
from corral.admin.ui.routes import action, page
from corral.domain import harm
from corral.domain.jobs import Job
from corral.fleet import deployment_commands
from corral.store import deployments
from corral.store.database import Transaction


@page("/deployments/{name:str}/remove", "change")
async def show(ctx: PageContext) -> Page:
    return await _page(ctx, None)


@action("/deployments/{name:str}/remove")
async def remove(ctx: PageContext, form: Form) -> Page | Redirect:
    name = name_in(ctx)

    def remove_as_shown(tx: Transaction) -> Job:
        require_as_shown(tx, name, form)
        return deployment_commands.remove(tx, name, ctx.caller.name, force=bool(form["force"]))

    form.confirm(harm.deployment_warning(await ctx.fleet.with_circuits(), name, None))
    if form.is_valid:
        with form.capture():
            return Redirect(f"/ui/jobs/{(await ctx.fleet.run(remove_as_shown)).id}")
    return await _page(ctx, form)


async def _page(ctx: PageContext, form: Form | None) -> Page:
    deployment = await ctx.fleet.database.read(deployments.require, name_in(ctx))
    form = form or Form.of(seen=version_of(deployment))
    warning = harm.deployment_warning(await ctx.fleet.with_circuits(), deployment.name, None)
    values = {"deployment": deployment, "warning": warning, "form": form}
    return Page("deployment_removal.html", values, form.status, live=ctx.path)
