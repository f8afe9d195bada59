"""One worker: its state, its history and its spec."""

from typing import get_args

import msgspec
from msgspec import UNSET, UnsetType

from corral.admin.ui.context import Page, PageContext, Redirect
from corral.admin.ui.fleet_view import WorkerRow
from corral.admin.ui.forms import Form
from corral.admin.ui.routes import action, page
from corral.domain import harm
from corral.domain.decoding import decode
from corral.domain.engine_errors import EngineError
from corral.domain.engine_reports import Vitals
from corral.domain.errors import InvalidRequest
from corral.domain.specs import ROLES, HealthSpec, Runtime, WorkerSpec, check_api_key
from corral.domain.workers import Worker
from corral.fleet import commands
from corral.fleet.engine_calls import ask_each
from corral.fleetfile import export, tree
from corral.store import events, jobs, workers
from corral.store.database import Transaction
from corral.workflows.definitions import REMOVE

_HISTORY_ROWS = 15
_VITALS_SECS = 1.0
_PLAIN_FIELDS = ("worker_type", "pool", "priority", "cost", "bootstrap_port", "runtime_type")


@page("/workers/{id:str}")
async def show(ctx: PageContext) -> Page:
    return await _page(ctx, None)


@action("/workers/{id:str}")
async def edit(ctx: PageContext, form: Form) -> Page | Redirect:
    worker_id, seen = ctx.id_of("worker"), decode(form["seen"].encode(), WorkerSpec)
    fields = form.filled(*_PLAIN_FIELDS) | form.whole_numbers("capacity")
    # Unedited labels are kept as they are, since name=value lines cannot express every label.
    is_unedited = form["labels"].strip() == _label_lines(seen).strip()
    fields["labels"] = seen.labels if is_unedited else form.labels(known=_label_lines(seen).split("\n"))
    fields["health"] = msgspec.to_builtins(form.convert({}, form.filled(*HealthSpec.__struct_fields__), HealthSpec))
    with form.capture("models"):
        fields["models"] = _read_models(form["models"])
    spec = form.convert({"url": seen.url, "connection_mode": seen.connection_mode}, fields, WorkerSpec)
    api_key: str | UnsetType | None = form["api_key"].strip() or (None if form["remove_key"] else UNSET)
    with form.capture():
        check_api_key(api_key, "The key")
    with form.capture():
        spec.normalized()
    if spec.worker_type != seen.worker_type:
        snapshot = await ctx.fleet.with_circuits()
        if (worker := snapshot.workers.get(worker_id)) and (warning := harm.drain_warning(snapshot, worker)):
            form.errors["worker_type"] = f"{warning}. To change its role, drain it first"
    if form.is_valid and spec.models != seen.models:
        form.confirm(harm.warning(await ctx.fleet.with_circuits(), harm.Change(specs={worker_id: spec})))
    if form.is_valid:
        with form.capture():
            await ctx.fleet.run(commands.edit, worker_id, seen, spec, api_key, ctx.caller.name)
            return Redirect(ctx.path, "The spec was saved.")
    return await _page(ctx, form)


async def removed_page(ctx: PageContext, worker_id: str) -> Page:
    return Page("removed.html", await ctx.fleet.database.read(_removal, worker_id), 404)


def _removal(tx: Transaction, worker_id: str) -> dict[str, object]:
    history, _ = events.page(tx, worker_id=worker_id, limit=_HISTORY_ROWS)
    if not history:
        raise workers.not_found(worker_id)
    # Its address is known only while the job is kept.
    removal = next(iter(jobs.page(tx, worker_id=worker_id, workflow=REMOVE.name, limit=1)[0]), None)
    address = removal and removal.worker_url
    return {
        "events": history,
        "address": address,
        "successor": workers.find_by_url(tx, address) if address else None,
        "cut": (removal.steps["delete_worker"].output or {}).get("requests_cut") if removal else None,
    }


def _read_models(text: str) -> list[object]:
    models = tree.read_value(text) or []
    if not (isinstance(models, list) and all(isinstance(model, dict) for model in models)):
        raise InvalidRequest("Write each model on a line of its own, like this: - id: my-model")
    return models


async def _page(ctx: PageContext, form: Form | None) -> Page:
    fleet, worker_id = ctx.fleet, ctx.id_of("worker")
    traffic = await fleet.traffic()
    worker = (await fleet.feed.current()).workers.get(worker_id)
    if worker is None:
        return await removed_page(ctx, worker_id)
    form = form or _spec_form(worker.desired.spec)
    values = {
        "worker": worker,
        "row": WorkerRow(worker, traffic(worker_id)),
        "cut_due_at": await fleet.database.read(commands.cut_due_at, worker) if worker.is_out_of_service else None,
        "vitals": await _vitals(ctx, worker),
        "jobs": (await fleet.database.read(jobs.page, worker_id=worker_id, limit=_HISTORY_ROWS))[0],
        "events": (await fleet.database.read(events.page, worker_id=worker_id, limit=_HISTORY_ROWS))[0],
        "form": form,
        "roles": ROLES,
        "runtimes": get_args(Runtime),
    }
    return Page("worker.html", values, form.status, live=ctx.path)


async def _vitals(ctx: PageContext, worker: Worker) -> Vitals | str:
    """The engine's load, or a message that says why it is unavailable."""
    for _, vitals in await ask_each([worker], ctx.site.http, lambda engine: engine.read_vitals(), _VITALS_SECS):
        return f"could not be read: {vitals.message}" if isinstance(vitals, EngineError) else vitals
    return "not polled while the worker is out of service"


def _spec_form(spec: WorkerSpec) -> Form:
    health = {name: str(value).lower() for name, value in msgspec.to_builtins(spec.health).items()}
    return Form.of(
        **{name: getattr(spec, name) for name in _PLAIN_FIELDS},
        **health,
        capacity=spec.capacity,
        labels=_label_lines(spec),
        models=export.to_yaml(msgspec.to_builtins(spec.models)) if spec.models else "",
        seen=msgspec.json.encode(spec).decode(),
    )


def _label_lines(spec: WorkerSpec) -> str:
    return "\n".join(f"{name}={value}" for name, value in spec.labels.items())
