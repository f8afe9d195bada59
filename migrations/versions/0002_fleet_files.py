"""Jobs that start other jobs, and where keys and model settings came from."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("workers", sa.Column("api_key_env", sa.Text))
    op.add_column("models", sa.Column("source", sa.Text, nullable=False, server_default="api"))
    op.add_column("jobs", sa.Column("parent_id", sa.Text))
    op.create_index("ix_jobs_parent_id", "jobs", ["parent_id", "state"])
    op.create_table(
        "job_items",
        sa.Column("job_id", sa.Text),
        sa.Column("kind", sa.Text),
        sa.Column("position", sa.Integer),
        sa.Column("item", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("job_id", "kind", "position", name="pk_job_items"),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name="fk_job_items_job_id", ondelete="CASCADE"),
    )
