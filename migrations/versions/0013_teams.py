"""Keys' priorities and limits, their usage, routes, and the records of failed and slow requests."""

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    op.add_column("api_keys", sa.Column("priority", sa.Text, nullable=False, server_default="standard"))
    op.add_column("api_keys", sa.Column("weight", sa.Double, nullable=False, server_default="1"))
    op.add_column("api_keys", sa.Column("limits", sa.Text, nullable=False, server_default="{}"))
    op.add_column("routers", sa.Column("queues", sa.Text, nullable=False, server_default="{}"))
    op.create_table(
        "key_quotas",
        sa.Column("key_id", sa.Text, nullable=False),
        sa.Column("router_id", sa.Text, nullable=False),
        sa.Column("claim", sa.Text, nullable=False),
        sa.Column("updated_at", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("key_id", "router_id", name="pk_key_quotas"),
    )
    op.create_index("ix_key_quotas_updated_at", "key_quotas", ["updated_at"])
    counts = ("requests", "prompt_tokens", "cached_tokens", "output_tokens", "estimated_requests")
    op.create_table(
        "key_usage",
        sa.Column("day", sa.Text, nullable=False),
        sa.Column("key_id", sa.Text, nullable=False),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("key", sa.Text, nullable=False),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in counts),
        sa.PrimaryKeyConstraint("day", "key_id", "model", name="pk_key_usage"),
    )
    op.create_table(
        "usage_batches",
        sa.Column("router_id", sa.Text, nullable=False),
        sa.Column("number", sa.BigInteger, nullable=False),
        sa.Column("at", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("router_id", name="pk_usage_batches"),
    )
    op.create_table(
        "requests",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("at", sa.Double, nullable=False),
        sa.Column("key", sa.Text, nullable=False),
        sa.Column("model", sa.Text),
        sa.Column("status", sa.Integer, nullable=False),
        sa.Column("record", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("number", name="pk_requests"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_requests_id", "requests", ["id"])
    op.create_table(
        "routes",
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("declared", sa.Text, nullable=False),
        sa.Column("source", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("name", name="pk_routes"),
    )
