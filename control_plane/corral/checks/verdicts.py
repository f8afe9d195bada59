"""Deciding what a serving worker's failed check means: its own fault, the check's, or nobody's."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Concatenate, Protocol

from corral.checks import quarantine
from corral.checks.checker import Checker
from corral.checks.partners import ready_peers
from corral.checks.results import Result
from corral.domain.check_policy import ModelCheck
from corral.domain.checks import GENERATES
from corral.domain.snapshot import Snapshot
from corral.domain.workers import Worker
from corral.engines.base import Engine
from corral.store.database import P, T, Transaction

# A fault that is reaching all the workers has this long to show on the others.
_CONFIRM_SECS = 0.25
#: These may have an innocent cause: load, other hardware or other weights.
_DOUBTFUL = ("timeout", "refused", "disagrees")


class Writer(Protocol):
    def __call__(
        self, work: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> Awaitable[T]: ...


class Judge:
    def __init__(self, checker: Checker, snapshot: Callable[[], Snapshot], write: Writer) -> None:
        self._checker, self._snapshot, self._write = checker, snapshot, write

    async def judge(self, worker: Worker, result: Result) -> None:
        if result.code != "timeout":
            await asyncio.sleep(_CONFIRM_SECS)
            result = await self._checker.run(worker, result.asked)
        failure = result.failure
        if failure is None or await self._is_left_to_prober(worker, result):
            return
        is_silent = failure.code == "timeout"
        is_stalled = is_silent and any(
            one.suspicion == "stalled" for one in await self._checker.progress.traffic(worker)
        )
        if is_stalled and result.asked.check is GENERATES:
            await self._write(quarantine.take_out, self._snapshot(), worker, failure, "all")
            return
        peers = ready_peers(worker, failure.model, self._snapshot())
        is_sound_check = failure.code == "disagrees" or (
            failure.code != "no_majority" and await self._checker.some_peer_passes(worker, result.asked)
        )
        limit: quarantine.Limit = "half" if failure.code in _DOUBTFUL else "all_but_one"
        if is_sound_check and await self._write(quarantine.take_out, self._snapshot(), worker, failure, limit):
            return
        # If idle workers all time out, this process's own network may be at fault.
        if is_silent and (is_stalled or is_sound_check or not peers) and await self._has_hung(worker, result):
            await self._write(quarantine.take_out, self._snapshot(), worker, failure, "all")
        else:
            await self._write(
                quarantine.leave_in, self._snapshot(), worker, failure, is_check_suspected=not is_sound_check
            )

    async def _is_left_to_prober(self, worker: Worker, result: Result) -> bool:
        """An engine that is down needs no quarantine, unless requests are stuck on it."""
        progress = self._checker.progress
        if result.code == "timeout" and any(one.in_flight for one in await progress.traffic(worker)):
            return False
        return result.code == "unreachable" or not await progress.ask(worker, _is_healthy, otherwise=False)

    async def _has_hung(self, worker: Worker, timed_out: Result) -> bool:
        """A declared check may only be too long for its timeout."""
        if timed_out.asked.check is not GENERATES:
            timed_out = await self._checker.run(worker, ModelCheck(timed_out.asked.model, GENERATES))
        return timed_out.code == "timeout"


async def _is_healthy(engine: Engine) -> bool:
    await engine.check_health()
    return True
