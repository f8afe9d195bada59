"""What all routers together see of one worker."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import get_args

from corral.domain.workers import Activity, Circuit, Traffic

_CIRCUITS_BY_SEVERITY = get_args(Circuit)


@dataclass(frozen=True, slots=True)
class RouterTraffic:
    address: str
    silent: bool
    traffic: Traffic


@dataclass(frozen=True, slots=True)
class TotalTraffic:
    in_flight: int = 0
    requests_total: int = 0
    circuit: Circuit = "closed"
    #: The fault that opened that circuit.
    error: str | None = None
    #: The routers that are still reporting.
    routers: Sequence[RouterTraffic] = ()

    @property
    def learned_capacity(self) -> int | None:
        return total_capacity(router.traffic.activity for router in self.routers)

    @property
    def is_failing(self) -> bool:
        """If so, the worker does not count as serving."""
        return self.circuit != "closed"


def total_capacity(reports: Iterable[Activity]) -> int | None:
    """Routers that hear each other learn one capacity, and the others each learn their own part."""
    return round(sum((one.learned_capacity or 0) / (one.peers + 1) for one in reports)) or None


def total(reports: Sequence[RouterTraffic], past_requests: int = 0) -> TotalTraffic:
    """A silent router's requests may still be running, but its circuit says nothing about now."""
    live = [report for report in reports if not report.silent]
    worst = _worst_circuit([report.traffic for report in live])
    return TotalTraffic(
        sum(report.traffic.in_flight for report in reports),
        sum(report.traffic.requests_total for report in reports) + past_requests,
        worst.circuit if worst else "closed",
        worst.error if worst else None,
        live,
    )


def _worst_circuit(reports: Sequence[Traffic]) -> Traffic | None:
    """An idle router never closes its circuit, so that counts only until another router has had a success."""
    if not (tripped := [one for one in reports if one.circuit != "closed"]):
        return None
    succeeded_at = max((one.activity.succeeded_at for one in reports if one.circuit == "closed"), default=0)
    current = (one for one in tripped if one.activity.circuit_opened_at >= succeeded_at)
    return max(current, key=lambda one: _CIRCUITS_BY_SEVERITY.index(one.circuit), default=None)
