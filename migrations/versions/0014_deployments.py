"""Deployments, with their revisions, replicas and load."""

import sqlalchemy as sa
from alembic import op

revision = "0014"
down_revision = "0013"


def _of_deployment(table: str) -> sa.ForeignKeyConstraint:
    return sa.ForeignKeyConstraint(
        ["deployment"], ["deployments.name"], name=f"fk_{table}_deployment", ondelete="CASCADE"
    )


def upgrade() -> None:
    op.add_column("workers", sa.Column("replica_of", sa.Text))
    op.create_table(
        "deployments",
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("deployment", sa.Text, nullable=False),
        sa.Column("routing", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("name", name="pk_deployments"),
    )
    op.create_table(
        "deployment_revisions",
        sa.Column("deployment", sa.Text, nullable=False),
        sa.Column("number", sa.Integer, nullable=False),
        sa.Column("record", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("deployment", "number", name="pk_deployment_revisions"),
        _of_deployment("deployment_revisions"),
    )
    op.create_table(
        "replicas",
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("deployment", sa.Text, nullable=False),
        sa.Column("replica", sa.Text, nullable=False),
        sa.Column("ended_at", sa.Double),
        sa.Column("log", sa.Text),
        sa.Column("wants_log", sa.Boolean, nullable=False),
        sa.PrimaryKeyConstraint("name", name="pk_replicas"),
        _of_deployment("replicas"),
    )
    op.create_index("ix_replicas_deployment", "replicas", ["deployment"])
    op.create_table(
        "deployment_load",
        sa.Column("deployment", sa.Text, nullable=False),
        sa.Column("slot", sa.BigInteger, nullable=False),
        sa.Column("role", sa.Text, nullable=False),
        sa.Column("work", sa.Double, nullable=False),
        *(sa.Column(name, sa.Integer, nullable=False) for name in ("waiting", "wanted", "ready")),
        sa.PrimaryKeyConstraint("deployment", "slot", "role", name="pk_deployment_load"),
        _of_deployment("deployment_load"),
    )
    op.create_table(
        "drivers",
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("allowed", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("name", name="pk_drivers"),
    )
