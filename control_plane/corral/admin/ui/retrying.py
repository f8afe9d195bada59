"""What to ask before a job is retried. Since it stopped, the fleet may have changed under it."""

from corral.domain import harm
from corral.domain.jobs import Definition, Job
from corral.domain.snapshot import Snapshot
from corral.fleet import outcomes, runs
from corral.store import job_items
from corral.store.database import Transaction
from corral.workflows.definitions import MAINTAIN, WORKFLOWS


def question(tx: Transaction, job: Job, snapshot: Snapshot) -> str:
    """Empty if a retry does no harm."""
    if job.state not in ("failed", "cancelled"):
        return ""
    request = job.params.get("request", job.params)
    drains, cuts = job.workflow == MAINTAIN.name and request["action"] == "drain", bool(request.get("force"))
    at_a_time = request.get("max_unavailable")
    if job.workflow not in WORKFLOWS:
        (definition,) = [job.definition] if job.subject else job_items.read(tx, job.id, runs.DEFINITION, Definition)
        kinds = {step.kind for step in definition.all_steps}
        drains, cuts = bool(kinds & {"drain", "remove"}), runs.cuts_requests(definition)
        at_a_time = (at_a_time or 1) if "resume" in kinds else None
    warning = harm.bulk_warning(snapshot, _workers_left(tx, job), at_a_time) if drains else None
    parts = [
        *(["It aborts the requests that are still running on its workers."] if cuts else []),
        *([f"{warning}."] if warning else []),
    ]
    return " ".join(["Retry this job?", *parts]) if parts else ""


def _workers_left(tx: Transaction, job: Job) -> list[str]:
    left = [one.worker_id for one in outcomes.of_job(tx, job) or () if one.outcome not in ("done", "skipped")]
    return list(filter(None, [job.worker_id, *left]))
