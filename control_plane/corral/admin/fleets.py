"""/fleet and /maintenance"""

import asyncio
import os
from collections import ChainMap
from typing import Any, Literal

from litestar import Response, Router, get, post, put
from litestar.di import NamedDependency
from litestar.openapi import ResponseSpec
from litestar.params import FromQuery
from msgspec import Struct

from corral.admin.inputs import AnyRequest, actor, body_as, takes
from corral.domain.decoding import decode
from corral.domain.specs import FILE_SOURCE, KUBERNETES_SOURCE, UP_SOURCE, Maintenance
from corral.fleet import applying, maintenance
from corral.fleet.applying import Application
from corral.fleet.maintenance import Skipped, skipped_among
from corral.fleet.service import Fleet
from corral.fleetfile import export, reading, tree
from corral.fleetfile.diff import Diff
from corral.fleetfile.format import ENVELOPE_TYPE, Envelope, FleetFile, json_schema
from corral.store import declarations, jobs
from corral.workflows.definitions import REMOVE


class Applied(Struct):
    status: Literal["accepted", "unchanged", "dry_run"]
    job_id: str | None
    diff: Diff


class MaintenanceAccepted(Struct):
    status: Literal["accepted", "dry_run"]
    job_id: str | None
    worker_ids: list[str]
    warning: str | None
    #: Those of them that someone else has taken out of service, and that the job will leave alone.
    skipped: list[Skipped]


@get("/fleet", operation_id="export_fleet")
async def export_fleet(fleet: NamedDependency[Fleet]) -> dict[str, Any]:
    """The fleet as a file that applies back as no change."""
    return await exported(fleet)


async def exported(fleet: Fleet) -> dict[str, Any]:
    leaving = await fleet.database.read(jobs.busy_workers, REMOVE.name)
    snapshot = await fleet.feed.current()
    # Workers from these sources have short-lived addresses.
    transient = (UP_SOURCE, KUBERNETES_SOURCE)
    staying = (w.desired for w in snapshot.workers.values() if w.source not in transient and w.id not in leaving)
    workflows = {name: one.declared for name, one in (await fleet.database.read(declarations.all_workflows)).items()}
    notifications = [one.declared for one in (await fleet.database.read(declarations.receivers)).values()]
    return await asyncio.to_thread(export.to_document, staying, snapshot.model_settings, workflows, notifications)


@put(
    "/fleet",
    status_code=202,
    operation_id="apply_fleet",
    operation_class=takes(FleetFile, media_types=("application/json", "application/yaml")),
    responses={200: ResponseSpec(Applied, description="A dry run, or nothing to change")},
    # Room for the largest file in an envelope, as base64.
    request_max_body_size=2 * tree.MAX_BYTES,
)
async def apply_fleet(
    fleet: NamedDependency[Fleet],
    request: AnyRequest,
    dry_run: FromQuery[bool] = False,
    prune: FromQuery[bool] = False,
    allow_outage: FromQuery[bool] = False,
) -> Response[Applied]:
    """Make the fleet match a YAML or JSON file, and answer with the difference."""
    body = await request.body()
    envelope = decode(body, Envelope) if request.content_type[0] == ENVELOPE_TYPE else Envelope(body)
    desired = await asyncio.to_thread(reading.read_file, envelope.file)
    application = Application(
        desired,
        FILE_SOURCE,
        ChainMap(envelope.variables, os.environ),
        prune,
        allow_outage=allow_outage,
        hooks_dir=fleet.hooks_dir,
    )
    if dry_run:
        plan = await fleet.database.read(applying.preview, await fleet.feed.current(), application)
        return Response(Applied("dry_run", None, plan.diff), status_code=200)
    diff, job = await fleet.apply(application, actor(request))
    if job is None:
        return Response(Applied("unchanged", None, diff), status_code=200)
    return Response(Applied("accepted", job.id, diff), status_code=202)


@get("/fleet/schema", operation_id="fleet_schema")
async def fleet_schema() -> dict[str, Any]:
    """The JSON Schema of a fleet file."""
    return json_schema()


@post(
    "/maintenance",
    status_code=202,
    operation_id="start_maintenance",
    operation_class=takes(Maintenance),
    responses={200: ResponseSpec(MaintenanceAccepted, description="A dry run")},
)
async def start_maintenance(
    fleet: NamedDependency[Fleet], request: AnyRequest, dry_run: FromQuery[bool] = False
) -> Response[MaintenanceAccepted]:
    """Drain or resume the workers of a pool or with some labels, as one job."""
    wanted = await body_as(request, Maintenance)
    known = await fleet.feed.current()
    warning = (await fleet.with_circuits()).maintenance_warning(wanted)
    skipped = skipped_among((known.workers[worker_id] for worker_id in known.select(wanted)), wanted, actor(request))
    if dry_run:
        return Response(
            MaintenanceAccepted("dry_run", None, maintenance.select(known, wanted), warning, skipped), status_code=200
        )
    job, selected = await fleet.run(maintenance.start, known, wanted, actor(request))
    return Response(MaintenanceAccepted("accepted", job.id, selected, warning, skipped), status_code=202)


routes = Router("/", tags=["fleet"], route_handlers=[export_fleet, apply_fleet, fleet_schema, start_maintenance])
