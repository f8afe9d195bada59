"""Measuring each deployment's load from the routers' reports, and changing its numbers of replicas."""

import asyncio
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import NoReturn

from corral.controllers.base import Controller
from corral.domain.autoscaling import ASSUMED_CAPACITY, Decision, Load, Scaler
from corral.domain.deployment_specs import Autoscaling
from corral.domain.deployment_status import DeploymentState
from corral.domain.deployments import Deployment
from corral.domain.routers import ModelDemand
from corral.domain.snapshot import Snapshot
from corral.domain.specs import Role
from corral.domain.traffic import total_capacity
from corral.domain.workers import Traffic
from corral.fleet import deployment_commands
from corral.fleet.feed import SnapshotFeed
from corral.store import deployment_load, deployments, queues, routers, snapshots
from corral.store.calls import StoreUnavailable
from corral.store.database import Database, Transaction
from corral.store.deployment_load import SLOT_SECS, LoadPoint

_LOOK_SECS = 0.5
# Of a role's slots. With fewer in use, requests that wait are waiting for another role.
_FULL = 0.9

#: By worker id, then by router id.
_Reports = Mapping[str, Mapping[str, Traffic]]


@dataclass
class _Watch:
    """What is remembered of one deployment. After a restart it begins afresh, which only delays a scale-down."""

    #: When it last had a request, or was starting replicas.
    active_at: float
    scalers: dict[Role, Scaler] = field(default_factory=dict)


class Autoscaler(Controller):
    lease = "autoscaler"

    def __init__(self, database: Database, feed: SnapshotFeed, holder: str) -> None:
        super().__init__(database, holder)
        self._feed = feed
        self._watches: dict[str, _Watch] = {}
        self._last: tuple[float, _Reports] | None = None
        self._slot = 0

    async def lead(self) -> NoReturn:
        self._watches, self._last = {}, None
        while True:
            if self._feed.snapshot.deployments:
                with suppress(StoreUnavailable):
                    await self._look()
            await asyncio.sleep(_LOOK_SECS)

    async def _look(self) -> None:
        states, reports, depths = await self._database.read(_read, self._feed.snapshot)
        last, now = self._last, time.monotonic()
        self._last = now, reports
        if last is None:
            return
        self._watches = {
            uid: self._watches.get(uid) or _Watch(now if any(state.deployment.wanted.values()) else -math.inf)
            for uid, state in states.items()
        }
        decisions: list[tuple[Deployment, Role, Decision]] = []
        points, slot = [], int(time.time()) // SLOT_SECS
        for uid, state in states.items():
            deployment, watch = state.deployment, self._watches[uid]
            queued = [depths.get(model, ModelDemand()) for model in deployment.in_force.expected_models]
            waiting, span = sum(one.waiting + one.is_passed_over for one in queued), Load(now, now - last[0])
            loads = {
                role: _load(state, role, replace(span, waiting=waiting), last[1], reports) for role in deployment.wanted
            }
            decisions += _decide(state, watch, loads, now, has_waiting=waiting > 0)
            for role, load in loads.items():
                work, wanted = round(watch.scalers[role].work, 3), deployment.wanted[role]
                points.append(LoadPoint(deployment.name, slot, role, work, load.waiting, wanted, load.ready))
        for deployment, role, decision in decisions:
            await self.write(deployment_commands.autoscale, deployment, role, decision.replicas, decision.reason)
        if slot != self._slot:
            await self.write(deployment_load.add, slot, points)
            self._slot = slot


def _read(tx: Transaction, known: Snapshot) -> tuple[dict[str, DeploymentState], _Reports, dict[str, ModelDemand]]:
    workers = snapshots.load(tx, known).workers
    states = {one.uid: deployments.state_of(tx, one, workers) for one in deployments.every(tx).values()}
    reports: dict[str, dict[str, Traffic]] = {}
    for (worker_id, router_id), one in routers.traffic_of(tx, [w.id for w in workers.values() if w.replica_of]).items():
        reports.setdefault(worker_id, {})[router_id] = one
    return states, reports, queues.totals(tx)


def _load(state: DeploymentState, role: Role, span: Load, before: _Reports, now: _Reports) -> Load:
    """`span` has the times, and the requests that wait for the deployment's model."""
    requests, work_secs, queued_secs, running, capacities = 0, 0.0, 0.0, 0, []
    for worker in filter(None, map(state.worker_of, state.of(role))):
        reports = now.get(worker.id, {})
        for router_id, traffic in reports.items():
            earlier = before.get(worker.id, {}).get(router_id, Traffic())
            requests += max(traffic.requests_total - earlier.requests_total, 0)
            work_secs += max(traffic.activity.work_secs - earlier.activity.work_secs, 0)
            queued_secs += max(traffic.activity.queued_secs - earlier.activity.queued_secs, 0)
            running += traffic.in_flight
        capacities.append(worker.spec.capacity or total_capacity(one.activity for one in reports.values()))
    declared, known = state.deployment.in_force.spec.by_role[role].capacity, list(filter(None, capacities))
    capacity = declared or (fmean(known) if known else None)
    ready = state.count_ready(role)
    is_full = capacity is not None and running >= _FULL * capacity * ready
    waiting = span.waiting if role == "regular" or (role != "encode" and is_full) else 0
    # An encode or prefill leg stays open while it waits for other roles, so their number says little.
    capacity = capacity or ASSUMED_CAPACITY if role in ("regular", "decode") else declared
    return Load(span.at, span.secs, requests, work_secs, queued_secs, running, waiting, ready, capacity)


def _decide(
    state: DeploymentState, watch: _Watch, loads: Mapping[Role, Load], now: float, *, has_waiting: bool
) -> Iterator[tuple[Deployment, Role, Decision]]:
    deployment, wanted = state.deployment, state.deployment.wanted
    # A start may take longer than `idle_secs`, and must not count as idle time.
    is_short = any(wanted[role] and not load.ready for role, load in loads.items())
    is_starting = (is_short and state.routing.holds_requests) or (any(wanted.values()) and deployment.phase is not None)
    if has_waiting or is_starting or any(load.requests or load.running for load in loads.values()):
        watch.active_at = now
    for role, load in loads.items():
        scaler, limits = watch.scalers.setdefault(role, Scaler()), deployment.in_force.spec.by_role[role].replicas
        scaler.observe(load)
        if deployment.is_removing or not isinstance(limits, Autoscaling):
            continue
        if decision := scaler.decide(limits, wanted[role], now - watch.active_at):
            yield deployment, role, decision
