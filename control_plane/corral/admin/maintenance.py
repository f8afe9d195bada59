"""/maintenance"""

from typing import Literal

from litestar import Response, post
from litestar.di import NamedDependency
from litestar.openapi import ResponseSpec
from litestar.params import FromQuery
from msgspec import Struct

from corral.admin.inputs import AnyRequest, actor, body_as, takes
from corral.domain import harm
from corral.domain.specs import Maintenance
from corral.fleet import maintenance
from corral.fleet.maintenance import Skipped, skipped_among
from corral.fleet.service import Fleet


class MaintenanceAccepted(Struct):
    status: Literal["accepted", "dry_run"]
    job_id: str | None
    worker_ids: list[str]
    warning: str | None
    #: Those of them that someone else has taken out of service, and that the job will leave alone.
    skipped: list[Skipped]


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
    warning = harm.maintenance_warning(await fleet.with_circuits(), wanted)
    skipped = skipped_among((known.workers[worker_id] for worker_id in known.select(wanted)), wanted, actor(request))
    if dry_run:
        return Response(
            MaintenanceAccepted("dry_run", None, maintenance.select(known, wanted), warning, skipped), status_code=200
        )
    job, selected = await fleet.run(maintenance.start, known, wanted, actor(request))
    return Response(MaintenanceAccepted("accepted", job.id, selected, warning, skipped), status_code=202)
