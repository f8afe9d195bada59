"""Named keys, browser sessions, and the usage that the charts show."""

import uuid

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    connection = op.get_bind()
    generated = connection.execute(sa.text("SELECT hash, name, role, created_at FROM api_keys")).mappings().all()
    op.drop_table("api_keys")
    api_keys = op.create_table(
        "api_keys",
        sa.Column("id", sa.Text),
        sa.Column("hash", sa.Text, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("role", sa.Text, nullable=False),
        sa.Column("models", sa.Text, nullable=False),
        sa.Column("hint", sa.Text, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("created_by", sa.Text, nullable=False),
        sa.Column("expires_at", sa.Double),
        sa.Column("revoked_at", sa.Double),
        sa.Column("revision", sa.BigInteger, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_api_keys"),
        sa.UniqueConstraint("hash", name="uq_api_keys_hash"),
    )
    op.create_index("ix_api_keys_revision", "api_keys", ["revision"])
    for key in generated:
        bumped = connection.execute(sa.text("UPDATE registry SET revision = revision + 1 RETURNING revision"))
        added = {"id": str(uuid.uuid4()), "models": "[]", "hint": "", "created_by": "system"}
        connection.execute(api_keys.insert().values(**key, **added, revision=bumped.scalar_one()))

    op.create_table(
        "sessions",
        sa.Column("hash", sa.Text),
        sa.Column("sealed_key", sa.Text, nullable=False),
        sa.Column("expires_at", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("hash", name="pk_sessions"),
    )
    op.create_table(
        "usage",
        sa.Column("slot", sa.BigInteger, autoincrement=False),
        sa.Column("counts", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("slot", name="pk_usage"),
    )
