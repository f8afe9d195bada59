"""A replica's life: from its instance to a registered worker, and through a drain to its end."""

from dataclasses import dataclass

import click
from msgspec.structs import replace

from corral.domain.deployment_status import DeploymentState
from corral.domain.deployments import Failure, Replica
from corral.domain.keys import SYSTEM, UP_COMMAND
from corral.domain.specs import DEFAULT_POOL, DEPLOYMENT_SOURCE, UP_SOURCE, DrainOptions, ModelSpec, WorkerSpec
from corral.domain.workers import ReplicaOf, Worker
from corral.drivers import presets
from corral.drivers.base import Instance
from corral.fleet import commands
from corral.store import events, jobs, replicas, workers
from corral.store.database import Transaction
from corral.workflows.definitions import REMOVE

#: A replica that has served, and has not been ready for this long, is replaced.
UNREADY_SECS = 120.0
#: One that has been ready for this long ends a run of failures.
_SOUND_SECS = 60.0
# Routers may still be passing on what a dead replica had sent.
_DEAD_DRAIN_SECS = 5.0
_LOG_LINES, _LOG_CHARACTERS = 8, 1200


@dataclass(frozen=True)
class Timeouts:
    startup_secs: float
    drain_secs: float


class ReplicaTracker:
    """Changes one deployment's replicas within a transaction, and keeps its state in step."""

    def __init__(self, tx: Transaction, state: DeploymentState, timeouts: Timeouts) -> None:
        self._tx, self._timeouts = tx, timeouts
        self._deployment = state.deployment
        self._replicas = {one.name: one for one in state.replicas}
        self._workers = {worker.id: worker for one in state.replicas if (worker := state.worker_of(one))}
        self._actor = UP_COMMAND if state.deployment.driver == "up" else SYSTEM

    @property
    def state(self) -> DeploymentState:
        return DeploymentState(self._deployment, list(self._replicas.values()), self._workers)

    def add(self, replica: Replica) -> None:
        replicas.insert(self._tx, replica)
        self._replicas[replica.name] = replica

    def follow(self, replica: Replica, instance: Instance | None, refusal: str | None) -> None:
        """`refusal` is why the driver could not start or stop it."""
        has_exited = instance is None or instance.state == "exited"
        if replica.state == "new" and instance is None:
            self._block(replica, refusal)
        elif not replica.is_live:
            self._wind_down(self._store(replace(replica, has_exited=has_exited)), instance, refusal)
        elif instance is None or has_exited:
            ending = instance.note if instance else "is gone"
            self._fail(replace(replica, has_exited=True), f"{replica.name} {ending}{self._last_lines(replica)}")
        elif instance.state == "terminating":
            self.retire(replace(replica, state="running"), instance.note or "it is being stopped")
        elif replica.worker_id is None:
            self._register(replace(replica, state="running", pid=instance.pid, gpus=instance.gpus), instance)
        elif worker := self._workers.get(replica.worker_id):
            self._follow_worker(replica, worker)
        else:
            self.retire(replica, "its worker was removed")

    def retire(self, replica: Replica, reason: str) -> None:
        replica = self._store(replace(replica, state="draining", note=reason, is_blocked=False))
        self._drain(replica)

    def _block(self, replica: Replica, reason: str | None) -> None:
        if reason and not replica.is_blocked:
            events.record(self._tx, "replica.blocked", f"{replica.name} cannot start: {reason}")
        self._store(replace(replica, note=reason, is_blocked=reason is not None))

    def _register(self, replica: Replica, instance: Instance) -> None:
        tx, revision = self._tx, self._deployment.revision_of(replica.template)
        if revision is None:
            self.retire(replica, "its revision was rolled back or superseded")
        elif instance.url is None and tx.now - replica.created_at > self._timeouts.startup_secs:
            self._fail(
                replica, f"{replica.name} did not start within {self._timeouts.startup_secs:g} s: {instance.note}"
            )
        elif instance.url is None:
            self._store(replace(replica, note=instance.note, is_blocked=False))
        elif (other := workers.find_by_url(tx, instance.url)) and self._is_being_removed(other):
            self._store(
                replace(replica, note=f"an earlier worker at {instance.url} is being removed", is_blocked=False)
            )
        elif other:
            self._block(replica, f"its address is taken by the worker {other.spec.url}, from the source {other.source}")
        else:
            spec, is_up = revision.spec, self._deployment.driver == "up"
            wanted = WorkerSpec(
                instance.url,
                worker_type=replica.role,
                pool=DEFAULT_POOL if is_up else replica.deployment,
                # A preset tells its engine the name. A command's engine may list another.
                models=(ModelSpec(spec.model),) if spec.command and spec.model else (),
                labels=spec.labels,
                capacity=spec.by_role[replica.role].capacity,
                bootstrap_port=instance.bootstrap_port,
                kv_connector=presets.kv_connector(spec),
            )
            source = UP_SOURCE if is_up else DEPLOYMENT_SOURCE
            worker_id = commands.upsert(tx, wanted.normalized(), None, None, source, self._actor).worker.id
            self._workers[worker_id] = workers.update(
                tx, worker_id, replica_of=ReplicaOf(replica.deployment, replica.template)
            )
            self._store(replace(replica, worker_id=worker_id, url=instance.url, note=None, is_blocked=False))
            origin = f"revision {replica.template} of {replica.deployment}"
            message = f"{replica.name} was started at {instance.url}, from {origin}"
            events.record(tx, "replica.started", message, worker_id=worker_id)

    def _follow_worker(self, replica: Replica, worker: Worker) -> None:
        now = self._tx.now
        if worker.status == "failed":
            self._fail(replica, f"{replica.name} could not be registered: {worker.last_error}")
        elif worker.status == "ready":
            self._record_ready(replica)
        elif worker.status != "not_ready":
            self._store(replace(replica, unready_since=None))
        elif now - (replica.unready_since or now) > UNREADY_SECS:
            self._fail(replica, f"{replica.name} was not ready for {UNREADY_SECS:g} s: {worker.last_error}")
        else:
            self._store(replace(replica, unready_since=replica.unready_since or now))

    def _record_ready(self, replica: Replica) -> None:
        now, failure = self._tx.now, self._deployment.failure_of(replica.template, replica.role)
        if failure and replica.ready_at is None:
            self._set_failure(replica, replace(failure, failed_starts=0))
        elif (
            failure and not failure.failed_starts and now - max(replica.ready_at or now, failure.retry_at) > _SOUND_SECS
        ):
            self._set_failure(replica, None)
        self._store(replace(replica, ready_at=replica.ready_at or now, unready_since=None))

    def _fail(self, replica: Replica, reason: str) -> None:
        now, earlier = self._tx.now, self._deployment.failure_of(replica.template, replica.role)
        was_sound = replica.ready_at is not None and now - replica.ready_at > _SOUND_SECS
        count = 1 if was_sound or earlier is None else earlier.count + 1
        failed_starts = (earlier.failed_starts if earlier else 0) + (replica.ready_at is None)
        self._set_failure(replica, Failure(replica.template, replica.role, count, failed_starts, now, reason))
        events.record(self._tx, "replica.failed", reason, worker_id=replica.worker_id)
        self.retire(replace(replica, has_failed=True), reason)

    def _wind_down(self, replica: Replica, instance: Instance | None, refusal: str | None) -> None:
        if replica.state == "draining":
            self._drain(replica)
        elif instance is None:
            self._store(replace(replica, state="ended", ended_at=self._tx.now))
            if not replica.has_failed:
                message = f"{replica.name} has stopped: {replica.note}"
                events.record(self._tx, "replica.stopped", message, worker_id=replica.worker_id)
        elif refusal:
            self._store(replace(replica, note=f"it cannot be stopped: {refusal}"))

    def _drain(self, replica: Replica) -> None:
        """It may stop only once its worker is gone, which takes a proven drain."""
        if (worker := self._workers.get(replica.worker_id or "")) is None:
            self._store(replace(replica, state="stopping"))
            if not replica.has_exited:
                replicas.ask_for_log(self._tx, replica.name)
            return
        secs = (
            0
            if self._deployment.cuts_requests
            else _DEAD_DRAIN_SECS
            if replica.has_exited
            else self._timeouts.drain_secs
        )
        removal = commands.removal_of(self._tx, worker)
        is_soon_enough = removal and removal.params.get("force") and removal.params.get("timeout_secs", 0) <= secs
        # One that has failed for want of a router's report is left until the drain is proven.
        if removal and is_soon_enough and (removal.is_open or worker.lifecycle == "draining"):
            return
        options = DrainOptions(
            secs, force=True, reason="its process has ended" if replica.has_exited else (replica.note or "")[:200]
        )
        self._workers[worker.id] = commands.remove(self._tx, worker.id, options, secs, self._actor).worker

    def _is_being_removed(self, worker: Worker) -> bool:
        is_leaving = any(job.workflow == REMOVE.name for job in jobs.open_for_worker(self._tx, worker.id))
        return is_leaving or (worker.replica_of is not None and worker.is_out_of_service)

    def _last_lines(self, replica: Replica) -> str:
        log, _ = replicas.read_log(self._tx, replica.deployment, replica.name)
        lines = [line.rstrip() for line in click.unstyle(log).splitlines() if line.strip()]
        text = "\n".join(lines[-_LOG_LINES:])
        if len(text) > _LOG_CHARACTERS:
            text = "…" + text[-_LOG_CHARACTERS:]
        return f". Its log ends:\n{text}" if text else ""

    def _set_failure(self, replica: Replica, failure: Failure | None) -> None:
        key = replica.template, replica.role
        others = (one for one in self._deployment.failures if (one.template, one.role) != key)
        self._deployment = replace(self._deployment, failures=(*filter(None, [failure]), *others))

    def _store(self, replica: Replica) -> Replica:
        if replica != self._replicas[replica.name]:
            replicas.update(self._tx, replica)
        self._replicas[replica.name] = replica
        if replica.state == "ended":
            del self._replicas[replica.name]
        return replica
