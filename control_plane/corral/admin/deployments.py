"""/deployments"""

from collections.abc import Callable
from typing import Annotated, Literal

from litestar import Response, Router, delete, get, post, put
from litestar.di import NamedDependency
from litestar.openapi import ResponseSpec
from litestar.params import FromPath, FromQuery, HeaderParameter, QueryParameter
from msgspec import Struct

from corral.admin.deployment_views import (
    DeploymentDetail,
    DeploymentInfo,
    LoadInfo,
    deployment_detail,
    deployment_views,
    load_views,
)
from corral.admin.inputs import AnyRequest, actor, body_as, takes
from corral.domain import harm, sources
from corral.domain.declarations import NoOptions
from corral.domain.deployment_specs import DeploymentSpec, Rollback, Scale
from corral.domain.errors import Conflict
from corral.domain.jobs import Job
from corral.fleet import deployment_commands, deployment_planning, replica_logs
from corral.fleet.service import Fleet
from corral.store import deployment_load, deployments
from corral.store.database import Transaction

IfNoneMatch = Annotated[str | None, HeaderParameter(name="If-None-Match", description="With `*`, it must be new.")]


class DeploymentList(Struct):
    deployments: list[DeploymentInfo]
    total: int


class DeploymentAccepted(Struct):
    status: Literal["accepted", "unchanged"]
    name: str
    revision: int
    job_id: str | None
    warning: str | None


class ReplicaLog(Struct):
    replica: str
    log: str
    #: False if its controller did not answer, so that this is an earlier copy.
    is_current: bool


class LoadList(Struct):
    load: list[LoadInfo]


@get("/", operation_id="list_deployments")
async def list_deployments(fleet: NamedDependency[Fleet]) -> DeploymentList:
    """Each deployment, with its replicas."""
    found = await fleet.read(deployment_views, await fleet.feed.current())
    return DeploymentList(found, len(found))


@get("/{name:str}", operation_id="get_deployment")
async def get_deployment(fleet: NamedDependency[Fleet], name: FromPath[str]) -> DeploymentDetail:
    """One deployment, also with its revisions and the replicas that have lately ended."""
    return await fleet.read(deployment_detail, name)


@put(
    "/{name:str}",
    status_code=202,
    operation_id="configure_deployment",
    operation_class=takes(DeploymentSpec),
    responses={200: ResponseSpec(DeploymentAccepted, description="It already has this spec")},
)
async def configure_deployment(
    fleet: NamedDependency[Fleet], request: AnyRequest, name: FromPath[str], if_none_match: IfNoneMatch = None
) -> Response[DeploymentAccepted]:
    """Create a deployment, or give it a new revision and roll that out."""
    spec, by = await body_as(request, DeploymentSpec), actor(request)

    def configure(tx: Transaction) -> Job | None:
        if if_none_match == "*" and (stored := deployments.get(tx, name)):
            advice = "It is still being removed" if stored.is_removing else "Change it, or remove it first"
            raise Conflict(f"The deployment {name} already exists. {advice}", code="deployment_exists", status=412)
        return deployment_commands.put(tx, name, spec, fleet.deployment_rights, by)

    accepted = await accept(fleet, name, configure)
    return Response(accepted, status_code=202 if accepted.job_id else 200)


@delete("/{name:str}", status_code=202, operation_id="remove_deployment")
async def remove_deployment(
    fleet: NamedDependency[Fleet], request: AnyRequest, name: FromPath[str], force: FromQuery[bool] = False
) -> DeploymentAccepted:
    """Drain and stop its replicas, then forget it. With `force`, their requests are cut."""
    return await accept(fleet, name, lambda tx: deployment_commands.remove(tx, name, actor(request), force=force))


@post("/{name:str}/scale", status_code=202, operation_id="scale_deployment", operation_class=takes(Scale))
async def scale_deployment(
    fleet: NamedDependency[Fleet], request: AnyRequest, name: FromPath[str]
) -> DeploymentAccepted:
    """Set its number of replicas, or the range for autoscaling. This restarts none, and makes no revision."""
    wanted = await body_as(request, Scale)
    return await accept(fleet, name, lambda tx: deployment_commands.scale(tx, name, wanted, actor(request)))


@post("/{name:str}/restart", status_code=202, operation_id="restart_deployment")
async def restart_deployment(
    fleet: NamedDependency[Fleet], request: AnyRequest, name: FromPath[str]
) -> DeploymentAccepted:
    """Roll out a new revision with the same spec."""
    await body_as(request, NoOptions)
    return await accept(fleet, name, lambda tx: deployment_commands.restart(tx, name, actor(request)), edits=False)


@post(
    "/{name:str}/rollback",
    status_code=202,
    operation_id="roll_back_deployment",
    operation_class=takes(Rollback, required=False),
)
async def roll_back_deployment(
    fleet: NamedDependency[Fleet], request: AnyRequest, name: FromPath[str]
) -> DeploymentAccepted:
    """Roll out an earlier revision's spec, as a new revision."""
    number, rights = (await body_as(request, Rollback)).revision, fleet.deployment_rights
    return await accept(fleet, name, lambda tx: deployment_commands.roll_back(tx, name, number, rights, actor(request)))


@get("/{name:str}/replicas/{replica:str}/log", operation_id="get_replica_log")
async def get_replica_log(
    fleet: NamedDependency[Fleet], request: AnyRequest, name: FromPath[str], replica: FromPath[str]
) -> ReplicaLog:
    """The last 64 KiB of a replica's log. It needs an admin key, since an engine may log prompts."""
    request.state.caller.require("change")
    return ReplicaLog(replica, *await replica_logs.read_log(fleet, name, replica))


@get("/{name:str}/load", operation_id="get_deployment_load")
async def get_deployment_load(
    fleet: NamedDependency[Fleet],
    name: FromPath[str],
    secs: Annotated[int, QueryParameter(ge=1, le=deployment_load.KEPT_SECS)] = 3600,
) -> LoadList:
    """Each role's load and replicas, every 15 s, oldest first."""
    return LoadList(await fleet.read(load_views, name, secs))


async def accept(
    fleet: Fleet,
    name: str,
    command: Callable[[Transaction], Job | None],
    *,
    edits: bool = True,
) -> DeploymentAccepted:
    """A command that `edits` the spec is undone by the next apply of the deployment's file."""
    snapshot = await fleet.with_circuits()

    def run(tx: Transaction) -> DeploymentAccepted:
        before = deployments.get(tx, name)
        job = command(tx)
        undone = sources.edit_warning(name, before.source) if before and job and edits else None
        after = deployments.require(tx, name)
        spec = None if after.is_removing else after.target.spec
        unserved = harm.deployment_warning(snapshot, name, spec)
        shared = deployment_planning.sharing_warning(snapshot.deployments, name, spec) if spec else None
        said = ". ".join(filter(None, [unserved, shared, undone])) or None
        return DeploymentAccepted(
            "accepted" if job else "unchanged", name, after.target.number, job.id if job else None, said
        )

    return await fleet.run(run)


routes = Router(
    "/deployments",
    tags=["deployments"],
    route_handlers=[
        list_deployments,
        get_deployment,
        configure_deployment,
        remove_deployment,
        scale_deployment,
        restart_deployment,
        roll_back_deployment,
        get_replica_log,
        get_deployment_load,
    ],
)
