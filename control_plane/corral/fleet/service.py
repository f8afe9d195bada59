"""The fleet as the API sees it: commands and reads, in step with this process's router."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Concatenate, ParamSpec, TypeVar

from corral.domain.deployment_rights import DeploymentRights
from corral.domain.events import Event
from corral.domain.jobs import Job
from corral.domain.policies import PolicyName
from corral.domain.snapshot import Snapshot
from corral.domain.specs import Role
from corral.domain.traffic import TotalTraffic
from corral.domain.workers import Traffic
from corral.fleet import applying
from corral.fleet.feed import SnapshotFeed
from corral.fleetfile.diff import Diff
from corral.fleetfile.format import DesiredFleet
from corral.fleetfile.ownership import Options
from corral.hooks.programs import HooksDir
from corral.store import events, jobs, routers
from corral.store.calls import StoreUnavailable
from corral.store.database import Changes, Database, Transaction

P = ParamSpec("P")
T = TypeVar("T")

_EXPANSION_SECS = 20
_EXPANSION_POLL_SECS = 0.02
_EVENT_POLL_SECS = 1.0
_EVENT_BATCH = 500


@dataclass
class Fleet:
    database: Database
    feed: SnapshotFeed
    router_id: str
    own_traffic: Callable[[str], Traffic]
    default_policies: Mapping[Role, PolicyName]
    drain_timeout_secs: float
    hooks_dir: HooksDir = field(default_factory=HooksDir)
    #: By this process's own flags.
    deployment_rights: DeploymentRights = field(default_factory=DeploymentRights)
    stopping: asyncio.Event = field(default_factory=asyncio.Event)
    #: Set once the workers from the flags and the fleet file have been accepted.
    started: asyncio.Event = field(default_factory=asyncio.Event)
    _followers: set[asyncio.Event] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.database.on_commit(self._on_commit)

    @property
    def is_stopping(self) -> bool:
        return self.stopping.is_set()

    async def read(self, query: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """This process's router is at least as current as the result."""
        result = await self.database.read(query, *args, **kwargs)
        await self.feed.current()
        return result

    async def run(self, command: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """On return the command is committed, and this process's router acts on it."""
        result = await self.database.write(command, *args, **kwargs)
        # The command stands even if the snapshot cannot be read just now.
        with suppress(StoreUnavailable):
            await self.feed.current()
        return result

    def application(self, desired: DesiredFleet, options: Options, **fields: Any) -> applying.Application:
        """With what this process's flags allow."""
        allowed: dict[str, Any] = {"hooks_dir": self.hooks_dir, "deployment_rights": self.deployment_rights}
        return applying.Application(desired, options, **allowed, **fields)

    async def apply(self, application: applying.Application, actor: str) -> tuple[Diff, Job | None]:
        """Waits a while for the job to expand, so that what it adds is listed on return."""
        diff, job = await self.run(applying.apply, await self.with_circuits(), application, actor)
        with suppress(TimeoutError, StoreUnavailable):
            async with asyncio.timeout(_EXPANSION_SECS):
                while job and job.is_open and job.steps["expand_workers"].state != "succeeded":
                    await asyncio.sleep(_EXPANSION_POLL_SECS)
                    job = await self.database.read(jobs.require, job.id)
                await self.feed.current()
        return diff, job

    async def traffic(self) -> Callable[[str], TotalTraffic]:
        """A look-up, by worker id, of the traffic from all routers together."""
        look_up = await self.database.read(routers.total_traffic, self.router_id)
        return cache(lambda worker_id: look_up(worker_id, self.own_traffic(worker_id)))

    async def with_circuits(self, traffic: Callable[[str], TotalTraffic] | None = None) -> Snapshot:
        """The current snapshot, with the workers whose circuits are open marked."""
        traffic, snapshot = traffic or await self.traffic(), await self.feed.current()
        failing = {worker_id for worker_id in snapshot.workers if traffic(worker_id).is_failing}
        return replace(snapshot, failing=failing) if failing else snapshot

    async def follow_events(self, after: int) -> AsyncIterator[list[Event]]:
        """Batches of new events, empty while nothing happens, until the process stops."""
        news, cursor = asyncio.Event(), events.EventCursor(after)
        self._followers.add(news)
        try:
            while not self.is_stopping:
                news.clear()
                batch: list[Event] = []
                with suppress(StoreUnavailable):
                    cursor, batch = await self.read(events.after, cursor, _EVENT_BATCH)
                yield batch
                if not batch:
                    with suppress(TimeoutError):
                        await asyncio.wait_for(news.wait(), _EVENT_POLL_SECS)
        finally:
            self._followers.remove(news)

    def _on_commit(self, changes: Changes) -> None:
        if changes.events:
            for follower in self._followers:
                follower.set()
