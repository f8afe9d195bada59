"""Each model's topology, and its policies and aliases."""

import msgspec

from corral.admin.ui.context import Page, PageContext, Redirect, url
from corral.admin.ui.fleet_view import STATES, FleetView, WorkerRow
from corral.admin.ui.forms import Form
from corral.admin.ui.pages.workers import natural_key
from corral.admin.ui.routes import action, page
from corral.domain import harm
from corral.domain.decoding import decode
from corral.domain.policies import POLICY_NAMES, PolicyName
from corral.domain.routers import QueueDepth
from corral.domain.snapshot import Model
from corral.domain.specs import ROLES, ModelSettings, Role, RolePolicies
from corral.fleet import commands
from corral.store import queues


@page("/models")
async def listing(ctx: PageContext) -> Page:
    view = await FleetView.read(ctx.fleet)
    topologies = [(model, _stages(model, view)) for model in view.snapshot.models.values()]
    return Page("models.html", {"topologies": topologies, "view": view})


@page("/model")
async def show(ctx: PageContext) -> Page:
    return await _page(ctx, None)


@action("/model")
async def configure(ctx: PageContext, form: Form) -> Page | Redirect:
    aliases = form.names("aliases", known=ctx.fleet.feed.snapshot.aliases)
    fields = {"policy": form.filled(*ROLES) or None, "aliases": aliases}
    fields |= form.filled("max_image_tiles")
    settings = form.convert({}, fields, ModelSettings, policy="regular")
    if form.is_valid:
        with form.capture():
            known = await ctx.fleet.with_circuits()
            model = known.require_model(ctx.query.get("id", ""))
            settings = _merge_edits(form, settings, model.settings)
            warning = harm.warning(known, harm.Change(model_settings={model.id: settings}))
            await ctx.fleet.run(commands.configure_model, known, model.id, settings, ctx.caller.name)
            target = ctx.link() if settings != ModelSettings() else "/ui/models"
            return Redirect(target, "The model's settings were saved." + (f" {warning}." if warning else ""))
    return await _page(ctx, form)


def _merge_edits(form: Form, wanted: ModelSettings, stored: ModelSettings) -> ModelSettings:
    """A three-way merge, which keeps what others have changed since the form was loaded."""
    seen = decode(form["seen"].encode(), ModelSettings) if form["seen"] else stored
    edited = {role: wanted.policy_for(role) for role in ROLES if wanted.policy_for(role) != seen.policy_for(role)}
    unseen = [alias for alias in stored.aliases if alias not in seen.aliases + wanted.aliases]
    kept = [alias for alias in wanted.aliases if alias in stored.aliases or alias not in seen.aliases]
    tiles = (wanted if wanted.max_image_tiles != seen.max_image_tiles else stored).max_image_tiles
    policy = _as_stored({role: stored.policy_for(role) for role in ROLES} | edited) if edited else stored.policy
    return msgspec.structs.replace(stored, policy=policy, aliases=(*kept, *unseen), max_image_tiles=tiles)


def _as_stored(policies: dict[Role, PolicyName | None]) -> PolicyName | RolePolicies | None:
    """The same policy for every role is one name, as a fleet file would give it."""
    return policies["regular"] if len(set(policies.values())) == 1 else RolePolicies(*map(policies.get, ROLES))


async def _page(ctx: PageContext, form: Form | None) -> Page:
    view = await FleetView.read(ctx.fleet)
    model = view.snapshot.require_model(ctx.query.get("id", ""))
    settings = model.settings
    policies = {str(role): settings.policy_for(role) for role in ROLES}
    form = form or Form.of(
        aliases="\n".join(settings.aliases),
        seen=msgspec.json.encode(msgspec.structs.replace(settings, checks=None)).decode(),
        max_image_tiles=settings.max_image_tiles,
        **policies,
    )
    values = {
        "model": model,
        "stages": _stages(model, view),
        "view": view,
        "queue": (await ctx.fleet.database.read(queues.totals)).get(model.id, QueueDepth()),
        "form": form,
        "policies": POLICY_NAMES,
    }
    return Page("model.html", values, form.status, live=url("/ui/model", id=model.id))


def _stages(model: Model, view: FleetView) -> dict[Role, list[WorkerRow]]:
    """The model's workers by role, least healthy first."""
    members = view.rows_of(model.workers)
    members.sort(key=lambda row: (STATES.index(row.state), not row.is_troubled, natural_key(row.worker.spec.url)))
    return {role: [row for row in members if row.worker.spec.worker_type == role] for role in ROLES}
