"""The list of deployments, and creating one."""

from corral.admin.deployment_views import deployment_views
from corral.admin.ui import deployment_form
from corral.admin.ui.context import Page, PageContext, Redirect, url
from corral.admin.ui.deployment_page import path_of
from corral.admin.ui.forms import Form
from corral.admin.ui.routes import action, page
from corral.domain.declarations import check_slug
from corral.domain.decoding import InvalidValue
from corral.domain.deployment_specs import LOCAL_ENGINES, DeploymentSpec
from corral.fleet import deployment_commands
from corral.store import deployments
from corral.store.database import Transaction


@page("/deployments")
async def listing(ctx: PageContext) -> Page:
    return await _page(ctx, None)


@action("/deployments")
async def create(ctx: PageContext, form: Form) -> Page | Redirect:
    name = form["name"].strip()
    spec = deployment_form.read_yaml(form) if _is_yaml(ctx) else deployment_form.read_fields(form)
    with form.capture("name"):
        check_slug(name)

    def add(tx: Transaction, spec: DeploymentSpec) -> None:
        if deployments.get(tx, name):
            raise InvalidValue(
                "name", f"The deployment {name} already exists. Edit it on its page, or use another name"
            )
        deployment_commands.put(tx, name, spec, ctx.fleet.deployment_rights, ctx.caller.name)

    if spec and form.is_valid:
        with form.capture("spec") if _is_yaml(ctx) else form.capture(kubernetes="namespace", command="engine"):
            await ctx.fleet.run(add, spec)
            return Redirect(path_of(name))
    return await _page(ctx, form)


def _is_yaml(ctx: PageContext) -> bool:
    return ctx.query.get("as") == "yaml"


async def _page(ctx: PageContext, form: Form | None) -> Page:
    fleet = ctx.fleet
    rights = await fleet.database.read(deployment_commands.rights, fleet.deployment_rights)
    form = form or Form.of(engine=(*rights.local_engines, *LOCAL_ENGINES)[0], **deployment_form.replica_fields(1, 1))
    values = {
        "deployments": await fleet.read(deployment_views, await fleet.feed.current()),
        "rights": rights,
        "engines": LOCAL_ENGINES,
        "is_yaml": _is_yaml(ctx),
        "form": form,
    }
    return Page("deployments.html", values, form.status, live=url(ctx.path, **ctx.query))
