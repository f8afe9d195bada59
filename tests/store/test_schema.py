import re
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from corral.domain.errors import StartupError
from corral.domain.snapshot import Snapshot
from corral.store import snapshots
from corral.store.backends import open_url
from corral.store.database import Database
from corral.store.migrating import alembic_config
from corral.store.sealing import Sealer
from corral.store.sqlite import Sqlite
from corral.store.tables import metadata
from tests.support.processes import run_corral


def definitions(engine):
    """Each table's and index's SQL, as a set of clauses. Alembic's comparison misses partial indexes."""
    with engine.connect() as connection:
        rows = connection.exec_driver_sql("SELECT name, sql FROM sqlite_master WHERE tbl_name != 'alembic_version'")
        return {name: set(re.split(r"\s*[,\n]\s*", sql or "")) for name, sql in rows}


def test_the_migrations_give_the_declared_schema(database_url):
    with open_url(database_url).engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


async def test_a_database_of_the_first_schema_opens_whole(database_url):
    with sa.create_engine(database_url.replace("postgresql:", "postgresql+psycopg:")).begin() as connection:
        command.upgrade(alembic_config(connection), "0001")
        connection.exec_driver_sql("UPDATE registry SET revision = 1")
        connection.exec_driver_sql(
            "INSERT INTO api_keys (hash, name, role, created_at) VALUES ('h', 'admin', 'admin', 0)"
        )
        connection.exec_driver_sql("""INSERT INTO models VALUES ('m', '{"aliases": ["default"]}')""")
        connection.exec_driver_sql("""
            INSERT INTO workers
                (id, identity, source, created_at, revision, spec, generation, lifecycle, cut, past_requests)
            VALUES ('w', 'gpu:80', 'api', 0, 1, '{"url": "http://gpu:80"}', 1, 'pending', false, 0)""")
    with closing(Database(open_url(database_url), Sealer("secret"))) as database:
        snapshot = await database.read(snapshots.load, Snapshot())
    assert (snapshot.workers["w"].spec.pool, snapshot.aliases) == ("default", {"default": "m"})
    assert (snapshot.keys["h"].role, snapshot.keys["h"].state(1)) == ("admin", "active")


def test_a_newer_schema_is_refused_on_either_database(database_url):
    with open_url(database_url).engine.begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(StartupError, match="newer version"):
        open_url(database_url)


def test_the_migrations_give_the_declared_sql(tmp_path):
    migrated = Sqlite(tmp_path / "corral.db").engine
    declared = sa.create_engine("sqlite://")
    metadata.create_all(declared)
    assert definitions(migrated) == definitions(declared)


def test_a_database_from_a_newer_version_is_refused_untouched(tmp_path):
    path = tmp_path / "corral.db"
    Sqlite(path).engine.dispose()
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
            Sqlite(path)
        assert path.read_bytes() == before


def test_processes_that_start_together_share_one_new_database(start_corral, database_url):
    with ThreadPoolExecutor() as pool:
        started = list(pool.map(lambda _: start_corral("--database-url", database_url), range(3)))
    assert [corral.get("/workers")["total"] for corral in started] == [0, 0, 0]
