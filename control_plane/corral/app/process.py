"""What the parts of one control plane process share."""

import asyncio
from collections.abc import Coroutine
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any

from corral.app.processes.member import Member
from corral.app.settings import Settings
from corral.dispatch.tokenizers import Tokenizers
from corral.engines.http import HttpPool
from corral.jobs.periodic import stop
from corral.store.database import Database
from corral.telemetry.metrics import Source

#: The intervals of frequent and of occasional background work.
TICK_SECS, RARELY_SECS = 1.0, 600.0


@dataclass(frozen=True)
class Process:
    """The stack is unwound at shutdown."""

    id: str
    settings: Settings
    database: Database
    http: HttpPool
    tokenizers: Tokenizers
    stack: AsyncExitStack
    #: Each part adds its metric sources.
    metrics: list[Source] = field(default_factory=list)
    #: Set if other processes serve the same port.
    member: Member | None = None

    @property
    def parts(self) -> set[str]:
        """With --router-processes, the supervisor has the jobs part, and its processes have the others."""
        parts = self.settings.parts
        return parts if self.settings.router_processes == 1 else parts - {"jobs"} if self.member else parts & {"jobs"}

    def run_in_background(self, *loops: Coroutine[Any, Any, Any]) -> None:
        self.stack.push_async_callback(stop, [asyncio.create_task(loop) for loop in loops])
