import asyncio
import threading
import time
from contextlib import closing

import psycopg
import pytest
import sqlalchemy as sa

from corral.domain.errors import StartupError
from corral.fleet.feed import SnapshotFeed
from corral.store import calls, events, migrating
from corral.store.backends import open_url, read_postgres_url
from corral.store.calls import StoreUnavailable
from corral.store.database import Database
from corral.store.sealing import Sealer


def mark(tx):
    events.record(tx, "mark", "")


def marks(tx):
    return events.page(tx, limit=1, kind="mark")[1]


async def eventually(call):
    async with asyncio.timeout(60):
        while True:
            try:
                return await call()
            except StoreUnavailable:
                await asyncio.sleep(0.05)


def shorten_silence(connection):
    connection.connection.driver_connection.silence_secs = 0.5


@pytest.fixture
async def on_postgres(postgres, cleanup):
    with closing(Database(open_url(postgres.new_database()), Sealer("secret"))) as database:
        cleanup.callback(postgres.resume)
        yield database


async def test_writers_queued_behind_the_lock_are_refused_together_and_never_commit(
    database, database_url, monkeypatch
):
    monkeypatch.setattr(calls, "TIMEOUT_SECS", 0.5)
    other = open_url(database_url)
    with other.engine.begin() as connection:
        other.begin_write(connection)
        async with asyncio.timeout(8):  # less than the wait for the lock itself
            results = await asyncio.gather(*(database.write(mark) for _ in range(500)), return_exceptions=True)
        assert {type(result) for result in results} == {StoreUnavailable}
        assert not database.is_available
    monkeypatch.undo()
    assert await eventually(lambda: database.write(marks)) == 0
    assert database.is_available


async def test_a_long_transaction_and_those_behind_it_pass(database, monkeypatch):
    monkeypatch.setattr(calls, "TIMEOUT_SECS", 1.5)
    begun = threading.Event()

    def long(tx):
        begun.set()
        end = time.monotonic() + 2
        while time.monotonic() < end:
            marks(tx)

    first = asyncio.create_task(database.write(long))
    await asyncio.to_thread(begun.wait)
    await asyncio.gather(first, database.write(mark))


async def test_callers_of_the_feed_share_one_timeout(on_postgres, postgres, monkeypatch):
    feed = SnapshotFeed(on_postgres, None)
    await feed.current()
    monkeypatch.setattr(calls, "TIMEOUT_SECS", 0.5)
    postgres.pause()
    async with asyncio.timeout(10):
        results = await asyncio.gather(*(feed.current() for _ in range(100)), return_exceptions=True)
    assert {type(result) for result in results} == {StoreUnavailable}
    postgres.resume()
    await eventually(feed.current)


async def test_a_server_that_stops_within_a_transaction_fails_it(on_postgres, postgres):
    def interrupted(tx):
        mark(tx)
        shorten_silence(tx._connection)
        postgres.pause()
        mark(tx)

    with pytest.raises(StoreUnavailable, match="no answer"):
        await on_postgres.write(interrupted)
    postgres.resume()
    assert await eventually(lambda: on_postgres.write(marks)) == 0


async def test_dark_connections_are_replaced_and_no_call_fails(on_postgres, postgres):
    await asyncio.gather(on_postgres.write(mark), on_postgres.read(marks))
    postgres.pause_sessions()
    await asyncio.gather(on_postgres.write(mark), on_postgres.read(marks))
    assert await on_postgres.read(marks) == 2


def test_a_migration_may_be_silent_only_while_the_server_works(postgres, monkeypatch, cleanup):
    def slow(connection):
        shorten_silence(connection)
        connection.exec_driver_sql("SELECT pg_sleep(1.2)")
        connection.connection.driver_connection.silence_secs = 60

    def stuck(connection):
        shorten_silence(connection)
        postgres.pause()
        connection.exec_driver_sql("SELECT 1")

    monkeypatch.setattr(migrating, "upgrade", slow)
    open_url(postgres.new_database()).engine.dispose()
    cleanup.callback(postgres.resume)
    monkeypatch.setattr(migrating, "upgrade", stuck)
    with pytest.raises(StartupError, match="no answer"):
        open_url(postgres.new_database() + "?connect_timeout=2")


async def test_a_half_restored_database_is_not_read(postgres):
    url = postgres.new_database()
    with closing(Database(open_url(url), Sealer("secret"))) as database, psycopg.connect(url, autocommit=True) as psql:
        psql.execute("ALTER TABLE workers DROP CONSTRAINT pk_workers CASCADE")
        for call in (database.read, database.write):
            with pytest.raises(StoreUnavailable, match="during a restore"):
                await call(marks)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("postgresql://h1:5432,h2:5433/db", {"host": "h1,h2", "port": "5432,5433", "dbname": "db"}),
        (
            "postgres://me:hunter2%40,x:/@[::1]:1,h2,[fe80::2]/db?sslmode=require",
            {"host": "::1,h2,fe80::2", "port": "1,5432,5432", "password": "hunter2@,x:/", "sslmode": "require"},
        ),
        ("postgresql+psycopg://me@[::1]:7/db?password=hunter2", {"host": "::1", "port": 7, "user": "me"}),
        ("postgresql://%2Frun%2Fpg/db", {"host": "/run/pg"}),
        ("postgresql://me:hunter2@/db?host=h1:1&host=h2:2", {"host": "h1,h2", "port": "1,2"}),
    ],
)
def test_libpqs_urls_are_read(url, expected):
    parsed, name = read_postgres_url(url)
    engine = sa.create_engine(parsed.set(drivername="postgresql+psycopg"))
    assert expected.items() <= engine.dialect.create_connect_args(engine.url)[1].items()
    assert "hunter2" not in name


@pytest.mark.parametrize("rest", ["me:x@hunter2@127.0.0.1/db", "me:hunter2/db", "me:hunter2@127.0.0.1:1,[::1/db"])
def test_a_bad_url_is_refused_without_its_password(rest):
    with pytest.raises(StartupError, match="must look like") as refusal:
        open_url(f"postgresql://{rest}")
    assert "hunter2" not in str(refusal.value)
