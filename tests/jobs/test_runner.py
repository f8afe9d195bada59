import asyncio
from collections import defaultdict

import pytest

from corral.domain.errors import Conflict, CorralError
from corral.domain.jobs import Definition, Step, Subject
from corral.jobs import sweeper, transitions
from corral.jobs.dispatch import LocalDispatcher
from corral.jobs.periodic import stop
from corral.jobs.redis_link import RedisLink
from corral.jobs.runner import Runner
from corral.jobs.workflow import Catalog, Done, Fail, Wait, Workflow
from corral.store import events, jobs, tokenizers

# The engine is tested on a kind of subject that the product does not have.
PRINTER = Subject("printer", "1", "the hall's printer")


def step(name, action=None, **options):
    """A step and the code of its kind, which records each attempt in the list that the tests use as services."""

    async def run(context):
        context.services.append(name)
        return await action(context) if action else Done(name)

    return Step(name, **options), run


def giving(*results):
    remaining = list(results)

    async def action(context):
        result = remaining.pop(0)
        if isinstance(result, Exception):
            raise result
        return result

    return action


def marking(tx):
    events.record(tx, "mark", "")
    return Done()


class Blocker:
    """An action whose effect leaves a mark, once it is let go."""

    def __init__(self):
        self.entered, self.released = asyncio.Event(), asyncio.Event()

    async def __call__(self, context):
        self.entered.set()
        await self.released.wait()
        return marking


class Bench:
    def __init__(self, database):
        self.database, self.ran, self.printers = database, [], {"1": "laser", "2": "inkjet"}
        self.dispatcher = None
        self.run_ended = defaultdict(asyncio.Event)

    async def enqueue(self, *steps):
        self.workflow = Workflow("test", "", tuple(step for step, _ in steps))
        subject_kinds = {"printer": lambda tx, id: self.printers.get(id), "scanner": lambda tx, id: "flatbed"}
        self.catalog = Catalog({"test": self.workflow}, {step.kind: run for step, run in steps}, subject_kinds)
        self.runner = self.new_runner("first")
        return await self.another_job()

    async def another_job(self, subject=PRINTER):
        return (await self.database.write(transitions.enqueue, self.workflow, subject)).id

    def new_runner(self, holder):
        return Runner(self.database, self.catalog, self.ran, holder)

    async def run(self, job_id):
        self.run_ended[job_id].clear()
        self.dispatcher.dispatch(job_id, 0)
        await self.run_ended[job_id].wait()
        return await self.database.read(jobs.require, job_id)

    async def on_wake_up(self, job_id):
        await self.runner.run(job_id)
        self.run_ended[job_id].set()

    async def change(self, transition, job_id, *arguments):
        await self.database.write(lambda tx: transition(tx, self.workflow, jobs.require(tx, job_id), *arguments))

    async def marks(self):
        return (await self.database.read(events.page, limit=1, kind="mark"))[1]


@pytest.fixture(params=["in process", "arq"])
async def bench(request, database):
    bench = Bench(database)
    bench.dispatcher = LocalDispatcher(slots=10)
    loops = [bench.dispatcher.serve(bench.on_wake_up)]
    if request.param == "arq":
        bench.dispatcher = RedisLink(request.getfixturevalue("redis").url, bench.dispatcher, lambda: None)
        loops += bench.dispatcher.loops()
    tasks = list(map(asyncio.create_task, loops))
    yield bench
    await stop(tasks)
    if request.param == "arq":
        await bench.dispatcher.close()


@pytest.mark.parametrize(
    ("steps", "problem"),
    [
        ((Step("a", after=("b",)), Step("b", after=("a",))), "cycle"),
        ((Step("a", after=("typo",)),), "no step typo"),
        ((Step("a"), Step("a")), "two steps"),
    ],
)
def test_a_malformed_workflow_cannot_be_defined(steps, problem):
    with pytest.raises(ValueError, match=problem):
        Workflow("test", "", steps)


