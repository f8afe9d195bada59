"""Editing a deployment's spec as YAML."""

from corral.admin.ui import deployment_form
from corral.admin.ui.context import Page, PageContext, Redirect
from corral.admin.ui.deployment_page import edited, name_in, path_of, require_as_shown, version_of
from corral.admin.ui.forms import Form
from corral.admin.ui.routes import action, page
from corral.domain import harm
from corral.domain.deployment_specs import DeploymentSpec, as_document
from corral.domain.errors import Conflict
from corral.fleet import deployment_commands
from corral.fleetfile import export
from corral.store import deployments
from corral.store.database import Transaction


@page("/deployments/{name:str}/edit", "change")
async def show(ctx: PageContext) -> Page:
    return await _page(ctx, None)


@action("/deployments/{name:str}/edit")
async def edit(ctx: PageContext, form: Form) -> Page | Redirect:
    fleet, name = ctx.fleet, name_in(ctx)

    def put_as_shown(tx: Transaction, spec: DeploymentSpec) -> Redirect:
        deployment = require_as_shown(tx, name, form)
        if deployment.is_removing:
            raise Conflict(f"{name} is being removed. To keep it, cancel that job")
        if deployment_commands.put(tx, name, spec, fleet.deployment_rights, ctx.caller.name):
            return edited(deployment, "The new revision is rolling out.")
        return Redirect(path_of(name), "There was nothing to change.")

    if spec := deployment_form.read_yaml(form):
        form.confirm(harm.deployment_warning(await fleet.with_circuits(), name, spec))
        if form.is_valid:
            with form.capture("spec"):
                done: Redirect = await fleet.run(put_as_shown, spec)
                return done
    return await _page(ctx, form)


async def _page(ctx: PageContext, form: Form | None) -> Page:
    deployment = await ctx.fleet.database.read(deployments.require, name_in(ctx))
    current = export.to_yaml(as_document(deployment.target.spec))
    form = form or Form.of(spec=current, seen=version_of(deployment))
    values = {"deployment": deployment, "current": current, "form": form}
    return Page("deployment_edit.html", values, form.status, live=ctx.path)
