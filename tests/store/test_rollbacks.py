"""The database goes back to an earlier state under running processes, in a way that only its rows show."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from corral.domain.keys import Key
from corral.domain.snapshot import Snapshot
from corral.fleet import commands, processes
from corral.fleet.feed import SnapshotFeed
from corral.fleet.service import Fleet
from corral.jobs.periodic import stop
from corral.jobs.runner import Runner
from corral.prompts import bundle
from corral.store import calls, events, jobs, keys, routers, snapshots, tokenizers
from corral.store.backends import open_url
from corral.store.calls import StoreUnavailable
from corral.store.database import Database
from corral.store.sealing import Sealer
from corral.store.sqlite import Sqlite
from corral.store.tables import events as event_rows
from corral.store.tables import metadata, registry
from corral.workflows.steps import CATALOG


def dump(tx):
    return {table: [row._asdict() for row in tx.execute(table.select())] for table in metadata.sorted_tables}


def restore(tx, dumped):
    for table in reversed(dumped):
        tx.execute(table.delete())
    for table, rows in dumped.items():
        if rows:
            tx.execute(table.insert(), rows)


def end_hold(tx):
    tx.execute(registry.update().values(drains_held_until=tx.now - 1))
    routers.settle_drains(tx)


def add_key(tx, name):
    keys.insert(tx, Key(name, name, name, "inference", (), "", tx.now, "test", None, None))


@pytest.mark.parametrize("changes_since", [0, 2, 5])
async def test_a_snapshot_converges_whatever_the_new_revision_number(database, changes_since):
    await database.write(add_key, "kept")
    backup = await database.read(dump)
    await database.write(add_key, "lost")
    await database.write(keys.revoke, "kept")
    known = await database.read(snapshots.load, Snapshot())
    await database.write(restore, backup)
    for number in range(changes_since):
        await database.write(add_key, f"new-{number}")
    snapshot = await database.read(snapshots.load, known)
    assert snapshot == await database.read(snapshots.load, Snapshot())
    assert "lost" not in snapshot.keys and snapshot.keys["kept"].revoked_at is None
    assert snapshot.rollbacks == 1


async def test_a_process_that_notices_a_rollback_holds_drains(database):
    feed, backup = SnapshotFeed(database, None), await database.read(dump)
    holding = asyncio.create_task(feed.hold_drains_after_rollbacks())
    await database.write(add_key, "lost")
    await feed.current()
    await database.write(restore, backup)
    assert not await database.write(routers.drains_are_held)
    await feed.current()
    async with asyncio.timeout(60):
        while not await database.write(routers.drains_are_held):
            await asyncio.sleep(0.02)
    await stop([holding])


async def test_a_revision_of_the_lost_history_proves_no_drain(database, fleet):
    backup = await database.read(dump)
    for number in range(5):
        await database.write(add_key, str(number))
    await fleet.router.load()
    await database.write(restore, backup)
    await fleet.drain()
    await fleet.router.send()
    assert await fleet.status() == "draining"
    await fleet.router.sync()
    assert await fleet.status() == "drained"


async def test_traffic_whose_report_was_lost_is_reported_again(database, fleet):
    backup = await database.read(dump)
    fleet.router.in_flight = 1
    await fleet.router.send()
    await database.write(restore, backup)
    await fleet.drain()
    await fleet.router.sync()
    await database.write(end_hold)
    assert await fleet.status() == "draining"
    fleet.router.in_flight = 0
    await fleet.router.send()
    assert await fleet.status() == "drained"


async def test_a_new_incarnation_holds_drains_and_fails_none(database, fleet):
    await database.write(lambda tx: tx.execute(registry.update().values(incarnation="the old primary's")))
    job = (await fleet.drain(timeout_secs=0)).job
    await fleet.router.sync()
    runner = Runner(database, CATALOG, None, "runner")
    await runner.run(job.id)
    assert await fleet.status() == "draining"
    assert "time to join again" in (await database.read(jobs.require, job.id)).steps["confirm_drained"].note
    await database.write(end_hold)
    await runner.run(job.id)
    assert (await fleet.status(), (await database.read(jobs.require, job.id)).state) == ("drained", "succeeded")


@pytest.mark.parametrize("in_flight", [0, 1])
async def test_a_dismissed_router_that_returns_takes_back_drained(database, fleet, in_flight):
    fleet.router.in_flight = in_flight
    await fleet.router.send()
    await fleet.drain()
    await database.write(processes.retire, "a")
    assert await fleet.status() == "drained"
    # With nothing in flight it may still send there, until it has loaded the drain.
    await (fleet.router.sync() if in_flight else fleet.router.send())
    await database.write(end_hold)
    assert await fleet.status() == "draining"
    fleet.router.in_flight = 0
    await fleet.router.sync()
    assert await fleet.status() == "drained"


async def test_after_an_outage_stale_reports_fail_no_drain(database, database_url, fleet, monkeypatch):
    fleet.router.in_flight = 1
    await fleet.router.send()
    job = (await fleet.drain(timeout_secs=0)).job
    other = open_url(database_url)
    with other.engine.begin() as connection, monkeypatch.context() as patch:
        patch.setattr(calls, "TIMEOUT_SECS", 0.1)
        other.begin_write(connection)
        fleet.router.in_flight = 0
        with pytest.raises(StoreUnavailable):
            await fleet.router.send()
    async with asyncio.timeout(60):
        while not database.is_available:
            await asyncio.sleep(0.02)
    runner = Runner(database, CATALOG, None, "runner")
    await runner.run(job.id)
    await fleet.router.sync()
    await runner.run(job.id)
    assert (await database.read(jobs.require, job.id)).state == "succeeded"


async def test_a_claim_from_before_a_restore_commits_nothing(database, fleet, monkeypatch):
    job = (await fleet.drain(commands.remove)).job
    await fleet.router.sync()
    backend, numbers = database._backend, iter(range(100))
    begin = backend.begin_write
    monkeypatch.setattr(backend, "begin_write", lambda c: begin(c)._replace(incarnation=str(next(numbers))))
    await Runner(database, CATALOG, None, "runner").run(job.id)
    assert await fleet.status() == "drained"


async def test_an_event_stream_goes_on_when_ids_are_used_again(database):
    def record(tx, *numbered):
        rows = [{"id": id, "at": tx.now, "kind": kind, "message": "", "actor": ""} for id, kind in numbered]
        tx.execute(event_rows.insert(), rows)

    stream = Fleet(database, SnapshotFeed(database, None), "", None, {}, 1).follow_events(0)
    await database.write(record, (1, "kept"))
    backup = await database.read(dump)
    await database.write(record, (2, "lost"), (3, "lost"))
    assert [event.kind for event in await anext(stream)] == ["kept", "lost", "lost"]
    await database.write(restore, backup)
    await asyncio.sleep(0.01)  # for a later time
    await database.write(record, (2, "a"), (3, "b"), (4, "c"))
    assert [event.kind for event in await anext(stream)] == ["a", "b", "c"]
    assert await anext(stream) == []
    await stream.aclose()
    assert await database.read(events.last_id) == 4


async def test_a_missing_tokenizer_has_no_files(database):
    assert bundle.unpack(await database.read(tokenizers.get, "lost")) == {}


async def test_a_restore_into_a_sqlite_file_in_use_holds_drains(tmp_path):
    path = tmp_path / "corral.db"
    with closing(Database(Sqlite(path), Sealer("secret"))) as database:
        assert not await database.write(routers.drains_are_held)
        with closing(sqlite3.connect(path)) as live, closing(sqlite3.connect(tmp_path / "backup.db")) as backup:
            live.backup(backup)
            assert not await database.write(routers.drains_are_held)
            backup.backup(live)
        assert await database.write(routers.drains_are_held)


async def test_routers_are_detached_only_from_a_sqlite_file_that_nobody_has_open(tmp_path):
    path = tmp_path / "corral.db"
    with closing(Database(Sqlite(path), Sealer("secret"))) as database:
        await database.write(routers.join, "a", "a")
        (tmp_path / ".corral.db.users").unlink()
        second = Sqlite(path)
        second.engine.dispose()
    assert (second.detached_routers, Sqlite(path).detached_routers) == (set(), {"a"})