async def test_steps_follow_their_dependencies_and_conditions(bench):
    job_id = await bench.enqueue(step("c", after=("b",)), step("b", after=("a",), when={"colour": True}), step("a"))
    job = await bench.run(job_id)
    assert (job.state, bench.ran) == ("succeeded", ["a", "c"])
    assert (job.steps["b"].state, job.steps["c"].output) == ("skipped", "c")


@pytest.mark.parametrize(("retries", "state"), [(1, "failed"), (2, "succeeded")])
async def test_an_exception_is_retried_as_often_as_declared(bench, retries, state):
    flaky = giving(CorralError("one"), Wait(0, "waiting is free"), CorralError("two"), Done())
    job = await bench.run(await bench.enqueue(step("a", flaky, retries=retries, retry_delay_secs=0)))
    assert (job.state, job.steps["a"].attempts) == (state, retries + 2)
    assert job.error == ("a: two" if state == "failed" else None)


async def test_a_step_that_hangs_times_out_and_may_be_passed_over(bench):
    hanging = step("a", Blocker(), timeout_secs=0.01, on_failure="continue")
    job = await bench.run(await bench.enqueue(hanging, step("b", after=("a",))))
    assert (job.state, job.steps["a"].state) == ("succeeded", "failed")
    assert (job.steps["a"].error, job.steps["a"].code) == ("no result within 0.01 s", "step_timeout")


async def test_retry_goes_on_from_the_failed_step(bench):
    job_id = await bench.enqueue(step("a"), step("b", giving(Fail("no"), Done()), after=("a",), retries=5))
    assert (await bench.run(job_id)).error == "b: no"
    await bench.change(transitions.retry, job_id, "test")
    assert (await bench.run(job_id)).state == "succeeded"
    assert bench.ran == ["a", "b", "b"]
    with pytest.raises(Conflict, match="succeeded"):
        await bench.change(transitions.retry, job_id, "test")


async def test_a_failing_effect_is_rolled_back(bench):
    def half_done(tx):
        marking(tx)
        raise CorralError("halfway")

    job = await bench.run(await bench.enqueue(step("half_done", giving(half_done))))
    assert (job.error, await bench.marks()) == ("half_done: halfway", 0)


async def test_a_waiting_job_holds_no_slot_and_is_not_run_early(bench):
    waiting = await bench.enqueue(step("a", giving(Wait(1000, "later"), Done())))
    other = await bench.another_job()
    dispatcher = LocalDispatcher(slots=1)
    for job_id in (waiting, other):
        dispatcher.dispatch(job_id, 0)
    serving = asyncio.create_task(dispatcher.serve(bench.runner.run))
    while (await bench.database.read(jobs.require, other)).is_open:
        await asyncio.sleep(0.01)
    serving.cancel()
    job = await bench.run(waiting)
    assert (job.state, job.steps["a"].note, job.steps["a"].attempts) == ("waiting", "later", 1)


async def test_one_job_runs_per_subject_and_a_claim_is_exclusive(bench):
    blocker = Blocker()
    first = await bench.enqueue(step("a", blocker))
    second = await bench.another_job()
    running = asyncio.create_task(bench.run(first))
    await blocker.entered.wait()
    await bench.new_runner("second").run(first)
    assert (await bench.run(second)).state == "queued"
    assert bench.ran == ["a"]
    blocker.released.set()
    await running
    assert await bench.database.read(jobs.due) == [second]


async def test_jobs_of_other_subjects_or_of_none_run_side_by_side(bench):
    blocker = Blocker()
    actions = [blocker]
    first = await bench.enqueue(step("a", lambda context: (actions.pop() if actions else giving(Done()))(context)))
    running = asyncio.create_task(bench.run(first))
    await blocker.entered.wait()
    for subject in (PRINTER._replace(id="2"), PRINTER._replace(kind="scanner"), None):
        assert (await bench.run(await bench.another_job(subject))).state == "succeeded"
    blocker.released.set()
    await running


async def test_a_step_gets_its_subject_and_the_job_ends_with_it(bench):
    async def identify(context):
        return Done(context.subject)

    job = await bench.run(await bench.enqueue(step("a", identify)))
    assert (job.subject, job.worker_id, job.steps["a"].output) == (PRINTER, None, "laser")
    job_id = await bench.another_job()
    del bench.printers["1"]
    job = await bench.run(job_id)
    assert (job.state, job.error_code, bench.ran) == ("cancelled", "subject_removed", ["a"])


