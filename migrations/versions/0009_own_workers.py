"""Corral's own workers were told apart by the wording of their transport's name. They get a field."""

import re

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"

_OLD = re.compile(r'"transport":"Corral\'s ([^"]*) transfer"')


def upgrade() -> None:
    connection = op.get_bind()
    # An open job may hold a probe's result that it has yet to give to its worker.
    for table, column in (("workers", "facts"), ("jobs", "steps")):
        found = sa.text(f"SELECT id, {column} FROM {table} WHERE {column} LIKE :pattern")
        update = sa.text(f"UPDATE {table} SET {column} = :text WHERE id = :id")
        for row_id, text in connection.execute(found, {"pattern": "%Corral's %"}).all():
            connection.execute(update, {"id": row_id, "text": _OLD.sub(_fields, text)})


def _fields(match: re.Match[str]) -> str:
    transport = "null" if match[1] == "None" else f'"{match[1]}"'
    return f'"transport":{transport},"is_corral_worker":true'
