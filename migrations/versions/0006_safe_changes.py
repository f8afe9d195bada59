"""Changes that wait for a probe, who drained each worker, and requests that crash workers."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("workers", sa.Column("staged", sa.Text))
    op.add_column("workers", sa.Column("drain_owner", sa.Text))
    op.create_table(
        "poison_requests",
        sa.Column("fingerprint", sa.Text, nullable=False),
        sa.Column("blocked_until", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("fingerprint", name="pk_poison_requests"),
    )
