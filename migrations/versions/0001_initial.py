"""The registry, jobs, events, routers, tokenizers and keys."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

Serial = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    registry = op.create_table(
        "registry",
        sa.Column("id", sa.Integer, autoincrement=False),
        sa.Column("revision", sa.BigInteger, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_registry"),
    )
    op.bulk_insert(registry, [{"id": 1, "revision": 0}])

    op.create_table(
        "workers",
        sa.Column("id", sa.Text),
        sa.Column("identity", sa.Text, nullable=False),
        sa.Column("source", sa.Text, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("revision", sa.BigInteger, nullable=False),
        sa.Column("spec", sa.Text, nullable=False),
        sa.Column("sealed_key", sa.Text),
        sa.Column("generation", sa.Integer, nullable=False),
        sa.Column("lifecycle", sa.Text, nullable=False),
        sa.Column("job_error", sa.Text),
        sa.Column("drain_reason", sa.Text),
        sa.Column("drain_revision", sa.BigInteger),
        sa.Column("cut", sa.Boolean, nullable=False),
        sa.Column("facts", sa.Text),
        sa.Column("health_error", sa.Text),
        sa.Column("past_requests", sa.BigInteger, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_workers"),
        sa.UniqueConstraint("identity", name="uq_workers_identity"),
    )
    op.create_index("ix_workers_revision", "workers", ["revision"])
    op.create_index("ix_workers_lifecycle", "workers", ["lifecycle"])

    op.create_table(
        "models",
        sa.Column("id", sa.Text),
        sa.Column("settings", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_models"),
    )

    op.create_table(
        "jobs",
        sa.Column("number", Serial),
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("workflow", sa.Text, nullable=False),
        sa.Column("worker_id", sa.Text),
        sa.Column("worker_url", sa.Text),
        sa.Column("generation", sa.Integer),
        sa.Column("params", sa.Text, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("steps", sa.Text, nullable=False),
        sa.Column("error", sa.Text),
        sa.Column("epoch", sa.Integer, nullable=False),
        sa.Column("holder", sa.Text),
        sa.Column("due_at", sa.Double),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("finished_at", sa.Double),
        sa.PrimaryKeyConstraint("number", name="pk_jobs"),
        sa.UniqueConstraint("id", name="uq_jobs_id"),
    )
    op.create_index("ix_jobs_worker_id", "jobs", ["worker_id"])
    op.create_index("ix_jobs_due_at", "jobs", ["due_at"])
    op.create_index("ix_jobs_finished_at", "jobs", ["finished_at"])
    running = sa.text("state = 'running'")
    op.create_index(
        "one_running_job_per_worker",
        "jobs",
        ["worker_id"],
        unique=True,
        sqlite_where=running,
        postgresql_where=running,
    )

    op.create_table(
        "events",
        sa.Column("id", Serial),
        sa.Column("at", sa.Double, nullable=False),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("message", sa.Text, nullable=False),
        sa.Column("actor", sa.Text, nullable=False),
        sa.Column("worker_id", sa.Text),
        sa.Column("job_id", sa.Text),
        sa.PrimaryKeyConstraint("id", name="pk_events"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_events_at", "events", ["at"])
    op.create_index("ix_events_worker_id", "events", ["worker_id"])

    op.create_table(
        "routers",
        sa.Column("id", sa.Text),
        sa.Column("address", sa.Text, nullable=False),
        sa.Column("revision", sa.BigInteger, nullable=False),
        sa.Column("lease_until", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_routers"),
    )

    op.create_table(
        "traffic",
        sa.Column("worker_id", sa.Text),
        sa.Column("router_id", sa.Text),
        sa.Column("in_flight", sa.Integer, nullable=False),
        sa.Column("requests_total", sa.BigInteger, nullable=False),
        sa.Column("circuit", sa.Text, nullable=False),
        sa.Column("error", sa.Text),
        sa.PrimaryKeyConstraint("worker_id", "router_id", name="pk_traffic"),
        sa.ForeignKeyConstraint(["worker_id"], ["workers.id"], name="fk_traffic_worker_id", ondelete="CASCADE"),
        sa.ForeignKeyConstraint(["router_id"], ["routers.id"], name="fk_traffic_router_id", ondelete="CASCADE"),
    )

    op.create_table(
        "leases",
        sa.Column("name", sa.Text),
        sa.Column("holder", sa.Text, nullable=False),
        sa.Column("lease_until", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("name", name="pk_leases"),
    )

    op.create_table(
        "tokenizers",
        sa.Column("hash", sa.Text),
        sa.Column("bundle", sa.LargeBinary, nullable=False),
        sa.Column("stored_at", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("hash", name="pk_tokenizers"),
    )

    op.create_table(
        "api_keys",
        sa.Column("hash", sa.Text),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("role", sa.Text, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("hash", name="pk_api_keys"),
        sa.UniqueConstraint("name", name="uq_api_keys_name"),
    )
