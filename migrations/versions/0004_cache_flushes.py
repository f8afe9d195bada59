"""When a worker's cache was last flushed, so that every router forgets what it held."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("workers", sa.Column("flushed_at", sa.Double))
