"""`corral db copy`"""

import json
import sqlite3
from contextlib import closing

import psycopg
import pytest
import sqlalchemy as sa
from click.testing import CliRunner

from corral.app.cli import main
from corral.domain.errors import StartupError
from corral.store import tables
from corral.store.backends import open_url
from corral.store.sqlite import Sqlite
from corral.store.sqlite_snapshot import snapshot_of
from tests.releases.sample import SECRET_KEY, restore, sample_engines, with_ports
from tests.releases.test_samples import LIVE_FIELDS, SAMPLES, assert_kept, by_id
from tests.support.corral import MODEL, NO_CHECKS, bearer
from tests.support.processes import run_corral

EVENT = "INSERT INTO events (id, at, kind, message, actor) VALUES (?, 0, 'worker.added', ?, 'test')"


def copy(source, target, *flags):
    return CliRunner().invoke(main, ["db", "copy", "--from", str(source), "--to", target, *map(str, flags)])


def contents(url):
    """Every row of every table, as it is stored."""
    engine = sa.create_engine(url.replace("postgresql:", "postgresql+psycopg:"), poolclass=sa.NullPool)
    (schema := sa.MetaData()).reflect(engine)
    with engine.connect() as connection:
        return {
            name: sorted(
                map(tuple, connection.execute(sa.select(*(table.c[c] for c in sorted(table.c.keys()))))), key=repr
            )
            for name, table in schema.tables.items()
        }


def execute(path, *statements):
    with closing(sqlite3.connect(path)) as connection, connection:
        for statement in statements:
            connection.execute(*statement)


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("CORRAL_DATA_DIR", str(tmp_path))
    Sqlite(tmp_path / "corral.db").engine.dispose()
    return tmp_path / "corral.db"


def test_a_fleet_goes_on_where_it_was(start_corral, postgres, http_engine, grpc_engine):
    corral, target = start_corral(*NO_CHECKS), postgres.new_database()
    corral.add(http_engine(models=["keyed"], api_key="key").url, api_key="key")
    corral.add(grpc_engine().url)
    corral.finish(corral.drain(corral.add(http_engine().url), reason="repair"))
    late = http_engine(started=False)
    registration = corral.post_worker(late.url)
    caller = bearer(corral.make_key("team", "inference")["key"])
    response = corral.request("POST", "/v1/responses", {"model": MODEL, "input": "Hello"}, caller).json()
    command = ("db", "copy", "--data-dir", corral.data_dir)
    refused = run_corral(*command, env={"CORRAL_DATABASE_URL": target})
    assert (refused.returncode, contents(target)) == (1, {}) and "is in use" in refused.stderr
    before = by_id(corral.get("/workers")["workers"], LIVE_FIELDS)
    assert corral.terminate() == 0

    copied = run_corral(*command, "--to", target)
    key_file = corral.data_dir / "secret.key"
    assert (copied.returncode, copied.stderr) == (0, "") and str(key_file) in copied.stdout
    assert key_file.read_text().strip() not in copied.stdout
    old, new = contents(f"sqlite:///{corral.data_dir}/corral.db"), contents(target)
    assert old.keys() == new.keys() > tables.metadata.tables.keys()
    assert [name for name in old if old[name] != new[name]] == ["registry"], "but for its incarnation"

    moved = start_corral("--database-url", target, "--secret-key", key_file.read_text().strip(), folder="elsewhere")
    assert_kept(before, by_id(moved.get("/workers")["workers"]))
    assert moved.chat("keyed", caller).ok and moved.chat(MODEL, caller).ok
    assert moved.request("GET", f"/v1/responses/{response['id']}", headers=caller).json() == response
    late.start()
    moved.finish(registration)
    moved.finish(moved.drain(registration["worker_id"]))
    assert moved.events("drains.held") == []


def test_a_released_database_is_migrated_in_the_copy_alone(tmp_path, postgres, start_corral, tiny_model, cleanup):
    engines, target, path = (
        cleanup.enter_context(sample_engines(tiny_model)),
        postgres.new_database(),
        tmp_path / "old.db",
    )
    dump, said = (with_ports((SAMPLES[0] / name).read_text(), engines) for name in ("sqlite.sql", "sqlite.json"))
    restore(dump, f"sqlite:///{path}")
    execute(path, ["INSERT INTO routers (id, address, revision, lease_until) VALUES ('crashed', 'a:1', 0, 0)"])
    before = contents(f"sqlite:///{path}")
    result = copy(path, target, "--data-dir", tmp_path / "none", "--secret-key", "wrong")
    assert result.exit_code == 0 and "some secrets need a key" in result.stderr, result.output
    assert contents(f"sqlite:///{path}") == before and not (tmp_path / "none").exists()

    corral = start_corral("--database-url", target, "--secret-key", SECRET_KEY, "--only", "api")
    assert_kept(by_id(json.loads(said)["workers"], LIVE_FIELDS), by_id(corral.get("/workers")["workers"]))
    assert corral.get("/routers")["routers"] == [], "it would block every drain"


