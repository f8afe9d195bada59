"""Changes that wait for a probe, who drained each worker, and requests that crash workers."""

import json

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
    _record_bulk_drains()


def _record_bulk_drains() -> None:
    """So that a pool that was drained before the upgrade can be resumed after it."""
    connection = op.get_bind()
    drained_in_bulk = sa.text("""
        SELECT workers.id, workers.drain_reason, parent.params FROM workers
        JOIN jobs AS child ON child.worker_id = workers.id AND child.generation = workers.generation
        JOIN jobs AS parent ON parent.id = child.parent_id
        WHERE child.workflow = 'drain' AND parent.workflow = 'maintain'
    """)
    for worker_id, reason, text in connection.execute(drained_in_bulk).all():
        params = json.loads(text)
        request, owner = params["request"], {"actor": params["actor"]}
        if reason != request.get("reason"):
            continue  # it was drained before the bulk job came to it
        if request.get("worker_ids") is None:
            owner["selector"] = {"pool": request.get("pool"), "labels": request.get("labels", {})}
        update = sa.text("UPDATE workers SET drain_owner = :owner WHERE id = :id")
        connection.execute(update, {"owner": json.dumps(owner), "id": worker_id})
