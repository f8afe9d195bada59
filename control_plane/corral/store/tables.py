"""The declared schema. Changing it needs a migration, and a test checks that the two agree.

Times are seconds since the epoch.
"""

from typing import Any

import msgspec
import sqlalchemy as sa

from corral.domain.applies import FleetText
from corral.domain.checks import FailingCheck
from corral.domain.declarations import DeclaredWorkflow, Notification
from corral.domain.deployments import Deployment, DeploymentRouting, Replica, RevisionRecord
from corral.domain.jobs import Definition, StepRecord
from corral.domain.key_usage import UsageCounts
from corral.domain.keys import Limits
from corral.domain.processes import ProcessRecord
from corral.domain.quotas import Claim
from corral.domain.request_records import RequestRecord
from corral.domain.routers import ModelDemand
from corral.domain.routes import Route
from corral.domain.specs import ModelSettings, WorkerSpec
from corral.domain.usage import Usage
from corral.domain.workers import Activity, DrainOwner, Facts, ReplicaOf, StagedChange


class Document(sa.TypeDecorator[Any]):
    """JSON text that is read back as a typed value."""

    impl = sa.Text
    cache_ok = True

    def __init__(self, shape: Any) -> None:
        super().__init__()
        self.shape = shape
        self._decoder = msgspec.json.Decoder(shape)

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> str | None:
        return None if value is None else msgspec.json.encode(value).decode()

    def process_result_value(self, value: Any, dialect: sa.Dialect) -> Any:
        return None if value is None else self._decoder.decode(value)


# SQLite numbers rows only in a column of type INTEGER.
Serial = sa.BigInteger().with_variant(sa.Integer(), "sqlite")

metadata = sa.MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "uq": "uq_%(table_name)s_%(column_0_name)s",
        "ix": "ix_%(table_name)s_%(column_0_name)s",
    }
)

registry = sa.Table(
    "registry",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("revision", sa.BigInteger, nullable=False),
    sa.Column("stamp", sa.Text),
    sa.Column("incarnation", sa.Text),
    sa.Column("drains_held_until", sa.Double),
)

revisions = sa.Table(
    "revisions",
    metadata,
    sa.Column("stamp", sa.Text, primary_key=True),
    sa.Column("revision", sa.BigInteger, nullable=False),
)

processes = sa.Table(
    "processes",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("record", Document(ProcessRecord), nullable=False),
    sa.Column("recorded_at", sa.Double, nullable=False),
)