def test_ids_go_on_past_pruned_rows(source, postgres):
    rows = [(EVENT, (number, "a\0b")) for number in (*range(1, 2501), 9000)]
    execute(source, *rows, ["DELETE FROM events WHERE id = 9000"])
    open_url(target := postgres.new_database()).engine.dispose()  # a schema with no rows is empty enough
    assert copy(f"sqlite:///{source}", target).exit_code == 0
    with psycopg.connect(target) as connection:
        assert connection.execute("SELECT count(*), min(message) FROM events").fetchone() == (2500, "a\ufffdb")
        assert connection.execute("SELECT nextval(pg_get_serial_sequence('events', 'id'))").fetchone() == (9001,)


def test_a_target_in_another_encoding_gets_the_text_or_nothing(source, postgres, monkeypatch):
    def database_in(encoding):
        postgres.execute(f"CREATE DATABASE in_{encoding} ENCODING '{encoding}' TEMPLATE template0", "SELECT 1")
        return postgres.url.removesuffix("postgres") + f"in_{encoding}"

    execute(source, (EVENT, (1, "磁盘")))
    assert "Nothing was copied" in copy(source, database_in("latin1")).stderr

    monkeypatch.delenv("CORRAL_DATA_DIR")
    monkeypatch.setenv("HOME", str(source.parent))
    (key_file := source.with_name("secret.key")).write_text("key")
    copied = copy("~/corral.db", target := database_in("sql_ascii"))
    assert copied.exit_code == 0 and str(key_file) in copied.stdout, "the key that goes with the source"
    with psycopg.connect(target, client_encoding="utf8") as connection:
        assert connection.execute("SELECT message FROM events").fetchall() == [("磁盘",)]


def test_a_failure_leaves_the_target_empty_and_a_used_target_is_refused(source, postgres):
    target, item = postgres.new_database(), "INSERT INTO job_items VALUES ('no such job', 'kind', 0, '1')"
    execute(source, (EVENT, (1, "first")), [item])
    failed = copy(source, target)
    assert failed.exit_code == 1 and "table job_items" in failed.stderr and "Nothing was copied" in failed.stderr
    assert contents(target) == {}

    execute(source, ["DELETE FROM job_items"])
    assert copy(source, target).exit_code == 0
    copied, again = contents(target), copy(source, target)
    assert again.exit_code == 1 and "already has rows in events" in again.stderr
    assert contents(target) == copied


def test_bad_input_is_named_and_nothing_is_touched(source, postgres, tmp_path):
    empty, foreign = postgres.new_database(), postgres.new_database()
    with psycopg.connect(foreign) as connection:
        connection.execute("CREATE TABLE orders (id int)")
    (tmp_path / "notes.txt").write_text("Not a database. " * 100)
    (tmp_path / "empty.db").touch()
    execute(tmp_path / "newer.db", ["CREATE TABLE alembic_version AS SELECT '9999' AS version_num"])
    for path, target, words in [
        (tmp_path / "missing.db", empty, "There is no database at"),
        (tmp_path / "notes.txt", empty, "not a database"),
        (tmp_path / "empty.db", empty, "is empty"),
        (tmp_path / "newer.db", empty, "newer.db was written by a newer version"),
        (empty, empty, "it takes a SQLite file"),
        (source, foreign, "is not a Corral database"),
        (source, "mysql://corral:hunter2@127.0.0.1/corral", "must look like postgresql://"),
        (source, empty.replace("corral@", "corral:hunter2@") + "x", "does not exist"),
    ]:
        result = copy(path, target)
        assert result.exit_code and words in result.stderr and "hunter2" not in result.output, result.output
    assert (contents(empty), contents(foreign)) == ({}, {"orders": []})
    assert not (tmp_path / "missing.db").exists()


def test_no_process_can_use_the_source_during_the_copy(source):
    with snapshot_of(source) as working_copy:
        with pytest.raises(StartupError, match="is in use"), snapshot_of(source):
            pass
        with closing(sqlite3.connect(source, timeout=0)) as other, pytest.raises(sqlite3.Error, match="locked"):
            other.execute("SELECT * FROM workers")
    assert not working_copy.parent.exists()
