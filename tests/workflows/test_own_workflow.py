"""A workflow that is not built in, whose steps issue commands on the job's own worker."""

from dataclasses import replace

from corral.domain.jobs import Step
from corral.domain.specs import DrainOptions, WorkerRequest
from corral.fleet import commands
from corral.jobs import transitions
from corral.jobs.runner import Runner
from corral.jobs.workflow import Done, Workflow
from corral.store import jobs, workers
from corral.workflows.steps import CATALOG

UPGRADE = Workflow("upgrade", "", (Step("out", kind="drain"), Step("drained", kind="await_children", after=("out",))))


async def drain(context):
    def effect(tx):
        accepted = commands.drain(tx, context.subject.id, DrainOptions(), 60, "test")
        jobs.adopt(tx, context.job.id, accepted.job.id)
        return Done()

    return effect


async def test_a_workflow_that_drains_its_worker_does_not_cancel_itself(database):
    added = await database.write(commands.add, WorkerRequest("http://gpu:1"), "test", "test")
    job = await database.write(transitions.enqueue, UPGRADE, added.worker.as_subject)
    runner = Runner(database, replace(CATALOG, step_kinds={**CATALOG.step_kinds, "drain": drain}), None, "runner")
    while (job := await database.read(jobs.require, job.id)).is_open:
        for job_id in await database.read(jobs.due):
            if job_id != added.job.id:
                await runner.run(job_id)

    (child,), _ = await database.read(jobs.page, parent_id=job.id, limit=None)
    assert (job.state, child.workflow, child.state) == ("succeeded", "drain", "succeeded")
    assert (await database.read(workers.require, added.worker.id)).status == "drained"
    assert (await database.read(jobs.require, added.job.id)).error_code == "superseded"
