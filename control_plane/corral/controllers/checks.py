"""Checking the workers that are in service: on a schedule, on a router's suspicion, and to release them."""

import asyncio
import logging
import random
import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import NoReturn

from corral.checks import quarantine
from corral.checks.checker import Checker
from corral.checks.results import Result
from corral.checks.schedule import Schedule
from corral.checks.verdicts import Judge
from corral.controllers.base import Controller, LeaseLost
from corral.domain.check_policy import ModelCheck
from corral.domain.checks import GENERATES, CheckFailure
from corral.domain.snapshot import Snapshot
from corral.domain.workers import Suspicion, Worker
from corral.fleet.feed import SnapshotFeed
from corral.jobs.periodic import repeat, stop
from corral.store import events, routers
from corral.store.calls import StoreUnavailable
from corral.store.database import Database

log = logging.getLogger(__name__)

_RECONCILE_SECS = 0.5
_SOON_SECS = 2.0
# A large idle fleet gets the built-in check less often, so that this process has time for its other work.
_MAX_BUILTIN_PER_SEC = 10
# Before a check whose partner was at fault is tried again.
_RETRY_SECS = 15.0
# Between hang checks of a worker that stays silent.
_STALL_GAP_SECS = 15.0
_SUSPICIONS: dict[Suspicion, str] = {
    "errors": "fails more requests than its peers",
    "empty": "gives more empty answers than its peers",
    "runaway": "gives much longer answers than its peers",
    "slow": "is much slower to answer than its peers",
}


