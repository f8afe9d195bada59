"""Discovery's problems as a gauge. They are read from the registry, since another process may have found them."""

from collections.abc import Iterator
from typing import get_args

from corral.store import discovery
from corral.store.database import Database
from corral.telemetry.metrics import Metric, gauge


class ProblemCounts:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._scopes: list[str] = []

    async def refresh(self) -> None:
        self._scopes = [problem.scope for problem in await self._database.read(discovery.standing_problems)]

    def metrics(self) -> Iterator[Metric]:
        yield gauge(
            "corral_discovery_problems",
            "Problems of Kubernetes discovery, as the overview lists them.",
            ("scope",),
            {(scope,): self._scopes.count(scope) for scope in get_args(discovery.Scope)},
        )
