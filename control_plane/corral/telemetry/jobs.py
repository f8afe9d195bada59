"""What one job runner has done."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import product

from corral.domain.jobs import Job
from corral.telemetry.metrics import Histogram, Metric, counter, histogram


class JobCounts:
    def __init__(self, workflows: Iterable[str]) -> None:
        self._jobs: Counter[tuple[str, ...]] = Counter()
        self.add_workflows(workflows)
        self._job_secs: dict[tuple[str, ...], Histogram] = defaultdict(Histogram)
        self._steps: Counter[tuple[str, ...]] = Counter()
        self._step_secs: dict[tuple[str, ...], Histogram] = defaultdict(Histogram)

    def add_workflows(self, workflows: Iterable[str]) -> None:
        """From zero, or Prometheus would not see the first failure as an increase."""
        self._jobs.update(dict.fromkeys(product(workflows, ("succeeded", "failed")), 0))

    def record_step(self, job: Job, step: str, secs: float) -> None:
        """Once the attempt's checkpoint is committed."""
        record = job.steps[step]
        outcome = "failed" if record.error is not None else "waiting" if record.state == "waiting" else "succeeded"
        self._steps[job.workflow, step, outcome] += 1
        self._step_secs[step,].observe(secs)

    def record_job(self, job: Job) -> None:
        if job.finished_at is not None:
            self._jobs[job.workflow, job.state] += 1
            self._job_secs[job.workflow,].observe(job.finished_at - job.created_at)

    def metrics(self) -> Iterator[Metric]:
        yield counter("corral_jobs_total", "Jobs that this runner ran to their end.", ("workflow", "state"), self._jobs)
        yield histogram("corral_job_duration_seconds", "From a job's acceptance.", ("workflow",), self._job_secs)
        yield counter("corral_steps_total", "Attempts at steps.", ("workflow", "step", "outcome"), self._steps)
        yield histogram("corral_step_duration_seconds", "An attempt and its checkpoint.", ("step",), self._step_secs)
