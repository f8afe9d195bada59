"""The history of applied fleet files."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    op.create_table(
        "applies",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("at", sa.Double, nullable=False),
        sa.Column("source", sa.Text, nullable=False),
        sa.Column("actor", sa.Text, nullable=False),
        sa.Column("message", sa.Text),
        sa.Column("summary", sa.Text, nullable=False),
        sa.Column("job_id", sa.Text),
        sa.Column("stopped", sa.Text),
        sa.Column("rollback_to", sa.BigInteger),
        sa.Column("files", sa.Text, nullable=False),
        sa.Column("diff", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("number", name="pk_applies"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_applies_source", "applies", ["source"])
    op.create_index("ix_applies_job_id", "applies", ["job_id"])
