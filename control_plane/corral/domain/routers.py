"""What routers report, and what their reports prove about a drain."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from msgspec import Struct

from corral.domain.keys import PriorityClass
from corral.domain.workers import OpenRequest, Traffic

#: How many of the requests that hold a drain each router names.
MAX_NAMED_REQUESTS = 20
_IN_A_NOTE = 3


class QueueDepth(Struct, frozen=True, omit_defaults=True):
    """One model's requests: those at workers, and those that wait, by class."""

    running: int = 0
    interactive: int = 0
    standard: int = 0
    batch: int = 0

    @property
    def waiting(self) -> int:
        return self.interactive + self.standard + self.batch


class KeyDemand(Struct, frozen=True, array_like=True):
    priority: PriorityClass
    weight: float
    #: Those that run and those that wait.
    requests: float


class ModelDemand(QueueDepth, frozen=True, omit_defaults=True):
    #: By caller id, if the model has workers with a declared capacity for the routers to share.
    keys: dict[str, KeyDemand] = {}
    #: Whether a route has just passed the model over, because it has no replica yet.
    is_passed_over: bool = False

    def __add__(self, other: "ModelDemand") -> "ModelDemand":
        running, interactive, standard, batch = (
            getattr(self, name) + getattr(other, name) for name in QueueDepth.__struct_fields__
        )
        keys, is_passed_over = add_demands(self.keys, other.keys), self.is_passed_over or other.is_passed_over
        return ModelDemand(running, interactive, standard, batch, keys, is_passed_over)


def add_up(reports: Iterable[Mapping[str, ModelDemand]]) -> dict[str, ModelDemand]:
    total: dict[str, ModelDemand] = {}
    for report in reports:
        for model, demand in report.items():
            total[model] = total[model] + demand if model in total else demand
    return total


def add_demands(
    first: Mapping[str, KeyDemand], second: Mapping[str, KeyDemand], factor: float = 1
) -> dict[str, KeyDemand]:
    """`factor` scales the second's requests."""
    total = dict(first)
    for key, one in second.items():
        total[key] = KeyDemand(
            one.priority, one.weight, one.requests * factor + (total[key].requests if key in total else 0)
        )
    return total


@dataclass(frozen=True)
class RouterReport:
    """A router's snapshot revision and its traffic by worker id, both read at one instant."""

    revision: int
    traffic: Mapping[str, Traffic]
    #: That snapshot's stamp.
    stamp: str | None = None
    #: By model, for those that have requests.
    queues: Mapping[str, ModelDemand] = field(default_factory=dict)


@dataclass(frozen=True)
class RouterLease:
    id: str
    address: str
    revision: int
    until: float
    silent: bool
    in_flight: int


@dataclass(frozen=True)
class BlockingRouter:
    """A router that has not yet shown that it is done with a draining worker."""

    address: str
    in_flight: int
    silent: bool
    #: The oldest first.
    requests: tuple[OpenRequest, ...] = ()
    #: If not, its count is from before the drain, and requests may have begun or ended since.
    has_seen_drain: bool = False

    def describe(self, now: float) -> str:
        if self.silent:
            return f"the router at {self.address} has gone silent (if it is dead, see `corral routers dismiss`)"
        if self.in_flight:
            plural = "s" if self.in_flight > 1 else ""
            named = [f"{one.id} of {one.caller}, {max(now - one.started_at, 0):.0f} s old" for one in self.requests]
            examples = f" ({'; '.join(named[:_IN_A_NOTE])})" if named else ""
            return f"{self.in_flight} request{plural} in flight from the router at {self.address}{examples}"
        return f"the router at {self.address} has not yet confirmed the drain"