workers = sa.Table(
    "workers",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("identity", sa.Text, nullable=False, unique=True),
    sa.Column("source", sa.Text, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("revision", sa.BigInteger, nullable=False, index=True),
    sa.Column("spec", Document(WorkerSpec), nullable=False),
    sa.Column("sealed_key", sa.Text),
    sa.Column("generation", sa.Integer, nullable=False),
    sa.Column("lifecycle", sa.Text, nullable=False, index=True),
    sa.Column("job_error", sa.Text),
    sa.Column("drain_reason", sa.Text),
    sa.Column("drain_revision", sa.BigInteger),
    sa.Column("cut", sa.Boolean, nullable=False),
    sa.Column("facts", Document(Facts)),
    sa.Column("health_error", sa.Text),
    # Requests sent by routers that have since left.
    sa.Column("past_requests", sa.BigInteger, nullable=False),
    sa.Column("api_key_env", sa.Text),
    sa.Column("flushed_at", sa.Double),
    sa.Column("staged", Document(StagedChange)),
    sa.Column("drain_owner", Document(DrainOwner)),
    sa.Column("failing_check", Document(FailingCheck)),
    sa.Column("replica_of", Document(ReplicaOf)),
)

poison_requests = sa.Table(
    "poison_requests",
    metadata,
    sa.Column("fingerprint", sa.Text, primary_key=True),
    sa.Column("blocked_until", sa.Double, nullable=False),
)

models = sa.Table(
    "models",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("settings", Document(ModelSettings), nullable=False),
    sa.Column("source", sa.Text, nullable=False, server_default="api"),
)

jobs = sa.Table(
    "jobs",
    metadata,
    sa.Column("number", Serial, primary_key=True),
    sa.Column("id", sa.Text, nullable=False, unique=True),
    sa.Column("workflow", sa.Text, nullable=False),
    # These hold a subject of any kind, under their released names. No foreign key: history outlives the subject.
    sa.Column("worker_id", sa.Text, key="subject_id", index=True),
    sa.Column("worker_url", sa.Text, key="subject_name"),
    sa.Column("generation", sa.Integer),
    sa.Column("params", Document(dict[str, Any]), nullable=False),
    sa.Column("state", sa.Text, nullable=False),
    sa.Column("steps", Document(dict[str, StepRecord]), nullable=False),
    sa.Column("error", sa.Text),
    sa.Column("epoch", sa.Integer, nullable=False),
    sa.Column("holder", sa.Text),
    # When the job may next be claimed. While it runs, that is the end of its lease.
    sa.Column("due_at", sa.Double, index=True),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("finished_at", sa.Double, index=True),
    sa.Column("parent_id", sa.Text),
    sa.Column("subject_kind", sa.Text),
    sa.Column("definition", Document(Definition), nullable=False, server_default="{}"),
    sa.Column("error_code", sa.Text),
    sa.Index("ix_jobs_parent_id", "parent_id", "state"),
    sa.Index(
        "one_running_job_per_subject",
        "subject_kind",
        "subject_id",
        unique=True,
        sqlite_where=sa.text("state = 'running'"),
        postgresql_where=sa.text("state = 'running'"),
    ),
)

job_items = sa.Table(
    "job_items",
    metadata,
    sa.Column("job_id", sa.ForeignKey(jobs.c.id, ondelete="CASCADE"), primary_key=True),
    sa.Column("kind", sa.Text, primary_key=True),
    sa.Column("position", sa.Integer, primary_key=True),
    sa.Column("item", Document(Any), nullable=False),
)

events = sa.Table(
    "events",
    metadata,
    sa.Column("id", Serial, primary_key=True),
    sa.Column("at", sa.Double, nullable=False, index=True),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("message", sa.Text, nullable=False),
    sa.Column("actor", sa.Text, nullable=False),
    sa.Column("worker_id", sa.Text, index=True),
    sa.Column("job_id", sa.Text),
    # Streams resume from an id, so pruning must not let one be used again.
    sqlite_autoincrement=True,
)

routers = sa.Table(
    "routers",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("address", sa.Text, nullable=False),
    sa.Column("revision", sa.BigInteger, nullable=False),
    sa.Column("lease_until", sa.Double, nullable=False),
    sa.Column("report_number", sa.BigInteger),
    sa.Column("queues", Document(dict[str, ModelDemand]), nullable=False, server_default="{}"),
)

traffic = sa.Table(
    "traffic",
    metadata,
    sa.Column("worker_id", sa.ForeignKey(workers.c.id, ondelete="CASCADE"), primary_key=True),
    sa.Column("router_id", sa.ForeignKey(routers.c.id, ondelete="CASCADE"), primary_key=True),
    sa.Column("in_flight", sa.Integer, nullable=False),
    sa.Column("requests_total", sa.BigInteger, nullable=False),
    sa.Column("circuit", sa.Text, nullable=False),
    sa.Column("error", sa.Text),
    sa.Column("suspicion", sa.Text),
    sa.Column("activity", Document(Activity), nullable=False, server_default="{}"),
)

leases = sa.Table(
    "leases",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("holder", sa.Text, nullable=False),
    sa.Column("lease_until", sa.Double, nullable=False),
)

tokenizers = sa.Table(
    "tokenizers",
    metadata,
    sa.Column("hash", sa.Text, primary_key=True),
    sa.Column("bundle", sa.LargeBinary, nullable=False),
    sa.Column("stored_at", sa.Double, nullable=False),
)

api_keys = sa.Table(
    "api_keys",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("hash", sa.Text, nullable=False, unique=True),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("role", sa.Text, nullable=False),
    sa.Column("models", Document(tuple[str, ...]), nullable=False),
    sa.Column("hint", sa.Text, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("created_by", sa.Text, nullable=False),
    sa.Column("expires_at", sa.Double),
    sa.Column("revoked_at", sa.Double),
    sa.Column("revision", sa.BigInteger, nullable=False, index=True),
    sa.Column("priority", sa.Text, nullable=False, server_default="standard"),
    sa.Column("weight", sa.Double, nullable=False, server_default="1"),
    sa.Column("limits", Document(Limits), nullable=False, server_default="{}"),
)

sessions = sa.Table(
    "sessions",
    metadata,
    sa.Column("hash", sa.Text, primary_key=True),
    sa.Column("sealed_key", sa.Text, nullable=False),
    sa.Column("expires_at", sa.Double, nullable=False),
)

usage = sa.Table(
    "usage",
    metadata,
    sa.Column("slot", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("counts", Document(Usage), nullable=False),
)

pod_workers = sa.Table(
    "pod_workers",
    metadata,
    sa.Column("worker_id", sa.ForeignKey(workers.c.id, ondelete="CASCADE"), primary_key=True),
    sa.Column("pod_uid", sa.Text, nullable=False),
    sa.Column("spec", Document(WorkerSpec), nullable=False),
)

discovery_problems = sa.Table(
    "discovery_problems",
    metadata,
    sa.Column("title", sa.Text, primary_key=True),
    sa.Column("scope", sa.Text, nullable=False),
    sa.Column("detail", sa.Text, nullable=False),
    sa.Column("code", sa.Text),
)

workflows = sa.Table(
    "workflows",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("declared", Document(DeclaredWorkflow), nullable=False),
    sa.Column("source", sa.Text, nullable=False),
)

notifications = sa.Table(
    "notifications",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("declared", Document(Notification), nullable=False),
    sa.Column("source", sa.Text, nullable=False),
    sa.Column("event_id", sa.BigInteger, nullable=False),
    sa.Column("event_at", sa.Double),
    sa.Column("error", sa.Text),
)

secrets = sa.Table(
    "secrets",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("sealed", sa.Text, nullable=False),
)

responses = sa.Table(
    "responses",
    metadata,
    sa.Column("hash", sa.Text, primary_key=True),
    # Where it would begin in a log of all that were stored. This bounds their total without summing them.
    sa.Column("position", sa.BigInteger, nullable=False, index=True),
    sa.Column("size", sa.BigInteger, nullable=False),
    sa.Column("expires_at", sa.Double, nullable=False, index=True),
    sa.Column("sealed", sa.LargeBinary, nullable=False),
)

applies = sa.Table(
    "applies",
    metadata,
    sa.Column("number", Serial, primary_key=True),
    sa.Column("at", sa.Double, nullable=False),
    sa.Column("source", sa.Text, nullable=False, index=True),
    sa.Column("actor", sa.Text, nullable=False),
    sa.Column("message", sa.Text),
    sa.Column("summary", sa.Text, nullable=False),
    # No foreign key: an apply outlives its job. `stopped` then tells whether that failed or was cancelled.
    sa.Column("job_id", sa.Text, index=True),
    sa.Column("stopped", sa.Text),
    sa.Column("rollback_to", sa.BigInteger),
    sa.Column("files", Document(list[FleetText]), nullable=False),
    sa.Column("diff", Document(dict[str, Any]), nullable=False),
    sqlite_autoincrement=True,
)

# No foreign key: what a router has used still counts after it has left.
key_quotas = sa.Table(
    "key_quotas",
    metadata,
    sa.Column("key_id", sa.Text, primary_key=True),
    sa.Column("router_id", sa.Text, primary_key=True),
    sa.Column("claim", Document(Claim), nullable=False),
    sa.Column("updated_at", sa.Double, nullable=False, index=True),
)

key_usage = sa.Table(
    "key_usage",
    metadata,
    sa.Column("day", sa.Text, primary_key=True),
    sa.Column("key_id", sa.Text, primary_key=True),
    sa.Column("model", sa.Text, primary_key=True),
    sa.Column("key", sa.Text, nullable=False),
    *(sa.Column(name, sa.BigInteger, nullable=False) for name in UsageCounts.__struct_fields__),
)

# The last batch that each router has added to `key_usage`.
usage_batches = sa.Table(
    "usage_batches",
    metadata,
    sa.Column("router_id", sa.Text, primary_key=True),
    sa.Column("number", sa.BigInteger, nullable=False),
    sa.Column("at", sa.Double, nullable=False),
)

requests = sa.Table(
    "requests",
    metadata,
    sa.Column("number", Serial, primary_key=True),
    sa.Column("id", sa.Text, nullable=False, index=True),
    sa.Column("at", sa.Double, nullable=False),
    sa.Column("key", sa.Text, nullable=False),
    sa.Column("model", sa.Text),
    sa.Column("status", sa.Integer, nullable=False),
    sa.Column("record", Document(RequestRecord), nullable=False),
    sqlite_autoincrement=True,
)

routes = sa.Table(
    "routes",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("declared", Document(Route), nullable=False),
    sa.Column("source", sa.Text, nullable=False),
)

deployments = sa.Table(
    "deployments",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("deployment", Document(Deployment), nullable=False),
    # Apart from the rest, since every snapshot reads it.
    sa.Column("routing", Document(DeploymentRouting), nullable=False),
)

deployment_revisions = sa.Table(
    "deployment_revisions",
    metadata,
    sa.Column("deployment", sa.ForeignKey(deployments.c.name, ondelete="CASCADE"), primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("record", Document(RevisionRecord), nullable=False),
)

replicas = sa.Table(
    "replicas",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("deployment", sa.ForeignKey(deployments.c.name, ondelete="CASCADE"), nullable=False, index=True),
    sa.Column("replica", Document(Replica), nullable=False),
    sa.Column("ended_at", sa.Double),
    # The end of its log. Only its driver can read that, so another process asks for a fresh copy here.
    sa.Column("log", sa.Text),
    sa.Column("wants_log", sa.Boolean, nullable=False),
)

deployment_load = sa.Table(
    "deployment_load",
    metadata,
    sa.Column("deployment", sa.ForeignKey(deployments.c.name, ondelete="CASCADE"), primary_key=True),
    sa.Column("slot", sa.BigInteger, primary_key=True),
    sa.Column("role", sa.Text, primary_key=True),
    sa.Column("work", sa.Double, nullable=False),
    sa.Column("waiting", sa.Integer, nullable=False),
    sa.Column("wanted", sa.Integer, nullable=False),
    sa.Column("ready", sa.Integer, nullable=False),
)

# What the process that runs each driver may start, for the processes that take deployments by REST.
drivers = sa.Table(
    "drivers",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("allowed", Document(tuple[str, ...]), nullable=False),
)
