"""Jobs and drains stored before they had subjects, definitions and codes."""

import json
from contextlib import closing

import pytest
import sqlalchemy as sa
from alembic import command

from corral.domain.jobs import Subject
from corral.jobs.runner import Runner
from corral.store import jobs, workers
from corral.store.backends import open_url
from corral.store.database import Database
from corral.store.migrating import alembic_config
from corral.store.sealing import Sealer
from corral.workflows.steps import CATALOG

LAST_LOOK = {"await_requests": {"state": "waiting", "note": "one last look: a router has gone silent"}}
DRAIN_REASONS = {"its pod is terminating or gone": "pod_gone", "a new pod has its address": "pod_replaced", "fan": None}
WORKER = """
    INSERT INTO workers
        (id, identity, source, created_at, revision, spec, generation, lifecycle, cut, past_requests, drain_reason)
    VALUES (:reason, :reason, 'api', 0, 1, '{"url": "http://gpu:80"}', 1, 'draining', false, 0, :reason)"""


@pytest.fixture
async def migrated(database_url):
    with sa.create_engine(database_url.replace("postgresql:", "postgresql+psycopg:")).begin() as connection:
        command.upgrade(alembic_config(connection), "0007")
        table = sa.Table("jobs", sa.MetaData(), autoload_with=connection)

        def add_job(job_id, workflow, state="queued", steps=None, **values):
            times = {"due_at": 0} if state in ("queued", "waiting") else {"finished_at": 1}
            values |= {"params": '{"force": false}', "steps": json.dumps(steps or {}, separators=(",", ":")), **times}
            row = table.insert().values(id=job_id, workflow=workflow, state=state, epoch=0, created_at=0, **values)
            connection.execute(row)

        for reason in DRAIN_REASONS:
            connection.execute(sa.text(WORKER), {"reason": reason})
        add_job("superseded", "apply", "cancelled", error="superseded by a later apply")
        add_job("cancelled", "apply", "cancelled", error="asked for by admin")
        add_job("failed", "register", "failed", error="detect_connection: refused")
        add_job("open", "drain", "waiting", LAST_LOOK, worker_id="fan", worker_url="http://gpu:80", generation=1)
        add_job("foreign", "polish")
    with closing(Database(open_url(database_url), Sealer("secret"))) as database:
        yield database


async def test_causes_that_were_prose_get_codes(migrated):
    found = {job.id: job for job in (await migrated.read(jobs.page, limit=None))[0]}
    codes = [found[name].error_code for name in ("superseded", "cancelled", "failed", "open")]
    assert codes == ["superseded", "cancelled", "step_failed", None]
    assert found["open"].steps["await_requests"].code == "second_look"
    for reason, cause in DRAIN_REASONS.items():
        assert (await migrated.read(workers.require, reason)).drain_cause == cause


async def test_open_jobs_end(migrated):
    runner = Runner(migrated, CATALOG, None, "runner")
    for job_id in ("open", "foreign"):
        await runner.run(job_id)
    drain, foreign = [await migrated.read(jobs.require, job_id) for job_id in ("open", "foreign")]
    assert (drain.subject, drain.state) == (Subject("worker", "fan", "http://gpu:80", 1), "succeeded")
    assert list(drain.steps) == ["await_requests", "cut_requests", "confirm_drained"]
    assert (foreign.subject, foreign.state, foreign.error_code) == (None, "failed", "unknown_workflow")