class CheckScheduler(Controller):
    lease = "checks"

    def __init__(self, database: Database, feed: SnapshotFeed, checker: Checker, *, probes: bool, holder: str) -> None:
        """Without `probes`, a worker gets only declared checks once it is in service."""
        super().__init__(database, holder)
        self._feed, self._checker, self._probes = feed, checker, probes
        self._judge = Judge(checker, lambda: feed.snapshot, self.write)
        self._followed: dict[str, tuple[Schedule, asyncio.Task[None]]] = {}
        self._reconciled: Snapshot | None = None

    async def lead(self) -> NoReturn:
        self._followed, self._reconciled = {}, None
        try:
            await repeat(self._reconcile, _RECONCILE_SECS)
        finally:
            await stop([task for _, task in self._followed.values()])

    async def _reconcile(self) -> None:
        if (snapshot := self._feed.snapshot) is not self._reconciled:
            self._follow(snapshot, self._reconciled)
            self._reconciled = snapshot
        for worker_id, suspicion in (await self._database.read(routers.suspects)).items():
            if worker_id in self._followed and not self._followed[worker_id][0].worker.quarantine:
                self._followed[worker_id][0].suspect(suspicion)

    def _follow(self, snapshot: Snapshot, before: Snapshot | None) -> None:
        has_new_settings = before is None or before.model_settings != snapshot.model_settings
        for worker_id in self._followed.keys() - snapshot.workers.keys():
            self._followed.pop(worker_id)[1].cancel()
        has_new_peers = False
        for worker in snapshot.workers.values():
            schedule, task = self._followed.get(worker.id, (None, None))
            if schedule and schedule.worker is worker and not has_new_settings:
                continue
            has_new_peers |= worker.status == "ready" and not (schedule and schedule.worker.status == "ready")
            is_serving = worker.lifecycle == "active" and not worker.key_lost
            checks = self._checker.policy.checks_of(worker, snapshot) if is_serving else []
            if schedule and is_serving and _is_same(schedule.worker, worker) and schedule.checks == checks:
                self._update(schedule, worker)
                continue
            if task:
                self._followed.pop(worker.id)[1].cancel()
            if is_serving:
                # Its `verify` may have run the checks as they were before the new settings.
                is_verified = not has_new_settings and not (schedule and _is_same(schedule.worker, worker))
                self._start(Schedule(worker, checks), is_verified=is_verified)
        for schedule, _ in self._followed.values() if has_new_peers else ():
            if schedule.lacking_peers:
                schedule.check_soon(
                    [asked for asked in schedule.checks if asked.key in schedule.lacking_peers], _SOON_SECS
                )

    def _start(self, schedule: Schedule, *, is_verified: bool) -> None:
        worker, now = schedule.worker, time.monotonic()
        scheduled = [asked for asked in schedule.checks if asked.check is not GENERATES or self._is_probed(worker)]
        schedule.due = {asked.key: now + self._interval(asked) * random.uniform(0.5, 1) for asked in scheduled}
        spread_secs = max(_SOON_SECS, len(self._feed.snapshot.workers) / _MAX_BUILTIN_PER_SEC)
        if worker.spec.worker_type != "regular" or worker.failing_check:  # the first may have had no partners
            schedule.check_soon(scheduled, spread_secs)
        elif not is_verified:
            schedule.check_soon([asked for asked in scheduled if asked.check is not GENERATES], spread_secs)
        else:  # it may have had no peers
            schedule.check_soon([asked for asked in scheduled if asked.check.compare], spread_secs)
        self._followed[worker.id] = schedule, asyncio.create_task(self._keep(schedule))

    def _update(self, schedule: Schedule, worker: Worker) -> None:
        before, schedule.worker = schedule.worker, worker
        # Its engine may have been replaced, or has failed the check of a refresh.
        if (before.health_error and not worker.health_error) or (worker.job_error and not before.job_error):
            schedule.progress = sys.maxsize  # what it served before says nothing of it now
            schedule.forget_suspicion()
            schedule.check_soon([asked for asked in schedule.checks if asked.key in schedule.due], 0)

    async def _keep(self, schedule: Schedule) -> None:
        async with asyncio.TaskGroup() as loops:
            for work in (self._next_round, self._next_stall):
                loops.create_task(self._repeat(work, schedule))

    async def _repeat(self, work: Callable[[Schedule], Awaitable[None]], schedule: Schedule) -> None:
        while True:
            try:
                await work(schedule)
            except Exception as error:
                if not isinstance(error, StoreUnavailable | LeaseLost):  # each is logged where it is found
                    log.exception("Checking %s failed", schedule.worker.spec.url)
                await asyncio.sleep(_SOON_SECS)

    async def _next_stall(self, schedule: Schedule) -> None:
        schedule.stalled.clear()
        await schedule.stalled.wait()
        worker = await self._current(schedule)
        if worker and not worker.quarantine and (asked := self._checker.policy.hang_check(worker, self._feed.snapshot)):
            result = await self._checker.run(worker, asked)
            await self._act(schedule, worker, [result])
            if result.failure and not schedule.is_in_quarantine_pause:
                schedule.wake_up.set()  # to begin the tries at releasing it
            await asyncio.sleep(_SOON_SECS if result.failure else _STALL_GAP_SECS)

    async def _next_round(self, schedule: Schedule) -> None:
        worker = self._feed.snapshot.workers.get(schedule.worker.id)
        if worker is None or worker.lifecycle != "active":
            await asyncio.sleep(_RECONCILE_SECS)  # until this task is cancelled
            return
        failure = worker.failing_check.failure if worker.failing_check else None
        if failure and not any(
            asked.key == (failure.model, failure.check) for asked in self._with_hang_check(schedule)
        ):
            await self._clear(worker)
        elif failure and worker.quarantine:
            await self._try_release(schedule, failure)
        else:
            await schedule.sleep(min(schedule.due.values()) - time.monotonic() if schedule.due else None)
            await self._check(schedule)

    async def _check(self, schedule: Schedule) -> None:
        suspicion, now = schedule.suspicion, time.monotonic()
        due = [asked for asked in schedule.checks if schedule.due.get(asked.key, now + 1) <= now]
        schedule.due |= {asked.key: now + self._interval(asked) for asked in due}
        try:
            if (worker := await self._current(schedule)) is None or worker.health_error or worker.quarantine:
                return
            if suspicion:
                due = [asked for asked in schedule.checks if asked.key in schedule.due]
            elif any(asked.check is GENERATES for asked in due) and await self._has_served(schedule, worker):
                due = [asked for asked in due if asked.check is not GENERATES]
            if worker.failing_check:  # it may be the hang check, which has no schedule
                due += [one for one in self._with_hang_check(schedule) if worker.fails(*one.key) and one not in due]
            results = await self._checker.run_all(worker, due)
            await self._act(schedule, worker, results)
            if suspicion and results and not any(result.failure for result in results):
                await self._record_false_alarm(schedule, worker, _SUSPICIONS[suspicion])
        finally:
            if suspicion:
                schedule.suspicion, schedule.suspected_at = None, time.monotonic()

    async def _act(self, schedule: Schedule, worker: Worker, results: Sequence[Result]) -> None:
        for result in results:
            (schedule.lacking_peers.add if result.lacks_peers else schedule.lacking_peers.discard)(result.asked.key)
            if result.outcome == "no_partners" and result.asked.key in schedule.due:
                schedule.due[result.asked.key] = time.monotonic() + (
                    _RETRY_SECS if result.failed_worker_id else _SOON_SECS
                )
        if any(worker.fails(*result.asked.key) and result.outcome in ("passed", "skipped") for result in results):
            await self._clear(worker)
        for result in results:
            if result.failure and (current := await self._current(schedule)) and not current.quarantine:
                await self._judge.judge(current, result)
                await self._feed.current()

    async def _try_release(self, schedule: Schedule, failure: CheckFailure) -> None:
        checks = self._with_hang_check(schedule)
        schedule.wake_up.clear()
        schedule.is_in_quarantine_pause = True
        await schedule.sleep(schedule.next_pause())  # which a restart of its engine cuts short
        schedule.is_in_quarantine_pause = False
        if (worker := await self._current(schedule)) is None or worker.health_error or not worker.quarantine:
            return
        wanted = [asked for asked in checks if asked in schedule.checks or asked.key == (failure.model, failure.check)]
        results = await self._checker.run_all(worker, wanted)
        if again := next((result.failure for result in results if result.failure), None):
            if again.code != "unreachable":
                await self.write(quarantine.keep_out, worker, again)
        elif all(result.outcome != "busy" for result in results) and any(_disproves(one, failure) for one in results):
            await self._clear(worker)
            schedule.due = {a.key: time.monotonic() + self._interval(a) for a in checks if a.key in schedule.due}
            schedule.forget_suspicion()

    async def _clear(self, worker: Worker) -> None:
        await self.write(quarantine.clear, self._feed.snapshot, worker)
        await self._feed.current()

    async def _record_false_alarm(self, schedule: Schedule, worker: Worker, suspicion: str) -> None:
        schedule.false_alarms += 1
        if schedule.false_alarms == 2:  # once may be chance
            message = f"{worker.spec.url} {suspicion}. It passes its checks, and so stays in service"
            await self.write(events.record, "worker.suspect", message, worker_id=worker.id)

    async def _current(self, schedule: Schedule) -> Worker | None:
        """As the database has it now, so that a worker that has just been drained gets no check."""
        worker = (await self._feed.current()).workers.get(schedule.worker.id)
        return worker if worker and worker.lifecycle == "active" and _is_same(schedule.worker, worker) else None

    async def _has_served(self, schedule: Schedule, worker: Worker) -> bool:
        """Real answers show that it generates, as well as the built-in check would."""
        progress = sum(one.activity.progress for one in await self._checker.progress.traffic(worker))
        before, schedule.progress = schedule.progress, progress
        return progress > before

    def _with_hang_check(self, schedule: Schedule) -> list[ModelCheck]:
        hang_check = self._checker.policy.hang_check(schedule.worker, self._feed.snapshot)
        is_new = hang_check is not None and all(asked.key != hang_check.key for asked in schedule.checks)
        return [*schedule.checks, hang_check] if hang_check and is_new else schedule.checks

    def _is_probed(self, worker: Worker) -> bool:
        is_disabled = worker.spec.health.disable_health_check
        return self._probes if is_disabled is None else not is_disabled

    def _interval(self, asked: ModelCheck) -> float:
        least = len(self._feed.snapshot.workers) / _MAX_BUILTIN_PER_SEC if asked.check is GENERATES else 0
        return max(asked.check.every_secs, least)


def _is_same(one: Worker, other: Worker) -> bool:
    return (one.generation, one.facts, one.spec.health) == (other.generation, other.facts, other.spec.health)


def _disproves(result: Result, failure: CheckFailure) -> bool:
    """A check that could not be run, or compared, says nothing for the worker."""
    is_same_check = result.asked.key == (failure.model, failure.check)
    was_outvoted = failure.code in ("disagrees", "no_majority")
    return is_same_check and result.answer is not None and not (was_outvoted and result.lacks_peers)
