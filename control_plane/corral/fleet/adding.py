"""Adding several workers as one job."""

from collections.abc import Sequence

from corral.domain.jobs import Job
from corral.domain.specs import API_SOURCE, WorkerRequest
from corral.fleet import children, commands
from corral.jobs import transitions
from corral.jobs.workflow import Step, Workflow
from corral.store import job_families
from corral.store.database import Transaction

ADD = Workflow("add", "Register several workers.", (Step(children.await_children),), on_retry=children.retry_failed)


def add_all(tx: Transaction, requests: Sequence[WorkerRequest], actor: str) -> Job:
    """All or none. The job of a lone worker is its own registration."""
    registrations = [commands.add(tx, request, API_SOURCE, actor).job for request in requests]
    if len(registrations) == 1:
        return registrations[0]
    job = transitions.enqueue(tx, ADD, None, {"workers": len(requests), "actor": actor})
    for registration in registrations:
        job_families.adopt(tx, job.id, registration.id)
    return job