async def test_two_steps_of_one_kind_have_their_own_params_and_checkpoints(bench):
    async def count(context):
        return Done(context.params(dict[str, int])["pages"])

    cover = Step("cover", kind="print", params={"pages": 1})
    body = Step("body", kind="print", params={"pages": 20}, after=("cover",))
    job = await bench.run(await bench.enqueue((cover, count), (body, count)))
    assert {name: record.output for name, record in job.steps.items()} == {"cover": 1, "body": 20}


@pytest.mark.parametrize("later", [{"test": Workflow("test", "", (Step("b"),))}, {}], ids=["edited", "deleted"])
async def test_a_job_runs_the_definition_that_it_began_with(bench, later):
    job_id = await bench.enqueue(step("a"), step("b", after=("a",)))
    bench.catalog.workflows.clear()
    bench.catalog.workflows.update(later)
    assert ((await bench.run(job_id)).state, bench.ran) == ("succeeded", ["a", "b"])


async def test_a_job_that_this_version_cannot_run_fails_with_a_code(bench):
    await bench.enqueue(step("a"))
    for definition, subject, code in [
        (Definition(), PRINTER, "unknown_workflow"),
        (Definition(steps=(Step("a"),)), PRINTER._replace(kind="fax"), "unknown_workflow"),
        (Definition(steps=(Step("a", kind="staple"),)), PRINTER, "unknown_step_kind"),
    ]:
        job = await bench.run((await bench.database.write(jobs.insert, "other", definition, subject, {})).id)
        assert (job.state, job.error_code, bench.ran) == ("failed", code, [])


async def test_a_runner_that_lost_its_lease_writes_nothing(bench, monkeypatch):
    stalled = Blocker()
    actions = [stalled, giving(marking)]
    job_id = await bench.enqueue(step("a"), step("b", lambda context: actions.pop(0)(context), after=("a",)))
    monkeypatch.setattr(jobs, "LEASE_SECS", -1)
    first_run = asyncio.create_task(bench.run(job_id))
    await stalled.entered.wait()

    assert await bench.database.read(jobs.due) == [job_id]
    await bench.new_runner("second").run(job_id)
    stalled.released.set()
    assert (await first_run).state == "succeeded"
    assert (bench.ran, await bench.marks()) == (["a", "b", "b"], 1)


@pytest.mark.parametrize("step_finishes", [True, False])
async def test_a_cancelled_job_has_no_further_effect(bench, step_finishes):
    blocker = Blocker()
    job_id = await bench.enqueue(step("a", blocker, timeout_secs=1000), step("b", after=("a",)))
    running = asyncio.create_task(bench.run(job_id))
    await blocker.entered.wait()
    await bench.change(transitions.cancel, job_id, "no longer wanted", "test")
    if step_finishes:
        blocker.released.set()
    else:
        await bench.runner.renew_leases()
    job = await running
    assert (job.state, job.steps["a"].state, job.steps["b"].state) == ("cancelled", "cancelled", "pending")
    assert await bench.marks() == 0


@pytest.mark.parametrize(("retention_secs", "jobs_left", "events_left"), [(1000, 4, 3), (-200_000, 1, 0)])
async def test_pruning_takes_old_history_and_no_open_job(bench, monkeypatch, retention_secs, jobs_left, events_left):
    monkeypatch.setattr(sweeper, "_PRUNE_BATCH", 2)
    still_open = await bench.enqueue(step("a"))
    for _ in range(3):
        await bench.run(await bench.another_job())
    unused = await bench.database.write(tokenizers.put, b"bundle")
    await sweeper.prune(bench.database, retention_secs)
    left, total = await bench.database.read(jobs.page, limit=10)
    assert (total, left[-1].id) == (jobs_left, still_open)
    assert (await bench.database.read(events.page, limit=1))[1] == events_left
    stored = await bench.database.read(lambda tx: tx.execute(tokenizers.tokenizers.select()).all())
    assert [row.hash for row in stored] == ([unused] if events_left else [])
