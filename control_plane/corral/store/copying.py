"""Copying every declared table from SQLite to PostgreSQL, in one transaction."""

from collections.abc import Iterable, Iterator
from typing import Any

import sqlalchemy as sa

from corral.domain.errors import StartupError
from corral.store import migrating
from corral.store.calls import StoreUnavailable
from corral.store.postgres import Postgres
from corral.store.tables import metadata, registry, revisions

_BATCH_ROWS, _BATCH_BYTES = 1000, 8 << 20
# The migrations put a row in each of these.
_SEEDED = ("alembic_version", registry.name, revisions.name)

_Row = dict[str, Any]


def copy_tables(source: sa.Connection, target: Postgres) -> dict[str, int]:
    """Returns the number of rows by table. The source has the current schema. The target gets all of it, or nothing."""
    doing = "open"
    try:
        with target.connect() as connection, connection.begin():
            target.lock(connection)
            migrating.refuse_unknown_schema(connection, target.name)
            _refuse_data(connection, target.name)
            doing = "create the tables in"
            migrating.upgrade(connection)
            for table in reversed(metadata.sorted_tables):
                connection.execute(table.delete())
            copied = {}
            for table in metadata.sorted_tables:
                doing = f"copy the table {table.name} to"
                copied[table.name] = _copy_rows(source, connection, table)
                _continue_sequence(source, connection, table)
            # No commit was lost, so the first process need not pause drains as after a restore.
            connection.execute(registry.update().values(incarnation=None))
            doing = "commit to"
    except (sa.exc.DBAPIError, StoreUnavailable) as error:
        cause = target.explain(error) if isinstance(error, sa.exc.DBAPIError) else error.message
        # A commit whose reply was lost may have been applied.
        outcome = (
            "Run it again: a target that has the copy is refused" if doing == "commit to" else "Nothing was copied"
        )
        raise StartupError(f"Cannot {doing} {target.name}: {cause.rstrip('.')}. {outcome}") from None
    return copied


def _refuse_data(target: sa.Connection, name: str) -> None:
    """By the tables that it has, since its schema may be older."""
    tables = sorted(set(sa.inspect(target).get_table_names()).difference(_SEEDED))
    if used := [
        table for table in tables if target.execute(sa.select(1).select_from(sa.table(table)).limit(1)).first()
    ]:
        raise StartupError(
            f"{name} already has rows in {', '.join(used)}, and was left untouched. Use an empty database"
        )


def _copy_rows(source: sa.Connection, target: sa.Connection, table: sa.Table) -> int:
    # Documents go as text. Decoding them would drop the fields that this version does not know.
    columns = [sa.column(column.name, getattr(column.type, "impl_instance", column.type)) for column in table.columns]
    plain, count = sa.table(table.name, *columns), 0
    rows = (
        {name: _storable(value) for name, value in row.items()} for row in source.execute(plain.select()).mappings()
    )
    for batch in _batches(rows):
        target.execute(plain.insert(), batch)
        count += len(batch)
    return count


def _storable(value: Any) -> Any:
    """PostgreSQL's text cannot hold NUL, which an engine's or a hook's error message may have."""
    return value.replace("\0", "\N{REPLACEMENT CHARACTER}") if isinstance(value, str) else value


def _batches(rows: Iterable[_Row]) -> Iterator[list[_Row]]:
    """Bounded in bytes too, since a tokenizer or a response may take megabytes."""
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += sum(len(value) for value in row.values() if isinstance(value, str | bytes))
        if len(batch) == _BATCH_ROWS or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _continue_sequence(source: sa.Connection, target: sa.Connection, table: sa.Table) -> None:
    """Past the ids of pruned rows too: receivers and streams resume from an event's id."""
    if (column := table.autoincrement_column) is None:
        return
    highest = source.execute(sa.select(sa.func.max(column))).scalar()
    given_out = source.execute(sa.text("SELECT seq FROM sqlite_sequence WHERE name = :name"), {"name": table.name})
    if last := max(highest or 0, given_out.scalar() or 0):
        target.execute(sa.select(sa.func.setval(sa.func.pg_get_serial_sequence(table.name, column.name), last)))
