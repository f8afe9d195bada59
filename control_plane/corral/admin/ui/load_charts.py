"""A deployment's load against its replicas, for each role."""

from collections.abc import Iterable, Sequence

from corral.admin.ui.charts import POINTS, Chart, line_chart
from corral.admin.ui.templating import number
from corral.domain.specs import Role
from corral.store import deployment_load
from corral.store.database import Transaction
from corral.store.deployment_load import SLOT_SECS, LoadPoint

#: The slots that one point covers, by the range's name.
RANGES = {"15 min": 1, "1 h": 4, "6 h": 24}


def read(tx: Transaction, name: str, roles: Iterable[Role], width: int) -> list[Chart]:
    found = deployment_load.since(tx, name, (POINTS * width + 1) * SLOT_SECS)
    # A slot is recorded a moment after it begins.
    end = max([int(tx.now) // SLOT_SECS, *(one.slot + 1 for one in found)])
    first = end - POINTS * width
    times = [(first + (index + 1) * width - 1) * SLOT_SECS for index in range(POINTS)]
    charts = []
    for role in roles:
        points: list[list[LoadPoint]] = [[] for _ in range(POINTS)]
        for one in found:
            if one.role == role and one.slot >= first:
                points[(one.slot - first) // width].append(one)
        series = {"load": _peaks(points, "work"), "ready": _peaks(points, "ready"), "wanted": _peaks(points, "wanted")}
        suffix = "" if role == "regular" else f": {role}"
        charts.append(line_chart(f"Load and replicas{suffix}", times, series, number))
        charts.append(line_chart(f"Waiting requests{suffix}", times, {"waiting": _peaks(points, "waiting")}, number))
    return charts


def _peaks(points: list[list[LoadPoint]], field: str) -> Sequence[float | None]:
    return [max((getattr(one, field) for one in point), default=None) for point in points]
