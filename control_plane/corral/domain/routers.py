"""What routers report, and what their reports prove about a drain."""

from collections.abc import Mapping
from dataclasses import dataclass

from corral.domain.workers import Traffic


@dataclass(frozen=True)
class RouterReport:
    """A router's snapshot revision and its traffic by worker id, both read at one instant."""

    revision: int
    traffic: Mapping[str, Traffic]
    #: That snapshot's stamp.
    stamp: str | None = None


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

    def __str__(self) -> str:
        if self.silent:
            return f"the router at {self.address} has gone silent (if it is dead, see `corral routers dismiss`)"
        if self.in_flight:
            plural = "s" if self.in_flight > 1 else ""
            return f"{self.in_flight} request{plural} in flight from the router at {self.address}"
        return f"the router at {self.address} has not yet confirmed the drain"
