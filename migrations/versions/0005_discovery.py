"""Kubernetes discovery: the pod that each of its workers came from, and its problems."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.create_table(
        "pod_workers",
        sa.Column("worker_id", sa.Text, nullable=False),
        sa.Column("pod_uid", sa.Text, nullable=False),
        sa.Column("spec", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("worker_id", name="pk_pod_workers"),
        sa.ForeignKeyConstraint(["worker_id"], ["workers.id"], name="fk_pod_workers_worker_id", ondelete="CASCADE"),
    )
    op.create_table(
        "discovery_problems",
        sa.Column("title", sa.Text, nullable=False),
        sa.Column("scope", sa.Text, nullable=False),
        sa.Column("detail", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("title", name="pk_discovery_problems"),
    )
