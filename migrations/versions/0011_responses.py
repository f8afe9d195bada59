"""Stored responses of the Responses API."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.create_table(
        "responses",
        sa.Column("hash", sa.Text, nullable=False),
        sa.Column("position", sa.BigInteger, nullable=False),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("expires_at", sa.Double, nullable=False),
        sa.Column("sealed", sa.LargeBinary, nullable=False),
        sa.PrimaryKeyConstraint("hash", name="pk_responses"),
    )
    op.create_index("ix_responses_position", "responses", ["position"])
    op.create_index("ix_responses_expires_at", "responses", ["expires_at"])
