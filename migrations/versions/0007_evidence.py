"""What shows that a process has stopped, and that the database has lost commits."""

import secrets

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("registry", sa.Column("stamp", sa.Text))
    op.add_column("registry", sa.Column("incarnation", sa.Text))
    op.add_column("registry", sa.Column("drains_held_until", sa.Double))
    op.add_column("routers", sa.Column("report_number", sa.BigInteger))
    op.create_table(
        "revisions",
        sa.Column("stamp", sa.Text, nullable=False),
        sa.Column("revision", sa.BigInteger, nullable=False),
        sa.PrimaryKeyConstraint("stamp", name="pk_revisions"),
    )
    op.create_table(
        "processes",
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("record", sa.Text, nullable=False),
        sa.Column("recorded_at", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_processes"),
    )
    op.execute(sa.text("UPDATE registry SET stamp = :stamp").bindparams(stamp=secrets.token_hex(8)))
    op.execute("INSERT INTO revisions (stamp, revision) SELECT stamp, revision FROM registry")
