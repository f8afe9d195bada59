"""/fleet: exporting, planning, applying and rolling back."""

import asyncio
import os
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec
from litestar import Response, Router, get, post, put
from litestar.di import NamedDependency
from litestar.openapi import ResponseSpec
from litestar.params import FromQuery, HeaderParameter, PathParameter, QueryParameter
from msgspec import Struct
from msgspec.structs import asdict

from corral.admin.inputs import AnyRequest, actor, body_as, takes
from corral.admin.maintenance import start_maintenance
from corral.admin.views import Limit, Offset, moment
from corral.domain import sources
from corral.domain.applies import Apply, ApplyContent, FleetText
from corral.domain.declarations import SLUG_PATTERN
from corral.domain.decoding import decode
from corral.domain.jobs import JobState
from corral.domain.snapshot import Snapshot
from corral.fleet import applying, history
from corral.fleet.applying import Application
from corral.fleet.service import Fleet
from corral.fleetfile import export, reading, tree
from corral.fleetfile.diff import Diff
from corral.fleetfile.format import ENVELOPE_TYPE, DesiredFleet, Envelope, File, FleetFile, Variables, json_schema
from corral.fleetfile.ownership import Options
from corral.store import applies, declarations, deployments, jobs, models, snapshots
from corral.store import routes as stored_routes
from corral.store.database import Transaction
from corral.workflows.definitions import REMOVE

#: It changes nothing, so a viewer may POST to it.
PLAN_PATH = "/fleet/plan"

Owner = Annotated[str | None, QueryParameter(pattern=SLUG_PATTERN)]
Message = Annotated[str | None, QueryParameter(max_length=4096, pattern=r"^[^\x00]*$")]
IfMatch = Annotated[str | None, HeaderParameter(name="If-Match", description="The `ETag` of an export or a plan.")]
Number = Annotated[int, PathParameter(ge=1, le=2**62)]

_TAKES_FILES: dict[str, Any] = {
    "operation_class": takes(FleetFile, media_types=("application/json", "application/yaml")),
    # Room for the largest file in an envelope, as base64.
    "request_max_body_size": 2 * tree.MAX_BYTES,
}


class Applied(Struct):
    status: Literal["accepted", "unchanged", "dry_run"]
    job_id: str | None
    diff: Diff


class Planned(Struct):
    has_drift: bool
    #: For `If-Match`.
    version: str
    diff: Diff


class ApplyInfo(Struct):
    number: int
    at: datetime
    owner: str | None
    actor: str
    message: str | None
    summary: str
    state: JobState
    job_id: str | None
    rollback_to: int | None


class ApplyDetail(ApplyInfo):
    files: list[FleetText]
    diff: Diff


class ApplyList(Struct):
    applies: list[ApplyInfo]
    total: int


_MAY_START_NO_JOB = {200: ResponseSpec(Applied, description="A dry run, or nothing to change")}


@get("/fleet", operation_id="export_fleet")
async def export_fleet(fleet: NamedDependency[Fleet], owner: Owner = None) -> Response[dict[str, Any]]:
    """The fleet, or one owner's part of it, as a file that applies back as no change."""
    document, version = await exported(fleet, owner)
    return Response(document, headers=_etag(version))


async def exported(fleet: Fleet, owner: str | None = None) -> tuple[dict[str, Any], str]:
    """With the fleet's version."""
    parts, version = await fleet.database.read(_exported_parts, await fleet.feed.current(), owner)
    return await asyncio.to_thread(export.to_document, *parts), version


@post(PLAN_PATH, status_code=200, operation_id="plan_fleet", **_TAKES_FILES)
async def plan_fleet(
    fleet: NamedDependency[Fleet],
    request: AnyRequest,
    owner: Owner = None,
    prune: FromQuery[bool] = False,
    adopt: FromQuery[bool] = False,
) -> Response[Planned]:
    """How the fleet differs from a file. It reads no secrets, so a viewer's key will do."""
    desired = await _read((await _envelope(request)).all_files)
    application = fleet.application(desired, Options(sources.file_source(owner), None, prune, adopt))
    diff, version = await fleet.database.read(applying.preview, await fleet.with_circuits(), application)
    return Response(Planned(diff.has_drift, version, diff), headers=_etag(version))


@put("/fleet", status_code=202, operation_id="apply_fleet", responses=_MAY_START_NO_JOB, **_TAKES_FILES)
async def apply_fleet(
    fleet: NamedDependency[Fleet],
    request: AnyRequest,
    owner: Owner = None,
    message: Message = None,
    if_match: IfMatch = None,
    dry_run: FromQuery[bool] = False,
    prune: FromQuery[bool] = False,
    adopt: FromQuery[bool] = False,
    allow_outage: FromQuery[bool] = False,
    wait: FromQuery[bool] = False,
) -> Response[Applied]:
    """Make the fleet match a YAML or JSON file. With `wait`, the job succeeds only once the listed workers serve."""
    envelope = await _envelope(request)
    options = Options(sources.file_source(owner), ChainMap(envelope.variables, os.environ), prune, adopt, wait=wait)
    application = fleet.application(
        await _read(envelope.all_files), options, allow_outage=allow_outage, message=message
    )
    return await _apply(fleet, request, application, if_match, dry_run=dry_run)


