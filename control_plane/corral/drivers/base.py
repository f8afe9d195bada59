"""What the deployment controller needs of a place where replicas run."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from corral.domain.deployment_specs import DeploymentSpec
from corral.domain.deployments import Deployment, DriverName
from corral.domain.specs import Role

#: How much of the end of a log is shown.
LOG_TAIL_BYTES = 64 << 10


class CannotStart(Exception):
    """Nothing was started. The message says what to change."""


@dataclass(frozen=True)
class Launch:
    #: The replica's.
    name: str
    deployment: Deployment
    spec: DeploymentSpec
    role: Role
    #: The variables that the fleet takes secrets from.
    secret_variables: Collection[str] = ()


@dataclass(frozen=True)
class Instance:
    """A replica's process or pod. It is `terminating` once someone has begun to stop it."""

    state: Literal["pending", "running", "terminating", "exited"]
    url: str | None = None
    bootstrap_port: int | None = None
    pid: int | None = None
    gpus: tuple[str, ...] = ()
    #: What it waits for, or how it ended.
    note: str | None = None


@dataclass(frozen=True)
class Observation:
    #: By the replica's name.
    instances: dict[str, Instance] = field(default_factory=dict)
    #: By deployment: why its instances cannot be seen. Nothing may be concluded from their absence.
    errors: dict[str, str] = field(default_factory=dict)


class Driver(ABC):
    """Each call may be repeated, also by another process after a crash."""

    name: ClassVar[DriverName]
    poll_secs: ClassVar[float]
    #: The engines or the namespaces that its flag lists.
    allowed: tuple[str, ...] = ()

    @abstractmethod
    async def observe(self, deployments: Sequence[Deployment]) -> Observation:
        """Every instance that `start` has made and `stop` has not finished with, and no other."""

    @abstractmethod
    async def start(self, launch: Launch) -> None:
        """Never makes a second instance of one name. Raises `CannotStart`."""

    @abstractmethod
    async def stop(self, name: str) -> None:
        """Does not wait. It is called in each round, until the instance is no longer observed."""

    @abstractmethod
    async def read_log(self, name: str) -> str | None:
        """Its end, or None if it cannot be read."""
