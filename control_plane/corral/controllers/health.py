"""The health prober. It writes only changes of health."""

import asyncio
import logging
import random
import time
from dataclasses import dataclass
from typing import NoReturn

import msgspec

from corral.controllers.base import Controller, LeaseLost
from corral.domain.engine_errors import EngineError
from corral.domain.engine_reports import EngineInfo
from corral.domain.errors import CorralError
from corral.domain.workers import Worker
from corral.engines import catalog
from corral.engines.detection import DESCRIBE_TIMEOUT_SECS, deadline
from corral.engines.http import HttpPool
from corral.fleet import commands
from corral.fleet.feed import SnapshotFeed
from corral.jobs.periodic import repeat, stop
from corral.store import events, workers
from corral.store.calls import StoreUnavailable
from corral.store.database import Database, Transaction

log = logging.getLogger(__name__)

_RECONCILE_SECS = 0.5
_RECHECK_SECS = 1.0
_FIRST_PROBE_SECS = 5.0


class HealthSettings(msgspec.Struct, frozen=True):
    """The settings, under the names by which a worker's `health` overrides them."""

    timeout_secs: float
    check_interval_secs: float
    success_threshold: int
    failure_threshold: int
    disable_health_check: bool
    info_interval_secs: float
    probes_per_sec: float

    def for_worker(self, worker: Worker) -> "HealthSettings":
        return msgspec.structs.replace(self, **msgspec.to_builtins(worker.spec.health))


@dataclass
class _Streak:
    hits: int = 0
    misses: int = 0
    #: None when the engine may have been replaced since it was last asked for its models.
    described_at: float | None = None


class Prober(Controller):
    lease = "prober"

    def __init__(
        self, database: Database, feed: SnapshotFeed, http: HttpPool, settings: HealthSettings, holder: str
    ) -> None:
        super().__init__(database, holder)
        self._feed = feed
        self._http = http
        self._settings = settings
        #: The snapshot's count at the last round. None before the first round under this lease.
        self._rollbacks: int | None = None
        self._watches: dict[str, tuple[Worker, asyncio.Task[None]]] = {}

    async def lead(self) -> NoReturn:
        self._rollbacks = None
        try:
            await repeat(self._reconcile, _RECONCILE_SECS)
        finally:
            await stop([watch for _, watch in self._watches.values()])

    async def _reconcile(self) -> None:
        fleet, rollbacks = self._feed.snapshot.workers, self._feed.snapshot.rollbacks
        # After a takeover or a restore the stored facts may be stale, so every engine is described again.
        is_restart, self._rollbacks = self._rollbacks != rollbacks, rollbacks
        for worker_id, (watched, watch) in list(self._watches.items()):
            now = fleet.get(worker_id)
            if is_restart or watch.done() or not (now is watched or (now and _watched_alike(now, watched))):
                watch.cancel()
                del self._watches[worker_id]
            elif now is not watched:
                self._watches[worker_id] = now, watch
        for worker_id in fleet.keys() - self._watches.keys():
            if _is_watched(worker := fleet[worker_id]):
                # A worker that has just been registered has just been described.
                is_new = not is_restart and worker.generation == 1
                streak = _Streak(described_at=time.monotonic() if is_new else None)
                self._watches[worker_id] = worker, asyncio.create_task(self._watch(worker, streak))

    async def _watch(self, watched: Worker, streak: _Streak) -> None:
        settings = self._settings.for_worker(watched)
        # Spread out, so that a restart does not probe the whole fleet at once.
        first = max(min(settings.check_interval_secs, _FIRST_PROBE_SECS), self._round_secs(watched))
        await asyncio.sleep(first * random.uniform(0.5, 1.0))
        while (worker := self._feed.snapshot.workers.get(watched.id)) and worker.lifecycle == "active":
            started = time.monotonic()
            try:
                await self._probe(worker, settings, streak)
            except (StoreUnavailable, LeaseLost):
                pass  # each is logged where it is found, and the next probe writes again
            except Exception as error:
                log.error("Probing %s failed: %s", worker.spec.url, error, exc_info=not isinstance(error, CorralError))
            # A result that disagrees with the stored health is confirmed or refuted quickly.
            in_doubt = 0 < streak.misses < settings.failure_threshold or 0 < streak.hits < settings.success_threshold
            pause = max(settings.check_interval_secs, self._round_secs(worker)) * random.uniform(0.8, 1.0)
            await asyncio.sleep(min(pause, _RECHECK_SECS if in_doubt else pause) - (time.monotonic() - started))

    def _round_secs(self, worker: Worker) -> float:
        """How long the whole fleet takes to probe, at a rate that leaves this process time for its other work."""
        is_exempt = worker.spec.health.check_interval_secs is not None
        return 0 if is_exempt else len(self._feed.snapshot.workers) / self._settings.probes_per_sec

    async def _probe(self, worker: Worker, settings: HealthSettings, streak: _Streak) -> None:
        try:
            info = None if settings.disable_health_check else await self._ask(worker, settings, streak)
        except EngineError as error:
            streak.hits, streak.misses, streak.described_at = 0, streak.misses + 1, None
            if streak.misses >= settings.failure_threshold and worker.health_error != error.message:
                await self.write(_set_health, worker, error.message)
                if error.status in (401, 403):  # the engine may by now want the key that it refused earlier
                    await self.write(commands.retry_failed_update, worker.id)
            return
        streak.hits, streak.misses = streak.hits + 1, 0
        if info and commands.needs_refresh(worker, info):
            await self.write(commands.refresh, worker, info, settings.info_interval_secs)
        elif worker.health_error and worker.models and streak.hits >= settings.success_threshold:
            await self.write(_set_health, worker, None)

    async def _ask(self, worker: Worker, settings: HealthSettings, streak: _Streak) -> EngineInfo | None:
        """Check health, and return the engine's description if one is due."""
        assert worker.facts
        async with catalog.connect(worker.endpoint, worker.facts.runtime_type, self._http) as engine:
            async with deadline(settings.timeout_secs):
                await engine.check_health()
            is_fresh = streak.described_at and time.monotonic() - streak.described_at < settings.info_interval_secs
            if is_fresh and not worker.health_error:
                return None
            async with deadline(max(settings.timeout_secs, DESCRIBE_TIMEOUT_SECS)):
                info = await engine.describe()
        streak.described_at = time.monotonic()
        return info


def _is_watched(worker: Worker) -> bool:
    return worker.lifecycle == "active" and not worker.key_lost


def _watched_alike(now: Worker, before: Worker) -> bool:
    return _is_watched(now) and (now.generation, now.spec.health) == (before.generation, before.spec.health)


def _set_health(tx: Transaction, probed: Worker, error: str | None) -> None:
    worker = workers.get(tx, probed.id)
    if worker is None or worker.health_error == error:
        return
    # After a restore, the same generation can belong to another spec.
    if (worker.generation, worker.endpoint) != (probed.generation, probed.endpoint):
        return
    workers.update(tx, worker.id, health_error=error)
    if error is None:
        events.record(tx, "worker.ready", f"{worker.spec.url} is ready again", worker_id=worker.id)
    elif worker.health_error is None:
        events.record(tx, "worker.not_ready", f"{worker.spec.url} is not ready: {error}", worker_id=worker.id)
