"""/models"""

from collections.abc import Mapping

from litestar import Router, get, put
from litestar.di import NamedDependency
from litestar.params import FromPath
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import asdict

from corral.admin.inputs import AnyRequest, actor, body_as, takes
from corral.domain import harm, sources
from corral.domain.checks import Check
from corral.domain.policies import ModelParameters, PolicyName
from corral.domain.snapshot import Model, Snapshot
from corral.domain.specs import API_SOURCE, ROLES, ModelSettings, Role
from corral.domain.workers import ToolFormatFound
from corral.fleet import commands
from corral.fleet.service import Fleet
from corral.store import models


class RoleInfo(Struct):
    ready: int
    total: int
    worker_ids: list[str]


class ModelInfo(Struct):
    id: str
    ready: bool
    reason: str | None
    aliases: list[str]
    policy: dict[str, PolicyName]
    topology: dict[str, RoleInfo]
    max_image_tiles: int | None
    parameters: ModelParameters | None
    #: None if the built-in check runs.
    checks: tuple[Check, ...] | None
    first_token_timeout_secs: float | None
    #: Those that its gRPC workers registered with. HTTP engines parse their own calls.
    tool_formats: list[ToolFormatFound]


class ConfiguredModel(ModelInfo):
    warning: str | UnsetType = UNSET


class ModelList(Struct):
    models: list[ModelInfo]
    total: int


@get("/", operation_id="list_models")
async def list_models(fleet: NamedDependency[Fleet]) -> ModelList:
    """Each model's workers by role, readiness, policies and aliases."""
    snapshot = await fleet.feed.current()
    found = [_model_view(snapshot, model, fleet.default_policies) for model in snapshot.models.values()]
    return ModelList(found, len(found))


@get("/{model_id:path}", operation_id="get_model")
async def get_model(fleet: NamedDependency[Fleet], model_id: FromPath[str]) -> ModelInfo:
    """One model, by its id or an alias."""
    snapshot = await fleet.feed.current()
    return _model_view(snapshot, snapshot.require_model(_name(snapshot, model_id)), fleet.default_policies)


@put("/{model_id:path}", operation_id="configure_model", operation_class=takes(ModelSettings))
async def configure_model(
    fleet: NamedDependency[Fleet], request: AnyRequest, model_id: FromPath[str]
) -> ConfiguredModel:
    """Replace the model's settings. They outlive its workers."""
    settings = await body_as(request, ModelSettings)
    known, set_by = await fleet.with_circuits(), await fleet.database.read(models.sources)
    model = await fleet.run(commands.configure_model, known, _name(known, model_id), settings, actor(request))
    warnings = [harm.warning(known, harm.Change(model_settings={model.id: settings}))]
    if settings != known.settings_of(model.id):
        warnings.append(sources.edit_warning(model.id, set_by.get(model.id, API_SOURCE)))
    view = _model_view(fleet.feed.snapshot, model, fleet.default_policies)
    return ConfiguredModel(**asdict(view), warning=". ".join(filter(None, warnings)) or UNSET)


def _name(snapshot: Snapshot, path: str) -> str:
    # Litestar gives a path parameter one leading slash, and a model named by its folder has one too.
    return path if snapshot.find_model(path) else path.removeprefix("/")


def _model_view(snapshot: Snapshot, model: Model, default_policies: Mapping[Role, PolicyName]) -> ModelInfo:
    topology, policy = {}, {}
    for role in ROLES:
        members = [worker.id for worker in model.workers if worker.spec.worker_type == role]
        if members:
            topology[str(role)] = RoleInfo(len(model.ready_workers(role)), len(members), members)
        if members or role == "regular":
            policy[str(role)] = model.settings.policy_in_force(role, default_policies)
    reason = model.unready_reason
    return ModelInfo(
        model.id,
        reason is None,
        reason,
        snapshot.aliases_of(model.id),
        policy,
        topology,
        model.settings.max_image_tiles,
        model.settings.parameters,
        model.settings.checks,
        model.settings.first_token_timeout_secs,
        model.tool_formats,
    )


routes = Router("/models", tags=["models"], route_handlers=[list_models, get_model, configure_model])
