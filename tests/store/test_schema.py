import re
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from corral.domain.errors import StartupError
from corral.store.sqlite import open_sqlite
from corral.store.tables import metadata
from tests.support.processes import run_corral


def definitions(engine):
    """Each table's and index's SQL, as a set of clauses. Alembic's comparison misses partial indexes."""
    with engine.connect() as connection:
        rows = connection.exec_driver_sql("SELECT name, sql FROM sqlite_master WHERE tbl_name != 'alembic_version'")
        return {name: set(re.split(r"\s*[,\n]\s*", sql or "")) for name, sql in rows}


def test_the_migrations_give_the_declared_schema(tmp_path):
    migrated = open_sqlite(tmp_path / "corral.db")
    with migrated.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []
    declared = sa.create_engine("sqlite://")
    metadata.create_all(declared)
    assert definitions(migrated) == definitions(declared)


def test_a_database_from_a_newer_version_is_refused_untouched(tmp_path):
    path = tmp_path / "corral.db"
    open_sqlite(path).dispose()
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
    before = path.read_bytes()
    result = run_corral("serve", "--port", 0, "--data-dir", tmp_path)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "newer version" in line and "9999" in line
    assert path.read_bytes() == before


def test_a_file_that_is_not_ours_is_refused_untouched(tmp_path):
    foreign, garbage = tmp_path / "foreign.db", tmp_path / "garbage.db"
    with closing(sqlite3.connect(foreign)) as connection:
        connection.execute("CREATE TABLE recipes (name)")
    garbage.write_bytes(b"not a database" * 100)
    for path, cause in [(foreign, "not a Corral database"), (garbage, "not a database")]:
        before = path.read_bytes()
        with pytest.raises(StartupError, match=cause):
            open_sqlite(path)
        assert path.read_bytes() == before


def test_processes_that_start_together_share_one_new_database(start_corral):
    with ThreadPoolExecutor() as pool:
        started = list(pool.map(lambda _: start_corral(), range(3)))
    assert [corral.get("/workers")["total"] for corral in started] == [0, 0, 0]
