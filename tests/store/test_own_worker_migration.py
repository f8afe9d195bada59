"""Workers stored before Corral's own had a field to say so."""

import json
from contextlib import closing

import pytest
import sqlalchemy as sa
from alembic import command

from corral.domain.workers import Handoff
from corral.store import jobs, workers
from corral.store.backends import open_url
from corral.store.database import Database
from corral.store.migrating import alembic_config
from corral.store.sealing import Sealer

WORKER = """
    INSERT INTO workers
        (id, identity, source, created_at, revision, spec, generation, lifecycle, cut, past_requests, facts)
    VALUES ('w', 'w', 'api', 0, 1, '{"url": "grpc://gpu:80"}', 1, 'active', false, 0, :facts)"""
JOB = """
    INSERT INTO jobs (id, workflow, state, epoch, created_at, due_at, params, steps)
    VALUES ('j', 'refresh', 'queued', 0, 0, 0, '{}', :steps)"""


def compact(value):
    return json.dumps(value, separators=(",", ":"))


@pytest.mark.parametrize(
    ("stored", "transport", "is_ours"),
    [("Corral's tcp transfer", "tcp", True), ("Corral's None transfer", None, True), ("mooncake", "mooncake", False)],
)
async def test_the_transport_s_wording_becomes_a_field(database_url, stored, transport, is_ours):
    probed = {"handoff": {"style": "rooms", "transport": stored}}
    facts = {"url": "grpc://gpu:80", "runtime_type": "tokenspeed", "version": None, "dp_size": 1, "models": []} | probed
    with sa.create_engine(database_url.replace("postgresql:", "postgresql+psycopg:")).begin() as connection:
        command.upgrade(alembic_config(connection), "0005")
        connection.execute(sa.text(WORKER), {"facts": compact(facts)})
        connection.execute(
            sa.text(JOB), {"steps": compact({"probe_model_info": {"state": "succeeded", "output": probed}})}
        )
    with closing(Database(open_url(database_url), Sealer("secret"))) as database:
        worker, job = await database.read(workers.require, "w"), await database.read(jobs.require, "j")
    assert worker.facts.handoff == Handoff("rooms", transport=transport, is_corral_worker=is_ours)
    output = job.steps["probe_model_info"].output["handoff"]
    assert (output["transport"], output.get("is_corral_worker", False)) == (transport, is_ours)
