"""Making discovery's own workers match the pods, by the same commands that an operator has."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import get_args

from msgspec import UNSET, UnsetType

from corral.controllers.discovery.pods import Pod
from corral.domain.address import parse_address
from corral.domain.errors import InvalidRequest
from corral.domain.jobs import Job
from corral.domain.keys import SYSTEM
from corral.domain.snapshot import Snapshot
from corral.domain.specs import KUBERNETES_SOURCE, DrainOptions, WorkerSpec
from corral.domain.workers import DrainCause, Worker
from corral.fleet import commands
from corral.store import discovery, jobs, snapshots
from corral.store.database import Database, Transaction
from corral.store.discovery import Origin, Problem
from corral.telemetry.metrics import Metric, gauge
from corral.workflows.definitions import REMOVE

# Small enough that other writers never wait long. The changes make a new snapshot, which brings the next round.
_BATCH = 250
#: How long a registration that has failed is left alone.
RETRY_SECS = 60.0

_Change = Callable[[], object]


def reconcile(
    tx: Transaction, known: Snapshot, pods: Mapping[str, Pod], drain_secs: float, api_key: str | None = None
) -> list[Problem]:
    """Gives the problems of the pods that had to be skipped."""
    round_ = _Round(tx, snapshots.load(tx, known), pods, drain_secs, api_key)
    for change in islice(round_.changes(), _BATCH):
        change()
    return round_.problems


class _Round:
    def __init__(
        self, tx: Transaction, snapshot: Snapshot, pods: Mapping[str, Pod], drain_secs: float, api_key: str | None
    ) -> None:
        self.problems: list[Problem] = []
        self._tx = tx
        self._pods = pods
        self._drain_secs = drain_secs
        self._api_key = api_key
        # A pod's URL has no scheme, so it is its own identity.
        self._registered = {parse_address(worker.spec.url).identity: worker for worker in snapshot.workers.values()}
        self._origins = discovery.origins(tx)
        self._being_removed = jobs.busy_workers(tx, REMOVE.name)

    def changes(self) -> Iterator[_Change]:
        claims = self._claims()
        for address, worker in self._registered.items():
            if origin := self._origins.get(worker.id):
                pod, claim = self._pods.get(origin.pod_uid), claims.get(address)
                if claim and claim[0] is pod:
                    yield from self._keep(worker, origin, *claim)
                # A bad edit of a pod leaves its workers as they were.
                elif claim or not (pod and pod.error) or pod.is_terminating:
                    yield from self._remove(worker, is_replaced=claim is not None and pod is None)
        # A new pod at an old address gets its turn once the old worker is gone.
        for address, (pod, spec) in claims.items():
            if address not in self._registered:
                yield partial(self._add, pod, spec)

    def _claims(self) -> dict[str, tuple[Pod, WorkerSpec]]:
        """By address. The newest pod wins one, since a lost node's pods stay listed for a while."""
        claims: dict[str, tuple[Pod, WorkerSpec]] = {}
        for pod in sorted(self._pods.values(), key=lambda pod: (pod.created, pod.uid), reverse=True):
            if pod.is_terminating:
                continue
            if pod.error:
                self._report(pod, pod.error)
            for spec in pod.specs:
                worker = self._registered.get(spec.url)
                origin = self._origins.get(worker.id) if worker else None
                # Readiness matters only until the pod is registered, so a drain outlasts a restart of its container.
                if not (pod.is_ready or (origin and origin.pod_uid == pod.uid)):
                    continue
                if worker and not origin:
                    advice = "remove that worker to let discovery have it"
                    self._report(pod, f"{spec.url} is already registered, with the source {worker.source}; {advice}")
                elif spec.url in claims:
                    self._report(pod, f"The newer pod {claims[spec.url][0].name} has {spec.url} too; delete one")
                else:
                    claims[spec.url] = pod, spec
        return claims

    def _keep(self, worker: Worker, origin: Origin, pod: Pod, spec: WorkerSpec) -> Iterator[_Change]:
        # A change whose probe failed is not in force, and must not be tried again in every round.
        refused = commands.failed_update(self._tx, worker)
        if spec != origin.spec or (self._new_key(worker) is not UNSET and (not refused or self._is_old(refused))):
            yield partial(self._update, worker, origin, pod, spec)
        elif refused and self._is_old(refused):
            yield partial(commands.retry_failed_update, self._tx, worker.id)
        elif worker.lifecycle == "failed" and pod.is_ready:
            last, _ = jobs.page(self._tx, worker_id=worker.id, limit=1)
            if all(map(self._is_old, last)):
                yield partial(commands.resume, self._tx, worker.id, SYSTEM)
        # Only discovery's own drain is called off.
        if worker.drain_cause == "pod_gone":
            yield partial(commands.resume, self._tx, worker.id, SYSTEM)

    def _remove(self, worker: Worker, *, is_replaced: bool) -> Iterator[_Change]:
        cause: DrainCause | None
        if is_replaced and worker.drain_cause != "pod_replaced":
            # Requests to the old pod will never be answered, and would keep the new one waiting.
            options, cause = DrainOptions(force=True, reason="a new pod has its address"), "pod_replaced"
        elif worker.lifecycle == "draining" or worker.id in self._being_removed:
            # Wait for the drain, even if its job has failed. Its proof makes a new snapshot, and so a new round.
            return
        elif worker.lifecycle == "drained":
            options, cause = DrainOptions(), None
        else:
            options, cause = DrainOptions(reason="its pod is terminating or gone"), "pod_gone"
        yield partial(commands.remove, self._tx, worker.id, options, self._drain_secs, SYSTEM, cause)

    def _add(self, pod: Pod, spec: WorkerSpec) -> None:
        accepted = commands.upsert(self._tx, spec, self._api_key, None, KUBERNETES_SOURCE, SYSTEM)
        discovery.set_origin(self._tx, accepted.worker.id, Origin(pod.uid, spec))

    def _update(self, worker: Worker, origin: Origin, pod: Pod, spec: WorkerSpec) -> None:
        try:
            commands.edit(self._tx, worker.id, origin.spec, spec, self._new_key(worker), SYSTEM)
        except InvalidRequest as error:
            self._report(pod, f"Its change conflicts with an edit of the worker {spec.url}: {error.message}")
        else:
            discovery.set_origin(self._tx, worker.id, Origin(pod.uid, spec))

    def _is_old(self, job: Job) -> bool:
        return self._tx.now - (job.finished_at or self._tx.now) >= RETRY_SECS

    def _new_key(self, worker: Worker) -> str | UnsetType:
        return self._api_key if self._api_key and self._api_key != worker.desired.api_key else UNSET

    def _report(self, pod: Pod, detail: str) -> None:
        self.problems.append(Problem("pod", f"The pod {pod.name} is passed over", detail))


class ProblemCounts:
    """Read from the registry, since another process may have found the problems."""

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
