"""The history of applied fleet files."""

from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from corral.domain.jobs import JobState


class FleetText(Struct, frozen=True):
    name: str
    text: str


@dataclass(frozen=True)
class Apply:
    number: int
    at: float
    source: str
    actor: str
    message: str | None
    #: Its counts of changes, in words. Empty if it changed nothing.
    summary: str
    job_id: str | None
    #: The number of the apply that it went back to.
    rollback_to: int | None
    state: JobState


@dataclass(frozen=True)
class ApplyContent:
    files: list[FleetText]
    diff: dict[str, Any]
