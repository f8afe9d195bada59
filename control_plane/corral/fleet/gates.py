"""Whether a change of a worker's spec calls for the steps that were added to `register`."""

from msgspec.structs import replace

from corral.domain.specs import WorkerSpec
from corral.domain.worker_summary import WorkerSummary
from corral.domain.workers import Worker
from corral.store import declarations
from corral.store.database import Transaction
from corral.workflows.definitions import REGISTER

#: Besides the role, these are the fields that a step's `when` reads.
CONDITION_FIELDS = ("pool", "labels", "models")


def meets_new_condition(tx: Transaction, worker: Worker, spec: WorkerSpec) -> bool:
    """Whether a step that the worker has skipped would apply to it with this spec."""
    is_alike = all(getattr(spec, name) == getattr(worker.spec, name) for name in (*CONDITION_FIELDS, "worker_type"))
    if is_alike or (declared := declarations.find_workflow(tx, REGISTER.name)) is None:
        return False
    before = WorkerSummary.of(worker)
    after = replace(before, pool=spec.pool, labels=spec.labels, worker_type=spec.worker_type)
    for step in declared.steps:
        if (when := step.when) and not when.holds(before, params := declared.params | step.params):
            # Which models it will serve is known only after the probe.
            rest = replace(when, model=()) if spec.models != worker.spec.models else when
            if rest.holds(after, params):
                return True
    return False
