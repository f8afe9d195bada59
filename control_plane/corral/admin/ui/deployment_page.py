"""A deployment's page, and the check that an action meets the deployment that a page showed."""

from collections.abc import Callable, Mapping

from corral.admin.deployment_views import deployment_detail
from corral.admin.ui import load_charts
from corral.admin.ui.context import Page, PageContext, Redirect, url
from corral.admin.ui.deployment_form import replica_fields
from corral.admin.ui.fleet_view import FleetView
from corral.admin.ui.forms import Form, fingerprint
from corral.domain import sources
from corral.domain.deployments import Deployment
from corral.domain.errors import Conflict
from corral.domain.specs import Role
from corral.fleet import deployment_commands
from corral.fleetfile import export
from corral.store import deployments, jobs
from corral.store.database import Transaction
from corral.workflows.definitions import UNDEPLOY

_HISTORY_ROWS = 10


def name_in(ctx: PageContext) -> str:
    return str(ctx.request.path_params["name"])


def path_of(name: str) -> str:
    return f"/ui/deployments/{name}"


def version_of(deployment: Deployment) -> str:
    """Scaling changes the spec without a new revision."""
    return fingerprint((deployment.uid, deployment.target.number, deployment.target.spec))


def scale_version(deployment: Deployment, role: Role) -> str:
    spec = deployment.target.spec.by_role.get(role)
    return fingerprint((deployment.uid, spec and spec.replicas))


def require_as_shown(
    tx: Transaction, name: str, form: Form, version: Callable[[Deployment], str] = version_of
) -> Deployment:
    """A form that is refused takes on the current version, so that it can be sent again."""
    deployment = deployments.require(tx, name)
    if form["seen"] != version(deployment):
        form.values["seen"] = [version(deployment)]
        raise Conflict(f"Nothing was done: {name} has changed since this was shown. Look at it, and try again")
    return deployment


def edited(deployment: Deployment, notice: str) -> Redirect:
    warning = sources.edit_warning(deployment.name, deployment.source)
    return Redirect(path_of(deployment.name), f"{notice} {warning}." if warning else notice)


async def show(ctx: PageContext, sent: Mapping[Role, Form] = {}) -> Page:
    """`sent` has a scale form that was refused."""
    name = name_in(ctx)
    span = ctx.query["range"] if ctx.query.get("range") in load_charts.RANGES else next(iter(load_charts.RANGES))
    values = await ctx.fleet.read(_values, name, span, sent) | {"view": await FleetView.read(ctx.fleet)}
    live = url(path_of(name), range=ctx.query.get("range"))
    return Page("deployment.html", values, 400 if sent else 200, live=live)


def _values(tx: Transaction, name: str, span: str, sent: Mapping[Role, Form]) -> dict[str, object]:
    stored, detail = deployments.require(tx, name), deployment_detail(tx, name)
    previous = deployment_commands.previous_revision(tx, stored)
    scale_forms = {
        role: sent.get(role)
        or Form.of(
            seen=scale_version(stored, role), **replica_fields(one.replicas, stored.wanted.get(role, 1), f"{role}_")
        )
        for role, one in stored.target.spec.by_role.items()
    }
    return {
        "deployment": detail,
        "version": version_of(stored),
        "previous": previous and previous.number,
        "removal": deployment_commands.find_open_job(tx, name, UNDEPLOY),
        "scale_forms": scale_forms,
        "to_yaml": export.to_yaml,
        "charts": load_charts.read(tx, name, detail.roles, load_charts.RANGES[span]),
        "span": span,
        "spans": load_charts.RANGES,
        "jobs": jobs.page(tx, deployment=name, limit=_HISTORY_ROWS)[0],
    }