@get("/fleet/history", operation_id="list_applies")
async def list_applies(
    fleet: NamedDependency[Fleet], owner: Owner = None, limit: Limit = 100, offset: Offset = 0
) -> ApplyList:
    """The applies, newest first."""
    source = sources.file_source(owner) if owner else None
    found, total = await fleet.read(applies.page, source=source, limit=limit, offset=offset)
    return ApplyList(list(map(_apply_view, found)), total)


@get("/fleet/history/{number:int}", operation_id="get_apply")
async def get_apply(fleet: NamedDependency[Fleet], number: Number) -> ApplyDetail:
    """One apply, with its files and what it changed."""
    return _detail_view(*await fleet.read(applies.require, number))


@get("/fleet/history/previous", operation_id="get_previous_apply")
async def get_previous_apply(fleet: NamedDependency[Fleet], owner: Owner = None) -> ApplyDetail:
    """The apply to roll back to: the newest that succeeded before the owner's last change."""
    number = await fleet.database.read(history.before_last_change, owner)
    return _detail_view(*await fleet.read(applies.require, number))


@post(
    "/fleet/history/{number:int}/rollback",
    status_code=202,
    operation_id="roll_back_fleet",
    operation_class=takes(Variables, required=False),
    responses=_MAY_START_NO_JOB,
)
async def roll_back_fleet(
    fleet: NamedDependency[Fleet],
    request: AnyRequest,
    number: Number,
    message: Message = None,
    if_match: IfMatch = None,
    dry_run: FromQuery[bool] = False,
    allow_outage: FromQuery[bool] = False,
    wait: FromQuery[bool] = False,
) -> Response[Applied]:
    """Apply that apply's files again, and prune what its owner has added since."""
    variables = ChainMap((await body_as(request, Variables)).variables, os.environ)
    earlier, content = await fleet.database.read(applies.require, number)
    desired = await _read([File(file.name, file.text.encode()) for file in content.files])
    spared = await fleet.database.read(history.spared_by_rollback, number)
    options = Options(earlier.source, variables, prune=True, spared=spared, wait=wait)
    application = fleet.application(desired, options, allow_outage=allow_outage, message=message, rollback_to=number)
    return await _apply(fleet, request, application, if_match, dry_run=dry_run)


@get("/fleet/schema", operation_id="fleet_schema")
async def fleet_schema() -> dict[str, Any]:
    """The JSON Schema of a fleet file."""
    return json_schema()


async def _envelope(request: AnyRequest) -> Envelope:
    body = await request.body()
    return decode(body, Envelope) if request.content_type[0] == ENVELOPE_TYPE else Envelope(file=body)


async def _read(files: Sequence[File]) -> DesiredFleet:
    return await asyncio.to_thread(reading.read_files, files)


async def _apply(
    fleet: Fleet, request: AnyRequest, application: Application, if_match: str | None, *, dry_run: bool
) -> Response[Applied]:
    if if_match is not None and if_match.strip() != "*":
        # A proxy that compresses marks the tag as weak.
        versions = [tag.strip().removeprefix("W/").strip('"') for tag in if_match.split(",")]
        application = replace(application, if_match=versions)
    if dry_run:
        diff, version = await fleet.database.read(applying.preview, await fleet.with_circuits(), application)
        return Response(Applied("dry_run", None, diff), status_code=200, headers=_etag(version))
    diff, job = await fleet.apply(application, actor(request))
    if job is None:
        return Response(Applied("unchanged", None, diff), status_code=200)
    return Response(Applied("accepted", job.id, diff), status_code=202)


def _exported_parts(tx: Transaction, known: Snapshot, owner: str | None) -> tuple[tuple[Any, ...], str]:
    def is_wanted(source: str) -> bool:
        return sources.owner_of(source) == owner if owner else source not in sources.TRANSIENT_SOURCES

    snapshot, leaving = snapshots.load(tx, known), jobs.busy_workers(tx, REMOVE.name)
    parts = (
        [one.desired for one in snapshot.workers.values() if is_wanted(one.source) and one.id not in leaving],
        {name: snapshot.settings_of(name) for name, source in models.sources(tx).items() if is_wanted(source)},
        {name: one.declared for name, one in declarations.all_workflows(tx).items() if is_wanted(one.source)},
        [one.declared for one in declarations.receivers(tx).values() if is_wanted(one.source)],
        {
            name: snapshot.routes[name]
            for name, source in sorted(stored_routes.sources(tx).items())
            if is_wanted(source)
        },
        {
            name: one.target.spec
            for name, one in deployments.every(tx).items()
            if is_wanted(one.source) and not one.is_removing
        },
    )
    return parts, history.version(tx, snapshot)


def _etag(version: str) -> dict[str, str]:
    return {"ETag": f'"{version}"'}


def _apply_view(one: Apply) -> ApplyInfo:
    owner = sources.owner_of(one.source)
    return ApplyInfo(
        one.number, moment(one.at), owner, one.actor, one.message, one.summary, one.state, one.job_id, one.rollback_to
    )


def _detail_view(one: Apply, content: ApplyContent) -> ApplyDetail:
    return ApplyDetail(**asdict(_apply_view(one)), files=content.files, diff=msgspec.convert(content.diff, Diff))


routes = Router(
    "/",
    tags=["fleet"],
    route_handlers=[
        export_fleet,
        plan_fleet,
        apply_fleet,
        list_applies,
        get_apply,
        get_previous_apply,
        roll_back_fleet,
        fleet_schema,
        start_maintenance,
    ],
)
