"""One deployment: showing, scaling, restarting and rolling it back."""

from corral.admin.inputs import checked_id
from corral.admin.ui import deployment_form, deployment_page
from corral.admin.ui.context import Page, PageContext, Redirect
from corral.admin.ui.deployment_page import edited, name_in, path_of, require_as_shown, scale_version
from corral.admin.ui.forms import Form
from corral.admin.ui.routes import action, page
from corral.domain import harm
from corral.domain.decoding import convert
from corral.domain.deployment_specs import Rollback, Scale, describe_replicas
from corral.domain.deployments import Deployment
from corral.domain.errors import Conflict, InvalidRequest
from corral.fleet import deployment_commands, job_commands
from corral.store import deployments
from corral.store.database import Transaction


@page("/deployments/{name:str}")
async def show(ctx: PageContext) -> Page:
    return await deployment_page.show(ctx)


@action("/deployments/{name:str}/scale")
async def scale(ctx: PageContext, form: Form) -> Page | Redirect:
    fleet, name = ctx.fleet, name_in(ctx)
    spec = (await fleet.database.read(deployments.require, name)).target.spec
    if (role := next((role for role in spec.by_role if role == form["role"]), None)) is None:
        raise InvalidRequest(f"Nothing was done: {name} no longer has that role")

    def scale_as_shown(tx: Transaction, wanted: Scale) -> Deployment:
        deployment = require_as_shown(tx, name, form, lambda one: scale_version(one, role))
        deployment_commands.scale(tx, name, wanted, ctx.caller.name)
        return deployment

    if (replicas := deployment_form.read_replicas(form, f"{role}_")) is not None:
        form.confirm(harm.deployment_warning(await fleet.with_circuits(), name, spec.with_replicas(role, replicas)))
        if form.is_valid:
            with form.capture():
                deployment = await fleet.run(scale_as_shown, Scale(replicas, role))
                return edited(deployment, f"Scaling to {describe_replicas(replicas)}.")
    return await deployment_page.show(ctx, {role: form})


@action("/deployments/{name:str}/restart")
async def restart(ctx: PageContext, form: Form) -> Redirect:
    name = name_in(ctx)

    def restart_as_shown(tx: Transaction) -> None:
        require_as_shown(tx, name, form)
        deployment_commands.restart(tx, name, ctx.caller.name)

    await ctx.fleet.run(restart_as_shown)
    return Redirect(path_of(name), "Restarting.")


@action("/deployments/{name:str}/rollback")
async def roll_back(ctx: PageContext, form: Form) -> Redirect:
    name, number = name_in(ctx), convert({"revision": form["revision"]}, Rollback, from_text=True).revision

    def roll_back_as_shown(tx: Transaction) -> Deployment:
        deployment = require_as_shown(tx, name, form)
        deployment_commands.roll_back(tx, name, number, ctx.fleet.deployment_rights, ctx.caller.name)
        return deployment

    return edited(await ctx.fleet.run(roll_back_as_shown), f"Rolling back to revision {number}.")


@action("/deployments/{name:str}/cancel")
async def cancel_rollout(ctx: PageContext, form: Form) -> Redirect:
    name, job_id = name_in(ctx), checked_id(form["job"], "job")

    def cancel_as_shown(tx: Transaction) -> None:
        if deployments.require(tx, name).rollout_job_id != job_id:
            raise Conflict("Nothing was cancelled: that rollout has ended")
        job_commands.cancel(tx, job_id, ctx.caller.name)

    await ctx.fleet.run(cancel_as_shown)
    return Redirect(path_of(name), "The rollout was cancelled.")
